"""Check a prediction by training real networks."""

from typing import Any

import torch

from condensation.analysis.data import DataLike, Target
from condensation.analysis.orientations import Prediction, pose
from condensation.core import Interrupted, Seed, check_choice, check_count, check_positive, generator
from condensation.multiplicity import ActivationLike, as_activation
from condensation.verify.checks._plan import PROTOCOLS
from condensation.verify.checks._trial import Trial
from condensation.verify.checks._verification import Verification
from condensation.verify.training import MOST_STEPS, as_device, check_size


def verify_orientations(
    act: ActivationLike,
    data: DataLike,
    *,
    target: Target = None,
    optimizer: str = "gd",
    loss: str = "mse",
    bias: bool = True,
    output_bias: bool = False,
    prediction: Prediction | Any = None,
    width: int | None = None,
    n_networks: int | None = None,
    init_std: float | None = None,
    lr: float | None = None,
    steps: int | None = None,
    protocol: str = "auto",
    device: str | torch.device | None = None,
    rng: Seed = 0,
) -> Verification:
    """Train two-layer networks from small weights, and compare their neurons with the prediction.

    The verdict is ``"confirmed"`` if the neurons that grew lie within 1° of it, ``"refuted"`` if they
    come to rest elsewhere or leave a predicted line, and otherwise ``"inconclusive"``.

    ``prediction`` puts another ``Prediction``, or an array of lines, to the test. Settings left as
    ``None`` are chosen from the problem. ``protocol`` is ``"plain"``, ``"clock"`` or ``"flow"``; a given
    ``lr`` is the fixed learning rate of the first, and the relative step of the others. A given
    ``steps`` is run in full, and the verdict still rests on the end of the initial stage. Adam is
    ``torch.optim.Adam`` with its default betas and a tiny ``eps``.

    >>> check = verify_orientations("x tanh(x)", "sample:fig5")
    >>> check.verdict, check.observed.n_lines
    ('confirmed', 2)
    """
    check_choice("protocol", protocol, PROTOCOLS)
    check_count("n_networks", n_networks, optional=True)
    check_count("steps", steps, most=MOST_STEPS, optional=True)
    check_positive("lr", lr, optional=True)
    activation, place = as_activation(act), as_device(device)
    problem = pose(activation, data, target, optimizer, loss, bias, output_bias, width, init_std)
    check_size(width or 1, n_networks or 1, max(problem.data.x.shape), "n_networks")
    trial = Trial(activation, problem, generator(rng), place, protocol, n_networks, lr, steps)
    check = trial.test(prediction)
    if trial.record.interrupted:
        raise Interrupted(check)
    return check
