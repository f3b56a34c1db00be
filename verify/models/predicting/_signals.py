"""What drives each layer of a model: its inputs, and minus the loss gradient at its neurons.

Under gradient descent the last layer first fits a constant. Whatever follows that layer, such as a factor or a
sigmoid, decides which constant that is, so it is found by minimising the model's own loss.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.geometry import length
from condensation.analysis.run import ConstantFit, output_size
from condensation.core import Array, DataError, TheoryError
from condensation.verify.models.predicting._positions import patches, pooling_matrix
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Reading, Site, numbered

_DORMANT = 1e-3  # of the targets' spread
_LIKE_SIZE = 30.0  # times the varying output: a smaller mean may be the neurons' own
_SMOOTH = 0.3  # the part by which small outputs can change the residuals, if nothing after them has a kink


@dataclass(frozen=True, eq=False)
class LastLayer:
    """The problem as the last layer sees it. The arrays have a row for each sample and position, (rows, K)."""

    residual: Array  # minus the loss gradient at its outputs, once any constant is fitted
    targets: Array  # those on which a plain output with the squared loss would take the same path
    curvature: float = 1.0  # how many times as fast the model takes that path
    shift: Array | None = None  # (K,), the fitted constant, if the output is not this layer's own
    is_fitted: bool = True
    is_smooth: bool = True  # the residual does not hinge on the signs of the layer's tiny outputs


@dataclass(frozen=True, eq=False)
class Signals:
    """By the name of each layer that the gradient reaches."""

    inputs: dict[str, Array]  # (rows, d); for a convolution, its patches
    gradients: dict[str, Array]  # (rows, width)
    poolings: dict[str, Array | None]  # how the last layer reads its positions, where it reads several


def last_layer_problem(copy: WorkingCopy) -> LastLayer:
    return _plain_problem(copy) if copy.ends_plainly else _problem_behind_a_head(copy)


def _plain_problem(copy: WorkingCopy) -> LastLayer:
    """The last layer's outputs are the model's, so a constant can be tried without running it again."""
    targets = copy.targets
    with torch.no_grad():
        output = _without_dormant_part(_finite(copy.output()), targets.y)

    def shifted(constant: Array) -> tuple[float, Array]:
        moved = output + output.new_tensor(constant)
        return _with_loss(copy, moved, _numbers(targets.residual(moved)))

    y = _numbers(targets.y)
    fit = ConstantFit(shifted, output_size(y))
    first, curvature = fit.first_residual, copy.loss.curvature(y.shape[1]) or fit.curvature
    if not copy.fits_mean:
        return LastLayer(first, first / curvature, curvature)
    if copy.loss.best_constant(y, None) is not None:  # such a loss has one residual for the constant in all rows
        weights = _numbers(targets.weights * targets.counts)[:, None]
        return LastLayer(first - weights * first.sum(axis=0) / weights.sum(), first / curvature, curvature)
    return replace(_after_the_constant(fit, fit.residual), shift=None)


def _without_dormant_part(output: Tensor, y: Tensor) -> Tensor:
    """Leave out what small neurons add. It is no pull of the data, and would hide that the data cancels an order."""
    mean = output.mean(dim=0).expand_as(output)
    varying = float((output - mean).norm())
    if varying > _DORMANT * float((y - y.mean(dim=0)).norm()):
        return output
    return torch.zeros_like(output) if mean.norm() <= _LIKE_SIZE * varying else mean


def _problem_behind_a_head(copy: WorkingCopy) -> LastLayer:
    no_shift = np.zeros(copy.last_layer.use.width)
    fit = ConstantFit(functools.partial(_pull, copy), np.ones_like(no_shift))
    first = fit.first_residual
    size = float(np.sqrt(np.mean(first**2)))
    if not size and copy.targets.residual(copy.output()).any():
        raise TheoryError(
            "No gradient passes from the output to the last layer, as when a ReLU after it is dead. Take that off, "
            "or start the last bias where it is alive."
        )
    is_smooth = bool(np.sqrt(np.mean((_pull(copy, no_shift, mirrored=True)[1] - first) ** 2)) <= _SMOOTH * size)
    if not (is_smooth and copy.fits_mean):
        return LastLayer(first, first, is_smooth=is_smooth)
    return _after_the_constant(fit, _pull(copy, fit.constant)[1])


def _after_the_constant(fit: ConstantFit, residual: Array) -> LastLayer:
    first = fit.first_residual
    if not fit.exists:
        return LastLayer(first, first, is_fitted=False)
    shift = fit.constant
    curvature = float(length(first.mean(axis=0)) / length(shift)) if shift.any() else fit.curvature
    return LastLayer(residual, residual / curvature + shift, curvature, shift)


def signals_of(copy: WorkingCopy, names: Sequence[str], last: LastLayer) -> Signals:
    inputs: dict[str, list[Tensor]] = defaultdict(list)
    gradients: dict[str, list[Tensor]] = defaultdict(list)
    first_batch: dict[tuple[str, Site], Reading] = {}

    def listen(reading: Reading) -> None:
        first_batch.setdefault((reading.name, reading.site), reading)
        if reading.name not in names:
            return
        use = copy.traced.layers[reading.name].use
        if reading.site == "input":
            x = reading.tensor.detach()
            inputs[reading.name].append(patches(use, x) if use.is_convolution else reading.tap.columns(x).clone())
        elif reading.tensor.requires_grad:
            gradients[reading.name].append(_gradient_rows(reading))

    sites: tuple[Site, ...] = ("input", "activation")
    wanted: list[tuple[str, Site]] = [(name, site) for name in names for site in sites]
    output = _forward(copy, last.shift, [*wanted, (copy.last_layer.name, "input")], listen)[0]
    reached = [name for name in names if gradients[name]]
    poolings = {}
    for name in reached:
        layer, reader = copy.traced.layers[name], copy.last_layer
        has_more_rows = sum(map(len, inputs[name])) > len(last.residual)
        if has_more_rows and layer.neurons.flow.readers == [reader.use] and not reader.use.is_convolution:
            poolings[name] = pooling_matrix(layer, first_batch[name, "activation"], first_batch[reader.name, "input"])
    if reached:
        torch.autograd.backward(
            output, output.new_tensor(last.residual) if copy.ends_plainly else copy.targets.residual(output)
        )
    copy.model.zero_grad()
    return Signals(
        {name: _numbers(torch.cat(inputs[name])) for name in reached},
        {name: _numbers(torch.cat(gradients[name])) for name in reached},
        poolings,
    )


def _pull(copy: WorkingCopy, shift: Array, *, mirrored: bool = False) -> tuple[float, Array]:
    """Return the loss with a constant added to the last layer's outputs, and minus each row's gradient at those.

    ``mirrored`` reflects those outputs about their mean.
    """
    output, gradients = _forward(copy, shift, [], lambda _: None, mirrored=mirrored)
    if not gradients:
        raise DataError("The model's output has no gradient. Take any `no_grad` or `detach` off its last layer.")
    torch.autograd.backward(output, copy.targets.residual(output))
    copy.model.zero_grad()
    return _with_loss(copy, output.detach(), _numbers(torch.cat(gradients)))


def _with_loss(copy: WorkingCopy, output: Tensor, residual: Array) -> tuple[float, Array]:
    """Scale the loss so that its slope is the mean of these residuals, which may have more rows than count in it."""
    return float(copy.targets.loss_at(output)) * int(copy.targets.counts.sum()) / len(residual), residual


def _forward(
    copy: WorkingCopy,
    shift: Array | None,
    wanted: list[tuple[str, Site]],
    listen: Callable[[Reading], None],
    *,
    mirrored: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Run all batches with gradients. With a shift, also return rows that will hold the last layer's gradient."""
    gradients: list[Tensor] = []

    def listen_and_shift(reading: Reading) -> None:
        if reading.site != "preactivation":
            listen(reading)
            return
        tensor = reading.tensor
        output_of_entry = numbered(tensor.shape, copy.last_layer.use.output_axes).long()
        if mirrored:
            tensor += 2 * (reading.rows().mean(dim=0)[output_of_entry] - tensor.detach())
        tensor += tensor.new_tensor(shift)[output_of_entry]
        if tensor.requires_grad:
            gradients.append(_gradient_rows(reading))

    if shift is not None:
        wanted = [*wanted, (copy.last_layer.name, "preactivation")]
    with torch.enable_grad():
        output = copy.rows([copy.traced.run(batch, wanted, listen_and_shift, grad=True) for batch in copy.batches])
    return _finite(output), gradients


def _gradient_rows(reading: Reading) -> Tensor:
    """Return rows of zeros, which a backward pass will fill with the gradient at this tensor."""
    rows = reading.tap.columns(torch.zeros_like(reading.tensor)).clone()

    def keep(gradient: Tensor) -> None:
        rows.copy_(reading.tap.columns(gradient))

    reading.tensor.register_hook(keep)  # type: ignore[no-untyped-call]
    return rows


def _finite(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise DataError("The model's output is not finite. Check its weights and the scale of the data.")
    return output


def _numbers(tensor: Tensor) -> Array:
    return np.asarray(tensor.detach().cpu().numpy(), dtype=np.float64)
