"""Call a user's own torch loss, on tensors or on numpy arrays. Torch is loaded only once there is such a loss."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from condensation.core._arrays import Array
from condensation.core._errors import SettingError

IGNORED_LABEL = -100  # torch's cross-entropy leaves out the rows that have it

# How a loss is handed (n, K) outputs and targets: as they are, both as vectors, or with one-hot targets as labels.
Shape: TypeAlias = Literal["rows", "vectors", "labels"]


@dataclass(frozen=True, eq=False)
class TorchLoss:
    """A loss module, or a function of the output and the target.

    The package holds both as (n, K) rows, and they get back the user's shapes in two steps. First ``shape`` says how
    the targets were given. A user's model skips that step, and hands its own shapes to ``as_given``. Then come the
    ``spare_axes``, which trials have shown the loss to need, as one does that indexes ``output[:, 0]``.
    """

    function: Callable[..., Any]
    name: str
    shape: Shape = "rows"
    spare_axes: tuple[bool, bool] = (False, False)  # whether its outputs, and its targets, end in an axis of length 1

    @property
    def is_module(self) -> bool:
        """Whether it is one of torch's loss modules, or is made as they are."""
        return hasattr(self.function, "reduction")

    @property
    def ignored_label(self) -> int:
        return int(self._setting("ignore_index", IGNORED_LABEL))

    @property
    def class_weights(self) -> Any:
        """A tensor, or ``None``. Torch's losses of labels are those that can ignore one."""
        return self._setting("weight", None) if hasattr(self.function, "ignore_index") else None

    def _setting(self, name: str, default: Any) -> Any:
        """Read an attribute of a module, or a keyword of a ``functools.partial``."""
        return getattr(self.function, "keywords", {}).get(name, getattr(self.function, name, default))

    def __call__(self, output: Any, y: Any, weights: Any = None) -> Any:
        """Return the loss for (n, K) tensors, in which each row counts by its weight."""
        if self.shape == "vectors":
            output, y = output[:, 0], y[:, 0]
        elif self.shape == "labels":
            y = y.argmax(dim=1)
        return self.as_given(output, y, weights)

    def as_given(self, output: Any, target: Any, weights: Any) -> Any:
        """Return the loss for tensors that have the shapes that it takes, but for spare axes."""
        output = output[..., None] if self.spare_axes[0] else output
        target = target[..., None] if self.spare_axes[1] else target
        try:
            with _casting_mode()(output):
                whole = self.function(output, target)
                by_row = None if weights is None else self._by_row(output, target)
        except Exception as error:  # the user's own code ran, and may raise anything
            raise SettingError(
                f"The loss {self.name} fails on outputs of shape {tuple(output.shape)} and targets of shape "
                f"{tuple(target.shape)}: {str(error).rstrip('.')}. It must take logits or raw outputs, as "
                "BCEWithLogitsLoss does and BCELoss does not, and any number of rows."
            ) from error
        if not hasattr(whole, "numel") or whole.numel() != 1:
            raise SettingError(f"The loss {self.name} must return one number, as a tensor. Take the mean of its terms.")
        if by_row is None:
            return whole.reshape(())
        # The loss divides the sum of its rows by their number, by the sum of their class weights, or by 1.
        factor = (whole / by_row.sum()).detach().nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
        if self.class_weights is not None and self._setting("reduction", None) == "mean" and target.ndim == 1:
            is_kept = target != self.ignored_label
            counts = self.class_weights.to(output)[target * is_kept] * is_kept
            factor = (factor * counts.sum() / (weights * counts).sum()).nan_to_num(posinf=0.0)
        return factor.reshape(()) * (weights * by_row).sum()

    def _by_row(self, output: Any, target: Any) -> Any:
        import torch

        losses = None
        if self.is_module:
            unreduced: Any = copy.copy(self.function)
            unreduced.reduction = "none"
            losses = unreduced(output, target)
        if losses is None or not losses.ndim:  # a module may have the attribute and never read it
            losses = torch.vmap(self.function)(output[:, None], target[:, None])
        return losses.reshape(len(output), -1).sum(dim=1)

    def value_and_gradient(self, output: Array, y: Array, weights: Array | None) -> tuple[float, Array]:
        with _tensors(output, y, weights) as tensors:
            value = self(*tensors)
            return value.item(), gradient_of(value, tensors[0], self.name).numpy()

    def hessian_product(self, output: Array, y: Array, weights: Array | None) -> Callable[[Array], Array]:
        with _tensors(output, y, weights) as tensors:
            gradient = gradient_of(self(*tensors), tensors[0], self.name, create_graph=True)

        def product(change: Array) -> Array:
            if not gradient.requires_grad:
                return 0 * change
            with _tensors(change) as (direction,):
                along = (gradient * direction.detach()).sum()
                found: Array = gradient_of(along, tensors[0], self.name, retain_graph=True).numpy()
            return found

        return product


def gradient_of(value: Any, output: Any, name: str, **options: Any) -> Any:
    """Differentiate the value of the named loss in the outputs."""
    import torch

    if not value.requires_grad:
        raise SettingError(
            f"The loss {name} has no gradient. Compute it from the output with torch's own differentiable functions, "
            "and without `detach`."
        )
    return torch.autograd.grad(value, output, materialize_grads=True, **options)[0]


@contextlib.contextmanager
def _tensors(*arrays: Array | None) -> Iterator[list[Any]]:
    """Yield the arrays as tensors, of which the first is differentiated."""
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        tensors: list[Any] = [None if one is None else torch.tensor(one, device="cpu") for one in arrays]
        tensors[0].requires_grad_()
        yield tensors


@functools.cache
def _casting_mode() -> Any:
    import torch

    class Casting(torch.overrides.TorchFunctionMode):
        """Give the tensors that a loss holds, such as float32 class weights, the type and device of its output."""

        def __init__(self, output: torch.Tensor) -> None:
            super().__init__()
            self._dtype, self._device = output.dtype, output.device

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(func, "__name__", "")
            writes_first = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            args = [one if writes_first and k == 0 else self._cast(one) for k, one in enumerate(args)]
            return func(*args, **{key: self._cast(one) for key, one in (kwargs or {}).items()})

        def _cast(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return value.to(self._device, self._dtype if value.is_floating_point() else value.dtype)

    return Casting
