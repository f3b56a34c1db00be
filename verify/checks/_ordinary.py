"""Choose the start and the one learning rate of ordinary training, where the user gave none."""

from condensation.analysis.run import MEAN_PACE, MINIBATCH_RATE, Setup, is_one_sided

_PACE = 0.01  # the part by which a step of gradient descent is to change a neuron on the strongest line
_FIRST_PACE = 1e-3  # the same at the start if p ≥ 2, where the pace rises as the neuron grows
_ABOVE_EPS = 100  # times the optimiser's eps: the size of the first gradients
_LARGEST_START = 1e-2


def ordinary_start_and_rate(setup: Setup, tiny_start: float, strength: float) -> tuple[float, float]:
    """Start at ``tiny_start``, or as much above it as this optimiser needs in order to move at all."""
    optimizer = setup.optimizer
    if not optimizer.has_flow:
        above_eps = (_ABOVE_EPS * optimizer.with_tiny_eps().eps / strength) ** (1 / setup.order)
        start = setup.init_std or setup.lr or max(tiny_start, min(above_eps, _LARGEST_START))
        return start, setup.lr or start * (MINIBATCH_RATE if setup.batch_noise else 1.0)

    assert setup.width is not None
    speed_up = optimizer.speed
    fastest_rate = strength / (_PACE if setup.order == 1 and not is_one_sided(setup) else MEAN_PACE)
    lr = setup.lr or 1 / (speed_up * max(fastest_rate, setup.stiffness(setup.width) / MEAN_PACE))
    if setup.init_std or setup.order == 1:
        return setup.init_std or tiny_start, lr
    moving_start = (_FIRST_PACE / (setup.order * strength * lr * speed_up)) ** (1 / (setup.order - 1))
    return min(moving_start, _LARGEST_START), lr
