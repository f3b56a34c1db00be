"""Every number that decides a verdict, with its reason. Angles are in degrees."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """The thresholds of the judge. How hard the runs try, as in ``PROBE_ROUNDS``, is set where they are planned."""

    # A neuron this close to a line is on it. The initial stage ends at a 2% error in the field, which is about 1°.
    on_line: float = 1.0
    # A neuron this far from every line is elsewhere. Nothing is concluded from one in between. Trained lines are
    # counted at this angle too, as it is the most by which two neurons on one line can differ.
    off_line: float = 2.0
    # The part of the grown neurons that may lie on no listed line, and of all neurons whose end may be open.
    # A check has to be able to stop while the slowest tenth is still on its way.
    most_astray: float = 0.1
    # A place where this part of the grown neurons rests together is a line that the list lacks. That is five of the
    # usual 256 neurons. A simulation of 1000 neurons would all but never miss a line that is so common.
    missing_line: float = 0.02
    # With fewer grown neurons, a line that takes a third of them is missed too often: 4% of the time with 8.
    fewest_neurons: int = 8
    # One neuron alone may have started anywhere, so it takes this many to count against a claim.
    smallest_group: int = 2

    # A neuron has grown once it is this many times as long as at the start, which then tilts it by under 2°.
    least_growth: float = 30.0
    # Under gradient descent on a smooth σ, a neuron counts once it lags the fastest by at most this part of the
    # growth, in decades. One that lags more has had too little time to turn.
    most_lag: float = 0.3
    # A neuron that is this many times as long as at the start is on its way, and one as much shorter is dying.
    clear_change: float = 2.0
    # Under Adam a neuron counts once it has gone this part of the way that the steps allow. Others jitter about 0.
    adam_travel: float = 0.1

    # Turning is measured over this last part of a neuron's growth, in decades, when its start is long forgotten.
    late_growth: float = 0.33
    # The last factor of growth is left out of that part, so that lingering at the end does not pass for settling.
    last_factor: float = 1.5
    # This factor of growth before the end of the stage, higher orders bend a path 100 times less than at the end.
    bending_factor: float = 10.0
    # A neuron has settled if it turned less than this late in its growth: half of ``on_line``.
    settled: float = 0.5
    # Turning of less than this is rest, whatever the gap: it is what the higher orders may still cause.
    still: float = 0.01
    # A stray is at rest only if the nearest line is this many times as far as it lately turned, so that
    # another ten runs of the same length would not bring it there.
    rest_ratio: float = 30.0
    # Two lines of a smooth σ are told apart if they are this many times as far apart as their neurons scatter.
    resolution: float = 4.0

    # A probe shows that a line holds if it stays on it while it grows this many times: half of its weight is then new.
    probe_growth: float = 2.0
    # Under gradient descent on a smooth σ, two probes must also come this many times closer to each other.
    # Staying would not do, since a neuron that starts near a saddle can stay there for long.
    probe_approach: float = 4.0

    # Shares are in doubt if chance alone would give such a difference this rarely. It costs 1 true claim in 1000.
    share_doubt: float = 1e-3
    # They are refuted if chance would give it this rarely, so that a study of 1000 problems refutes none by chance.
    share_refutation: float = 1e-6


CRITERIA = Criteria()
