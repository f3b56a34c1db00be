"""What each torch call does to the entries of a tensor. This is the only list of torch's function names."""

import enum
import functools
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from condensation.multiplicity import canonical
from condensation.verify.models.tracing._graph import Op, Value


class Kind(enum.Enum):
    SAME = enum.auto()  # the same numbers, copied or cast; dropout too, as the model is in evaluation mode
    MOVE = enum.auto()  # entries are rearranged, picked, repeated or joined
    ENTRYWISE = enum.auto()
    REDUCTION = enum.auto()
    NORM = enum.auto()
    SPATIAL = enum.auto()  # pooling, padding and resampling, which keep channels apart
    SCATTER = enum.auto()  # rows are written or added into another tensor
    PRODUCT = enum.auto()  # of matrices
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()
    SOFTMAX = enum.auto()
    READS = enum.auto()  # it reads values as they are, and hides no activation: a loss, or a recurrent layer
    CONSTANT = enum.auto()  # only the shape of its argument counts
    UNKNOWN = enum.auto()


_NAMES = {
    Kind.SAME: "clone contiguous to to_copy type type_as float double half bfloat16 detach data alias cpu cuda "
    "requires_grad positive",
    Kind.MOVE: "view view_as unsafe_view reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute t T mT "
    "transpose swapaxes swapdims movedim moveaxis getitem select narrow slice index_select gather take_along_dim "
    "chunk split split_with_sizes tensor_split unbind cat concat concatenate hstack vstack column_stack stack expand "
    "expand_as broadcast_to repeat repeat_interleave tile flip roll pixel_shuffle pixel_unshuffle channel_shuffle",
    Kind.REDUCTION: "sum mean amax amin var std var_mean std_mean norm linalg_norm linalg_vector_norm logsumexp",
    Kind.NORM: "batch_norm instance_norm layer_norm group_norm rms_norm normalize local_response_norm",
    Kind.SPATIAL: "pad interpolate",
    Kind.SCATTER: "setitem index_add index_put index_copy scatter scatter_add",
    Kind.PRODUCT: "linear matmul mm bmm mv addmm addmv baddbmm einsum tensordot inner",
    Kind.CONVOLUTION: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
    Kind.ATTENTION: "scaled_dot_product_attention",
    Kind.SOFTMAX: "softmax log_softmax",
    Kind.READS: "cross_entropy binary_cross_entropy binary_cross_entropy_with_logits grad lstm gru "
    "rnn_tanh rnn_relu lstm_cell gru_cell cosine_similarity",
    Kind.ENTRYWISE: "add sub rsub mul div rdiv rpow neg where masked_fill and or invert prelu",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_SPELLINGS = {"multiply": "mul", "subtract": "sub", "negative": "neg", "rtruediv": "rdiv", "radd": "add", "rmul": "mul"}
_SPELLINGS |= dict.fromkeys(("divide", "truediv", "true_divide", "itruediv"), "div")
_SPELLINGS |= {"iadd": "add", "isub": "sub", "imul": "mul", "linalg_matmul": "matmul"}
_SPELLINGS |= {f"native_{name}": name for name in ("batch_norm", "layer_norm", "group_norm")}  # in TorchScript
_SPELLINGS |= dict.fromkeys(("cudnn_batch_norm", "native_batch_norm_legit_no_training"), "batch_norm")

SUMS = {"add", "sub", "rsub"}
JOINS = {"cat", "concat", "concatenate", "hstack", "vstack", "column_stack", "stack"}
KEEP_ORDER = {"view", "view_as", "unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
TRANSPOSES = {"t", "T", "mT", "transpose", "permute", "swapaxes", "swapdims", "movedim", "moveaxis"}
READ_VALUES = {"bool", "int", "float", "index", "item", "tolist", "numpy", "array", "equal", "allclose", "is_nonzero"}


def name_of(func: Callable[..., Any]) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as ``T``
        name = func.__self__.__name__  # type: ignore[attr-defined]
    name = name.strip("_").removeprefix("special_")
    return _SPELLINGS.get(name, name)


def kind_of(op: Op) -> Kind:
    if op.name in ("max", "min"):  # of two tensors, or along an axis
        return Kind.ENTRYWISE if len(op.inputs) == 2 else Kind.REDUCTION
    return kind_named(op.name)


@functools.cache
def kind_named(name: str) -> Kind:
    if name in _KINDS:
        return _KINDS[name]
    if name.endswith("_like") or name.startswith("new_"):
        return Kind.CONSTANT
    if "dropout" in name:
        return Kind.SAME
    if "pool" in name or name.startswith("upsample"):
        return Kind.SPATIAL
    if name.endswith("_loss"):
        return Kind.READS
    return Kind.ENTRYWISE if name.isidentifier() and (canonical(name) or _is_pointwise(name)) else Kind.UNKNOWN


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or not hasattr(packet, "overloads"):
        return False
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def sources_of(op: Op) -> list[Value]:
    """Return the inputs whose numbers matter, and not only their shape or type."""
    kind = kind_of(op)
    if kind is Kind.CONSTANT:
        return []
    return op.inputs[:1] if kind is Kind.SAME or op.name.endswith("_as") else op.inputs


def is_linear(op: Op, varying: list[Value]) -> bool:
    """Tell whether an entrywise call is linear in these of its inputs, which may repeat."""
    if op.name in SUMS or op.name == "neg":
        return True
    if op.name == "mul":
        return len(varying) <= 1
    if op.name in ("addcmul", "addcdiv", "lerp"):
        return len(varying) <= 1 and not (op.name == "addcdiv" and op.inputs[-1] in varying)
    if op.name == "div":
        return op.argument(1, "other") not in varying
    if op.name in ("where", "masked_fill"):
        return all(value.dtype is not torch.bool for value in varying)
    return False


def reduced_axes(op: Op) -> tuple[int, ...]:
    """Return the axes that a reduction removes, counted from 0."""
    ndim = op.inputs[0].ndim
    axes = op.argument(2 if "norm" in op.name else 1, "dim", op.keywords.get("axis"))
    if axes is None or isinstance(axes, bool) or axes in ((), []) or not ndim:
        return tuple(range(ndim))
    return tuple(axis % ndim for axis in ([axes] if isinstance(axes, int) else axes))


def unchanged(value: Value) -> Value:
    """Return the earliest value with the same numbers."""
    while value.op is not None and kind_of(value.op) is Kind.SAME:
        value = value.op.inputs[0]
    return value


class MatrixProduct(NamedTuple):
    """A product of two tensors as ``einsum`` would write it, with a letter for each axis."""

    factors: tuple[Value, Value]
    letters: tuple[str, str]
    result: str
    added: Value | None = None


def product_of(op: Op) -> MatrixProduct | None:
    if kind_of(op) is not Kind.PRODUCT or len(op.inputs) < 2:
        return None
    if op.name == "einsum":
        return _einsum(op)
    if op.name == "linear":
        x, weight = op.argument(0, "input"), op.argument(1, "weight")
        rows = string.ascii_uppercase[: x.ndim - 1]
        neurons = "n" if weight.ndim == 2 else ""
        return MatrixProduct((x, weight), (rows + "k", neurons + "k"), rows + neurons, op.argument(2, "bias"))
    if op.name in ("tensordot", "inner"):
        return _contraction(op)
    added = op.inputs[0] if op.name in ("addmm", "addmv", "baddbmm") else None
    first, second = op.inputs[1:3] if added else op.inputs[:2]
    shared = string.ascii_uppercase[: max(first.ndim, second.ndim, 2) - 2]
    rows = "m" if first.ndim > 1 else ""
    columns = "n" if second.ndim > 1 else ""
    letters = (shared + rows + "k")[-first.ndim :], (shared + "k" + columns)[-second.ndim :]
    return MatrixProduct((first, second), letters, shared + rows + columns, added)


def _contraction(op: Op) -> MatrixProduct | None:
    first, second = op.inputs[:2]
    axes = ([-1], [-1]) if op.name == "inner" else op.argument(2, "dims", 2)
    if isinstance(axes, Value) or not (first.ndim and second.ndim):
        return None
    pairs = zip(*((range(-axes, 0), range(axes)) if isinstance(axes, int) else axes), strict=True)
    left, right = string.ascii_uppercase[: first.ndim], list(string.ascii_lowercase[: second.ndim])
    for own, other in pairs:
        right[other] = left[own]
    result = "".join(letter for letter in (*left, *right) if (letter in left) != (letter in right))
    return MatrixProduct((first, second), (left, "".join(right)), result)


def _einsum(op: Op) -> MatrixProduct | None:
    if len(op.inputs) != 2 or not isinstance(op.args[0], str):
        return None
    given, arrow, result = op.args[0].replace(" ", "").partition("->")
    parts = given.split(",")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    counts = [value.ndim - len(part.replace("...", "")) for value, part in zip(op.inputs, parts, strict=True)]
    ellipsis = string.digits[: max(counts)]
    first, second = (
        part.replace("...", ellipsis[len(ellipsis) - count :]) for part, count in zip(parts, counts, strict=True)
    )
    return MatrixProduct((op.inputs[0], op.inputs[1]), (first, second), result.replace("...", ellipsis))
