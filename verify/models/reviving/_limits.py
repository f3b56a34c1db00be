"""A loss that no training gets under, since the model's outputs cannot reach the targets."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from condensation.core import Array
from condensation.verify.models.loss import no_head
from condensation.verify.models.reviving._diagnosis import FoundReason
from condensation.verify.models.reviving._readout import DESCENT_STEPS
from condensation.verify.models.reviving._run_loss import HALF, part_of
from condensation.verify.models.reviving._stuck_model import StuckModel
from condensation.verify.models.tracing import Reading, Site

# Sizes of the values that the last layer is made to give, beside 1. The second stands for infinity.
_LARGE, _HUGE = 30.0, 1e8
_PRESSES = 0.1  # of the bound: what the loss would lose, to first order, if the range were three times as wide


def out_of_range(stuck: StuckModel) -> FoundReason | None:
    """Set the last layer's outputs free, and see which values the model can then give at all."""
    from scipy.optimize import Bounds, minimize

    if not stuck.loss.has_targets or stuck.readout.ends_plainly or not stuck.readout.layers:
        return None
    stuck.start.restore()
    targets = stuck.loss.targets
    low, high = (np.broadcast_to(end, targets.y.shape).ravel() for end in _range_of_outputs(stuck))

    def loss_at(flat: Array) -> tuple[float, Array]:
        value, gradient = targets.value_and_gradient(flat.reshape(targets.y.shape), no_head)
        return value * len(flat), gradient.ravel() * len(flat)  # so that each output has a curvature near 1

    nearest = targets.y.cpu().numpy().ravel().clip(low, high)
    bound, gradient = loss_at(nearest)
    if part_of(bound / len(nearest), stuck.first_loss) > HALF and (low < high).any():
        options = {"maxiter": DESCENT_STEPS}
        found = minimize(loss_at, nearest, jac=True, method="L-BFGS-B", bounds=Bounds(low, high), options=options)
        nearest, (bound, gradient) = found.x, loss_at(found.x)
    # The range is to blame only if the gradient pushes outputs against its ends.
    is_pressed = ((nearest <= low) & (gradient > 0)) | ((nearest >= high) & (gradient < 0))
    pressure = np.abs(gradient[is_pressed]) @ np.maximum(high - low, np.abs(gradient))[is_pressed]
    if not (part_of(bound / len(nearest), stuck.first_loss) > HALF and pressure > _PRESSES * abs(bound)):
        return None
    ends = low[is_pressed].min(), high[is_pressed].max()
    # An end that has followed the huge values is no limit.
    least, most = (f"{end if abs(end) < _HUGE / _LARGE else end * math.inf:.3g}" for end in ends)
    y = targets.y.cpu().numpy().ravel()[is_pressed]
    has_numbers = ((y < low[is_pressed]) | (y > high[is_pressed])).any()
    wanted = (
        f"the targets run from {targets.y.min():.3g} to {targets.y.max():.3g}" if has_numbers else "the loss needs more"
    )
    return FoundReason(
        "out_of_range",
        f"Whatever the last layer gives, the model's outputs stay in the range from {least} to {most}, but {wanted}. "
        f"So {bound / len(nearest):.4g} is a lower bound on the loss, which is {stuck.first_loss:.4g}.",
        "Take out the final activation" + (", or rescale the targets." if has_numbers else ": this loss takes logits."),
    )


def _range_of_outputs(stuck: StuckModel) -> tuple[Array, Array]:
    """Return each output's least and greatest value. One large entry among small ones finds those of a softmax."""
    loss, rng = stuck.loss, np.random.default_rng(0)
    wanted: list[tuple[str, Site]] = [(layer.name, "preactivation") for layer in stuck.readout.layers]

    def outputs_with(values: Callable[[tuple[int, ...]], Array]) -> Tensor:
        def put(reading: Reading) -> None:
            reading.tensor.data.copy_(torch.from_numpy(values(tuple(reading.tensor.shape))))

        return loss.rows(loss.traced.run(batch, wanted, put) for batch in loss.batches).detach()

    def at_random(size: float, shape: tuple[int, ...]) -> Array:
        return size * rng.standard_normal(shape)

    def one_large(shift: int, shape: tuple[int, ...]) -> Array:
        is_large = (np.arange(math.prod(shape[:-1]))[:, None] + shift) % shape[-1] == np.arange(shape[-1])
        return np.where(is_large, _HUGE, -_HUGE).reshape(shape)

    n_rows, n_outputs = loss.targets.y.shape
    patterns = [functools.partial(at_random, size) for size in (1.0, _LARGE, _HUGE)]
    patterns += [functools.partial(one_large, shift) for shift in range(0, n_outputs, n_rows)]
    patterns += [functools.partial(np.full, fill_value=sign * _HUGE) for sign in (-1, 1)]
    outputs = torch.cat([loss.output().detach(), *map(outputs_with, patterns)]).cpu().numpy()
    outputs = outputs.clip(-np.finfo(np.float32).max, np.finfo(np.float32).max)
    return np.nanmin(outputs, axis=0), np.nanmax(outputs, axis=0)
