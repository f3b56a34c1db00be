"""What autograd's graph shows of a loss."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    """Yield each node of autograd's graph behind a tensor."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def leaves_of(loss: Tensor) -> set[Tensor]:
    """Return the tensors to which ``backward`` would give a gradient."""
    return {node.variable for node in graph_nodes(loss) if hasattr(node, "variable")}
