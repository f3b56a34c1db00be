"""What new neurons and a refit say of a model: whether it lacks rank, or only a fitted last layer."""

import contextlib
import math

import numpy as np

from condensation.core import CondensationError
from condensation.verify.models.pruning import CannotCut, group_of, widen
from condensation.verify.models.reviving._decision import Candidate, Decision, candidates
from condensation.verify.models.reviving._run_loss import Score
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.reviving._trial import lbfgs, run_trial
from condensation.verify.models.tracing import copy_of

_ROOM = 0.2  # the part of a layer's neurons that must be redundant for a revival to matter
WIDER = 48  # neurons, to which a narrower layer without room is widened
_REACH = 30.0  # times the size of the outputs: about as far as long training moves a readout


def floor_of(stuck: StuckModel, decision: Decision) -> tuple[float, bool, float]:
    """Return the least loss that the present neurons allow, whether that is exact, and the reach of the readout."""
    stuck.start.restore()
    readout = stuck.readout
    reach = _REACH * readout.output_size + 2 * readout.norm()
    reached = min(one.loss for one in decision.candidates if not one.slots)
    if not readout.can_be_solved:
        return reached, False, reach
    with stuck.run.on_all_samples():
        readout.refit(reach / readout.output_size)
    is_exact = readout.was_linear and not stuck.run.is_random
    floor = min(stuck.run.whole(), stuck.first_loss)
    return floor if is_exact else min(floor, reached), is_exact, reach


def best_renewal(found: list[Candidate]) -> Candidate | None:
    return min((one for one in found if one.slots), key=lambda one: one.fair_loss, default=None)


def with_room(stuck: StuckModel, decision: Decision) -> list[str]:
    return [name for name, slots in decision.redundant.items() if len(slots) >= _ROOM * stuck.renewable[name].width]


def narrow_layers(stuck: StuckModel, decision: Decision) -> list[str]:
    """Return the layers that have few neurons, and none to spare."""
    roomy = with_room(stuck, decision)
    return [name for name, one in stuck.renewable.items() if one.group and one.width < WIDER and name not in roomy]


def when_wider(stuck: StuckModel, names: list[str], rng: np.random.Generator) -> tuple[Score, float] | None:
    """Widen these layers in a copy, give it new neurons, and run L-BFGS. Return its score and its whole loss."""
    stuck.start.restore()
    with contextlib.suppress(CannotCut, CondensationError):  # its code may expect the present widths
        twin = copy_of(stuck.model)
        traced, done = stuck.task.loss_of(twin).traced, set()
        for group in [group_of(traced.traces[name], name) for name in names]:
            if done.isdisjoint(group.members):
                widen(group, WIDER)
                done.update(group.members)
        wide = StuckModel(twin, stuck.task, stuck.run.arithmetic, None)
        with wide.studied():
            best = best_renewal(candidates(wide, rng)[0])
            if best is None:
                return None
            best.weights.restore()
            score = run_trial(wide.run, lbfgs(wide.trained)).score
            if math.isfinite(score.value) and score.value < best.score.value:
                return best.fair(score), wide.run.whole()
            return best.fair(best.score), best.loss
    return None
