"""What drives each layer of a model: its inputs, and minus the loss gradient at its neurons.

Under gradient descent the last layer first fits a constant. Whatever follows that layer, such as a factor or a
sigmoid, decides which constant that is, so it is found by minimising the model's own loss.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from condensation.analysis.geometry import length
from condensation.core import Array, DataError
from condensation.verify.models._positions import patches, pooling_matrix
from condensation.verify.models._working_copy import WorkingCopy
from condensation.verify.models.tracing._layers import Site
from condensation.verify.models.tracing._marks import numbered
from condensation.verify.models.tracing._traced_model import Reading

_FITTED = 1e-8  # of the residuals' size: the mean that the fit of the constant is to leave
_UNFITTED = 1e-3  # a mean that stays above this part of them means that no constant is best
_MOST_TRIES = 60


@dataclass(frozen=True, eq=False)
class LastLayer:
    """The problem as the last layer sees it. The arrays have a row for each sample and position, (rows, K)."""

    residual: Array  # minus the loss gradient at its outputs, once any constant is fitted
    targets: Array  # those on which a plain output with the squared loss would take the same path
    curvature: float = 1.0  # how many times as fast the model takes that path
    shift: Array | None = None  # (K,), the fitted constant, if the output is not this layer's own
    is_fitted: bool = True


@dataclass(frozen=True, eq=False)
class Signals:
    """By the name of each layer that the gradient reaches."""

    inputs: dict[str, Array]  # (rows, d); for a convolution, its patches
    gradients: dict[str, Array]  # (rows, width)
    poolings: dict[str, Array | None]  # how the last layer reads its positions, where it reads several


def last_layer_problem(copy: WorkingCopy) -> LastLayer:
    if copy.ends_plainly:
        with torch.no_grad():
            residual = _numbers(copy.residual(_finite(copy.output())))
        counts = _numbers(copy.counts)[:, None]
        return LastLayer(residual - counts * residual.sum(axis=0) / counts.sum() * copy.fits_mean, residual)
    no_shift = np.zeros(copy.last_layer.use.width)
    first = _pull(copy, no_shift)[1]
    size = float(np.sqrt(np.mean(first**2)))
    if not copy.fits_mean or length(first.mean(axis=0)) <= _FITTED * size:
        return LastLayer(first, first)
    from scipy.optimize import minimize

    def loss_and_slope(shift: Array) -> tuple[float, Array]:
        loss, residual = _pull(copy, shift)
        return loss / size, -residual.sum(axis=0) / int(copy.counts.sum()) / size

    shift = minimize(loss_and_slope, no_shift, jac=True, options={"gtol": _FITTED, "maxiter": _MOST_TRIES}).x
    residual = _pull(copy, shift)[1]
    curvature = float(length(first.mean(axis=0)) / length(shift)) if shift.any() else 1.0
    is_fitted = bool(length(residual.mean(axis=0)) <= _UNFITTED * np.sqrt(np.mean(residual**2)))
    return LastLayer(residual, residual / curvature + shift, curvature, shift, is_fitted)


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
            output, output.new_tensor(last.residual) if copy.ends_plainly else copy.residual(output)
        )
        copy.model.zero_grad()
    return Signals(
        {name: _numbers(torch.cat(inputs[name])) for name in reached},
        {name: _numbers(torch.cat(gradients[name])) for name in reached},
        poolings,
    )


def _pull(copy: WorkingCopy, shift: Array) -> tuple[float, Array]:
    """Return the loss with a constant added to the last layer's outputs, and minus each row's gradient at those."""
    output, gradients = _forward(copy, shift, [], lambda _: None)
    if not gradients:
        raise DataError("The model's output has no gradient. Take any `no_grad` or `detach` off its last layer.")
    torch.autograd.backward(output, copy.residual(output))
    copy.model.zero_grad()
    return float(copy.mean_loss(output.detach())), _numbers(torch.cat(gradients))


def _forward(
    copy: WorkingCopy, shift: Array | None, wanted: list[tuple[str, Site]], listen: Callable[[Reading], None]
) -> tuple[Tensor, list[Tensor]]:
    """Run all batches with gradients. With a shift, also return rows that will hold the last layer's gradient."""
    gradients: list[Tensor] = []

    def listen_and_shift(reading: Reading) -> None:
        if reading.site != "preactivation":
            listen(reading)
            return
        tensor = reading.tensor
        tensor += tensor.new_tensor(shift)[numbered(tensor.shape, copy.last_layer.use.output_axes).long()]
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
