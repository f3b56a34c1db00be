"""The rule for the end of the initial stage, applied to a user's model."""

import numpy as np
import torch

from condensation.analysis.run import STAGE_TOLERANCE, Stage, stage_is_over
from condensation.core import Array
from condensation.verify.models.predicting._signals import LastLayer
from condensation.verify.models.predicting._working_copy import WorkingCopy
from condensation.verify.models.tracing import Reading, Site


class LayerStage:
    """It looks at the last layer's outputs, so that a factor or a sigmoid after them does not count as learning."""

    def __init__(self, copy: WorkingCopy, last: LastLayer, *, is_coupled: bool = False) -> None:
        self._copy = copy
        self.curvature = last.curvature
        self._counts = copy.targets.counting(len(last.targets))
        self._targets = last.targets[self._counts]
        misfit = self._targets - self._targets.mean(axis=0) * copy.fits_mean
        self._stage = Stage.under(
            copy.optimizer, misfit, self.clear_means(), has_constant=copy.has_constant, is_coupled=is_coupled
        )
        # Such as a bias that was set to the mean: that is no learning either.
        self._first_constant = self._look()[0].mean(axis=1, keepdims=True)

    def clear_means(self) -> Array:
        """Return each output's first mean residual, or 0 where that is too small to be followed by its sign."""
        mean = self._targets.mean(axis=0)
        return np.where(np.abs(mean) > STAGE_TOLERANCE * self._targets.std(axis=0), mean, 0.0)

    def is_over(self) -> bool:
        """Apply the rule to the present weights."""
        output, features, taylor_error = self._look()
        # The features' constants are not known here, so they count both with and without their means.
        signal = self._stage.signal(np.vstack([features, features - features.mean(axis=1, keepdims=True)]))
        return bool(stage_is_over(taylor_error, self._stage.drift(output - self._first_constant, signal)))

    def _look(self) -> tuple[Array, Array, float]:
        """Return the last layer's outputs, (K, n), its inputs, (m, n), and the worst error of a leading term."""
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
        return output[self._counts].T, features[self._counts].T, max(errors)
