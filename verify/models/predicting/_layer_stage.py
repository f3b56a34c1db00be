"""The rule for the end of the initial stage, applied to a user's model."""

import numpy as np
import torch

from condensation.analysis.run import STAGE_TOLERANCE, least_mean, residual_drift, signal_size, stage_is_over
from condensation.core import Array
from condensation.verify.models.predicting._signals import LastLayer
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Reading, Site


class LayerStage:
    """It looks at the last layer's outputs, so that a factor or a sigmoid after them does not count as learning."""

    def __init__(self, copy: WorkingCopy, last: LastLayer) -> None:
        self._copy = copy
        self.curvature = last.curvature
        self._counts = copy.counts.cpu().numpy() if len(last.targets) == len(copy.counts) else slice(None)
        self._targets = last.targets[self._counts]
        self._first_constant: Array | None = None  # such as a bias that was set to the mean: no learning either

    def clear_means(self) -> Array:
        """Return each output's first mean residual, or 0 where that is too small for Adam to follow."""
        mean = self._targets.mean(axis=0)
        return np.where(np.abs(mean) > STAGE_TOLERANCE * self._targets.std(axis=0), mean, 0.0)

    def is_over(self) -> bool:
        """Apply the rule to the present weights."""
        copy = self._copy
        outputs, last_inputs, errors = [], [], [0.0]

        def listen(reading: Reading) -> None:
            rows = reading.tap.columns(reading.tensor)
            if reading.site == "input":
                last_inputs.append(rows.clone())
            elif reading.name == copy.last_layer.name:
                outputs.append(rows.clone())
            else:
                errors.append(copy.traced.layers[reading.name].taylor_error(rows))

        wanted: list[tuple[str, Site]] = [(name, "preactivation") for name in copy.traced.layers]
        for batch in copy.batches:
            copy.traced.run(batch, [*wanted, (copy.last_layer.name, "input")], listen)
        output, features = (torch.cat(parts).cpu().numpy() for parts in (outputs, last_inputs))
        if len(features) != len(output):  # as for a last layer that is a convolution
            features = output
        output, features = output[self._counts].T, features[self._counts].T
        if self._first_constant is None:
            self._first_constant = output.mean(axis=1, keepdims=True)
        output = output - self._first_constant
        residual = self._targets
        unfitted_mean: float | None = np.inf
        if copy.optimizer == "adam":
            unfitted_mean = least_mean(self.clear_means())
        elif copy.has_constant:
            residual = residual - residual.mean(axis=0)
            unfitted_mean = None
        signal = signal_size(np.vstack([features, features - features.mean(axis=1, keepdims=True)]), residual)
        return bool(stage_is_over(max(errors), residual_drift(output, signal, unfitted_mean)))
