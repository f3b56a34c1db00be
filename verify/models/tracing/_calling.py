"""Turn one item of the data into a call of a model, so that each of its inputs arrives."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from condensation.core import IGNORED_LABEL, CondensationError, DataError, Doubt, some_of
from condensation.verify.models.tracing._graph import replaced, tensors_in
from condensation.verify.models.tracing._masks import find_padding, is_padding_mask

Forward: TypeAlias = Callable[[nn.Module, Any], Any]

_LABELS = ("labels", "label", "y", "target", "targets")
_BOOKKEEPING = ("id", "idx", "index", "length", "offset_mapping", "special_tokens_mask", "sample_weight")
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_OWN_CALL = "pass `forward=lambda model, batch: ...`"


@dataclass(frozen=True, eq=False)
class Batch:
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    target: Any = None
    forward: Forward | None = None
    padding: dict[int, Tensor] = field(default_factory=dict)  # by the number of the input that has it
    differentiates: bool = False  # the forward pass calls autograd
    sample_axis: int = 0
    unnamed: tuple[str, ...] = ()  # keywords that the model takes only as ``**kwargs``
    notes: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in([self.args, self.keywords])

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.inputs)

    def __len__(self) -> int:
        first = next((tensor for tensor in self.inputs if tensor.ndim), None)
        return 1 if first is None else first.shape[self.sample_axis if first.ndim == 3 else 0]

    def fresh(self, model: nn.Module) -> "Batch":
        """Copy the inputs, which a model may change, to the device and the number type that it has now."""
        like = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(0, device="cpu"))

        def copied(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.to(like.device, copy=True)
            return tensor.to(like.device, like.dtype, copy=True).requires_grad_(self.differentiates)

        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.fresh(model)
        args, keywords = replaced((self.args, self.keywords), Tensor, copied)
        return replace(self, args=args, keywords=keywords)

    def run(self, model: nn.Module) -> Any:
        """Call the model on a fresh copy of the inputs."""
        return self.fresh(model).call(model)

    def call(self, model: nn.Module) -> Any:
        try:
            return self.forward(model, *self.args) if self.forward else model(*self.args, **self.keywords)
        except CondensationError:
            raise
        except Exception as error:  # the user's own code ran, and may raise anything
            names = f" named {list(self.keywords)}" if self.keywords else ""
            is_double = any(tensor.dtype is torch.float64 for tensor in self.inputs)
            hint = " It runs in float64 here, so drop any cast of the input." if is_double else ""
            raise DataError(
                f"The model failed on inputs{names} of shape {[tuple(shape) for shape in self.shapes]}: "
                f"{type(error).__name__}: {error}. Check that `data` suits it in shape and type, or {_OWN_CALL}.{hint}"
            ) from error


class Caller:
    """It knows a model's arguments, and lists the ways in which an item could be meant, the likeliest first."""

    def __init__(self, model: nn.Module, forward: Forward | None) -> None:
        self._forward = forward
        parameters = _parameters(model)
        self._names = [p.name for p in parameters if p.kind not in _ANY_NUMBER]
        self._positions = [p.name for p in parameters if p.kind in _BY_POSITION]
        self._required = [p.name for p in parameters if p.kind in _BY_POSITION and p.default is p.empty]
        self._switches = [p.name for p in parameters if isinstance(p.default, bool | str)]
        self._takes_any_count = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self._takes_any_name = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.sequence_first: bool | None = False
        if any(getattr(module, "batch_first", True) is False for module in model.modules()):
            # Only torch's own classes are known not to transpose their inputs first.
            is_torchs = type(model).__module__.startswith("torch.nn") and not isinstance(model, nn.Sequential)
            self.sequence_first = True if is_torchs else None

    def ways(self, item: Any) -> Iterator[Batch]:
        entries = list(item) if isinstance(item, tuple | list) and item else [item]
        if self._forward:
            named = {key: value for entry in entries if isinstance(entry, Mapping) for key, value in entry.items()}
            yield self._masked(Batch((item,), {}, _target_of(item, 1), self._forward), named)
        elif isinstance(entries[0], Mapping):
            yield from self._by_name(dict(entries[0]), _target_of(item, 1), _left_over(entries, 1))
        else:
            yield self._by_position(entries)

    def _by_position(self, entries: list[Any]) -> Batch:
        # All entries before the last, which is the target, fill the optional arguments too.
        places = len(entries) if self._takes_any_count else len(self._positions)
        count = max(1, len(self._required), min(len(entries) - 1, places))
        next_name = self._positions[count] if count < min(len(entries), len(self._positions)) else ""
        remarks = []
        if next_name.endswith("mask") and _could_be_mask(entries[count], entries[0]):
            count += 1
        elif next_name:
            remarks.append(f"A batch's last entry is taken as its target, and is not passed as {next_name!r}.")
        target = entries[count] if count < len(entries) else None
        batch = Batch(tuple(entries[:count]), {}, target, notes=(*map(Doubt, _left_over(entries, count)), *remarks))
        return self._masked(batch, dict(zip(self._positions, batch.args, strict=False)))

    def _by_name(self, entries: dict[str, Any], target: Any, doubts: tuple[str, ...]) -> Iterator[Batch]:
        def way(args: tuple[Any, ...], keys: list[str], left_out: list[str]) -> Batch:
            lost = (f"The model takes no {_listed(left_out)}, so that is left out.",) if left_out else ()
            unnamed = tuple(key for key in keys if key in unplaced)
            batch = Batch(
                args,
                {key: entries[key] for key in keys},
                target,
                unnamed=unnamed,
                notes=tuple(map(Doubt, (*doubts, *lost))),
            )
            in_order = [key for key in self._names if key in entries] + list(entries)
            return self._masked(batch, {key: entries[key] for key in in_order})

        known = [key for key in entries if key in self._names]
        inputs = [key for key in known if key in self._required or key not in _LABELS]
        others = [key for key in entries if key not in (*known, *_LABELS, *_BOOKKEEPING) and tensors_in(entries[key])]
        unplaced = [key for key in others if not is_padding_mask(str(key))]
        if not inputs:
            if self._takes_any_name and not self._required:
                yield way((), others, [])
            yield way((entries,), [], [])
            if len(unplaced) == 1:
                yield way((entries[unplaced[0]],), [], [])
            return
        unfilled = [name for name in self._names if name not in (*known, *_LABELS, *self._switches)]
        if unplaced and unfilled and not self._takes_any_name:
            raise DataError(
                f"The batch holds {_listed(unplaced)}, which the model does not take. Rename it to one of "
                f"{some_of(unfilled)}, remove it, or {_OWN_CALL}."
            )
        # Labels are passed too where the model takes them, since it may build a decoder's inputs from them.
        for keys in (known, inputs):
            if self._takes_any_name:
                yield way((), keys + others, [])
            yield way((), keys, unplaced)

    def _masked(self, batch: Batch, named: Mapping[str, Any]) -> Batch:
        found, doubts = find_padding(named, self.sequence_first)
        numbers = {id(tensor): k for k, tensor in enumerate(batch.inputs)}
        padding = {numbers[id(named[name])]: marks for name, marks in found.items() if id(named[name]) in numbers}
        notes = [*batch.notes, *map(Doubt, doubts)]
        labels = named.get("labels")
        has_decoder = "decoder_attention_mask" in self._names and "decoder_attention_mask" not in named
        if has_decoder and isinstance(labels, Tensor) and (labels == IGNORED_LABEL).any():
            notes.append("All of the decoder's positions count. To leave out padding, give `decoder_attention_mask`.")
        return replace(batch, padding=padding, sample_axis=int(self.sequence_first is True), notes=tuple(notes))


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Return the arguments of ``forward``. Those of a wrapper that takes anything are those of what it wraps."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (ValueError, TypeError):  # TorchScript shows no signature
        return [inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)]
    children = list(model.children())
    if parameters and all(p.kind in _ANY_NUMBER for p in parameters) and len(children) == 1:
        return [*(p for p in _parameters(children[0]) if p.kind not in _ANY_NUMBER), *parameters]
    return parameters


def _listed(keys: list[str]) -> str:
    return some_of([repr(key) for key in keys])


def _could_be_mask(entry: Any, first: Any) -> bool:
    if not (isinstance(entry, Tensor) and isinstance(first, Tensor)) or entry.ndim != 2:
        return False
    return first.shape[:2] in (entry.shape, entry.shape[::-1]) and bool(((entry == 0) | (entry == 1)).all())


def _left_over(entries: list[Any], n_inputs: int) -> tuple[str, ...]:
    if not tensors_in(entries[n_inputs + 1 :]):
        return ()
    return (
        f"A batch has {len(entries)} entries, but the model takes only {n_inputs}. Entry {n_inputs + 1} is taken as "
        f"the target, and the later ones are left out. If they are inputs, {_OWN_CALL}.",
    )


def _target_of(item: Any, n_inputs: int) -> Any:
    if isinstance(item, Mapping):
        return next((item[key] for key in _LABELS if key in item), None)
    return item[n_inputs] if isinstance(item, tuple | list) and len(item) > n_inputs else None
