"""Let a layer take back what it can of the errors that earlier cuts pass on to it."""

from collections.abc import Iterable

import torch

from condensation.analysis.rank import MOST_WIDTH, GramAccumulator, gram_matrix, least_squares_from_gram
from condensation.core import in_float64
from condensation.verify.models.pruning._groups import ReadingLayer
from condensation.verify.models.tracing import Batch, TracedModel

NODES_PER_WEIGHT = 2  # with fewer data points for each weight that it fits, a fit would learn the data by heart


def refit(original: TracedModel, smaller: TracedModel, reader: ReadingLayer, batches: Iterable[Batch]) -> None:
    """Change a linear layer by least squares, so that its outputs come closest to those in the original model."""
    weight = reader.weight.stored.tensor.data.movedim(reader.weight.axis, 0)
    if reader.use.is_convolution or weight.ndim != 2 or sum(weight.shape) >= MOST_WIDTH:
        return
    gram = GramAccumulator(precise=False)
    n_nodes = 0
    for batch in batches:
        wanted = original.rows([batch], reader.name, "preactivation")
        inputs, outputs = smaller.rows_of_each([batch], [(reader.name, "input"), (reader.name, "preactivation")])
        if not len(wanted) and not len(outputs):
            continue
        if wanted.shape != outputs.shape or len(wanted) != len(inputs):
            return  # a router now sends it other rows, or it has lost neurons of its own
        errors = in_float64(wanted) - in_float64(outputs)
        constant = errors.new_full((len(errors), 1), float(reader.bias is not None))
        gram.add(torch.cat([in_float64(inputs), constant, errors], dim=1))
        n_nodes += len(wanted)
    count = len(weight) + 1
    if n_nodes < NODES_PER_WEIGHT * count:
        return
    matrix = gram_matrix(gram)
    change = torch.from_numpy(least_squares_from_gram(matrix[:count, :count], matrix[:count, count:]))
    weight += change[:-1].to(weight)
    if reader.bias is not None:
        bias = reader.bias.tensor.data
        bias += change[-1].reshape(bias.shape).to(bias)
