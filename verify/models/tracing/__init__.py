"""Find a model's layers in the torch calls of its forward pass, and read their neurons on data.

A pass is recorded as a graph (``_watch``). ``_weights`` finds the layers in it, ``_flow`` follows each one's outputs,
and ``_neurons`` picks the value to measure. Later passes only read those values (``_traced_model``).
"""

from condensation.verify.models.tracing._batches import Batches
from condensation.verify.models.tracing._calling import Batch, Forward
from condensation.verify.models.tracing._flow import SKIP_CONNECTION, Flow
from condensation.verify.models.tracing._graph import Op, Stored, Value, evaluate, replaced, tensors_in
from condensation.verify.models.tracing._layers import Layer, LayerCall, Site, Trace
from condensation.verify.models.tracing._marks import Columns, fitted, numbered, varying_axes
from condensation.verify.models.tracing._operations import SUMS, Kind, kind_of, unchanged
from condensation.verify.models.tracing._preserve import copy_of, device_of, undisturbed, unwrap
from condensation.verify.models.tracing._selection import Selection, select, skipped_notes
from condensation.verify.models.tracing._traced_model import Reading, TracedModel
from condensation.verify.models.tracing._weights import WeightUse, owner_of, stored_axis, untransposed

__all__ = [
    "SKIP_CONNECTION",
    "SUMS",
    "Batch",
    "Batches",
    "Columns",
    "Flow",
    "Forward",
    "Kind",
    "Layer",
    "LayerCall",
    "Op",
    "Reading",
    "Selection",
    "Site",
    "Stored",
    "Trace",
    "TracedModel",
    "Value",
    "WeightUse",
    "copy_of",
    "device_of",
    "evaluate",
    "fitted",
    "kind_of",
    "numbered",
    "owner_of",
    "replaced",
    "select",
    "skipped_notes",
    "stored_axis",
    "tensors_in",
    "unchanged",
    "undisturbed",
    "untransposed",
    "unwrap",
    "varying_axes",
]
