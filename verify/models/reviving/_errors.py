"""What the errors that are left look like: noise, a function that a linear model misses, or those of a mean."""

import functools
import math

import torch
from torch import Tensor
from torch.optim import Adam

from condensation.core import FLOAT32_NOISE
from condensation.verify.models.reviving._diagnosis import FoundReason
from condensation.verify.models.reviving._inquiry import Inquiry
from condensation.verify.models.reviving._run_loss import FITTED, HALF, LEARNT_NOTHING, inputs_by_sample

_NEIGHBOURS = 4
_MOST_COMPARED = 1000  # samples whose neighbours are looked for
_MOSTLY_NOISE = 0.3  # a correlation between neighbours' errors
_NEARLY_CONSTANT = 0.03  # of the targets' variance; minibatches keep an output from resting at their mean
_SURE = 3.0  # standard errors


class Errors:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._stuck = inquiry, inquiry.stuck

    def _now(self) -> Tensor:
        loss = self._stuck.loss
        return loss.targets.residual(loss.output()).cpu().reshape(loss.targets.n_samples, -1)

    @functools.cached_property
    def _neighbours(self) -> list[tuple[Tensor, Tensor]]:
        """Some samples with their nearest others, in standardised inputs, and in ones that are uncorrelated too."""
        loss = self._stuck.loss
        has_numbers = loss.has_targets and all(one.is_floating_point() for one in loss.batches[0].inputs)
        inputs = inputs_by_sample(loss) if has_numbers and self._stuck.run.fitted is not None else None
        if inputs is None:
            return []
        inputs = inputs.nan_to_num(posinf=0, neginf=0)
        inputs = (inputs - inputs.mean(dim=0)) / inputs.std(dim=0).clamp(min=torch.finfo(inputs.dtype).tiny)
        spaces = [inputs]
        if inputs.shape[1] ** 2 < len(inputs):  # with more inputs, uncorrelated samples are all about as far apart
            axes, sizes, _ = torch.linalg.svd(inputs, full_matrices=False)
            spaces.append(axes * (sizes > FLOAT32_NOISE * sizes[0]))
        some = torch.arange(0, len(inputs), -(-len(inputs) // _MOST_COMPARED), device="cpu")
        distances = (torch.cdist(one[some], one).scatter(1, some[:, None], math.inf) for one in spaces)
        return [(some, one.topk(_NEIGHBOURS, largest=False).indices) for one in distances]

    def _correlation(self) -> float:
        """Return that of a sample's error with its neighbours'. Noise has none, and a smooth function nearly 1."""
        errors = self._now()
        shared = ((errors[some] * errors[nearest].mean(dim=1)).sum(dim=1).mean() for some, nearest in self._neighbours)
        return float(max(shared) / errors.square().sum(dim=1).mean())

    @functools.cached_property
    def _shared(self) -> float:
        """That correlation at the first weights, or NaN if the samples have no neighbours."""
        self._stuck.start.restore()
        return self._correlation() if self._neighbours else math.nan

    @property
    def _by_chance(self) -> float:
        return math.sqrt(2 / (_NEIGHBOURS * len(self._neighbours[0][0]))) if self._neighbours else math.nan

    def are_at_noise_level(self) -> bool:
        """Tell whether the errors are uncorrelated, and about as large as the targets' own scatter among neighbours."""
        if not self._shared < _SURE * self._by_chance:
            return False
        self._stuck.readout.make_constant()
        scatter = 1 - self._correlation()
        self._stuck.start.restore()
        return HALF * scatter * self._inquiry.constant <= self._stuck.first_loss and scatter < 1 - _MOSTLY_NOISE

    def are_few_wrong_classes(self) -> bool:
        """A classifier's loss can always be lowered, by larger logits. What counts is which classes it gives."""
        loss = self._stuck.loss
        y = loss.targets.y if loss.has_targets and not loss.is_sum_of_squares else None
        if y is None or not ((y == 0) | (y == 1)).all():
            return False
        self._stuck.start.restore()
        output = loss.output().detach()
        if y.shape[1] == 1:
            middle = 0.5 if ((output >= 0) & (output <= 1)).all() else 0.0  # of probabilities, or of logits
            output, y = torch.cat([middle - output, output - middle], dim=1), torch.cat([1 - y, y], dim=1)
        n_wrong = int((output.argmax(dim=1) != y.argmax(dim=1)).sum())
        is_one_class_each = bool((y.sum(dim=1) == 1).all())
        return is_one_class_each and n_wrong <= math.sqrt(FITTED) * float(len(y) - y.sum(dim=0).max())

    def noise(self) -> FoundReason | None:
        if math.isnan(self._shared) and self._stuck.loss.has_targets:
            self._inquiry.untested["noise"] = "the samples are too few, or are not rows of numbers"
        if not self._shared <= max(_MOSTLY_NOISE, self._by_chance):
            return None
        return FoundReason(
            "noise",
            f"No change lowered the loss by much{self._inquiry.where}, and a sample's error says little of its "
            f"neighbours' (a correlation of {self._shared:.2f}). What is left is noise in the targets, or finer than "
            "the samples.",
            "Stop here, or get more or cleaner data.",
        )

    def of_linear_model(self) -> FoundReason | None:
        """A linear model is right for some data. Its errors are then noise, or the readout can remove them."""
        refit = self._inquiry.decision.best_refit
        refit.weights.restore()
        shared = self._correlation() if self._neighbours else math.nan
        if shared < _SURE * self._by_chance or refit.loss <= FITTED * self._inquiry.constant:
            return None
        evidence = "The model has no activation before its last layer, so it is one linear map."
        if not math.isnan(shared):
            evidence += f" What a refit leaves is no noise: neighbours' errors have a correlation of {shared:.2f}."
        return FoundReason(
            "linear", evidence, "Give it hidden layers with an activation, such as `nn.Tanh()`, after each."
        )

    def of_broadcast_targets(self) -> FoundReason | None:
        """We match the shapes of outputs and targets. A loop that does not is fitted best by the targets' mean."""
        stuck, loss = self._stuck, self._stuck.loss
        if not (loss.has_targets and loss.is_sum_of_squares and loss.targets.y.shape[1] == 1):
            return None
        is_new = isinstance(stuck.optimizer, Adam) and not stuck.optimizer.state  # it has run no loop yet
        if is_new or stuck.carried_on().loss > LEARNT_NOTHING * stuck.first_loss:
            return None
        stuck.start.restore()
        if not stuck.readout.norm():  # a last layer that starts at 0 gives a constant too
            return None
        batch, y, data = loss.batches[0], loss.targets.y, stuck.recipe.data
        given = data[-1] if isinstance(data, tuple) else batch.target  # a batch may have made a column of a vector
        n_axes = {getattr(one, "ndim", None) for one in (batch.run(stuck.model), given)}
        n = len(y)
        if n_axes != {1, 2} or (loss.output() - y.mean()).square().mean() > _NEARLY_CONSTANT * y.var():
            return None
        return FoundReason(
            "shape",
            f"The model gives the targets' mean everywhere, though it learns at once here. Its outputs and the targets "
            f"have the shapes ({n}, 1) and ({n},), which your own loop may broadcast to ({n}, {n}).",
            "Give both the same shape there, as with `[:, None]`.",
        )
