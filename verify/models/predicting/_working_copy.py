"""A float64 copy of a user's model, with its loss and its optimiser."""

import torch
from torch import nn

from condensation.analysis.data import DataLike, Target
from condensation.analysis.run import LossLike, OptimizerLike, read_loss, read_optimizer, untrained_by
from condensation.core import Array, TheoryError, check_count, in_float64
from condensation.verify.models.loss import ModelLoss, no_head
from condensation.verify.models.tracing import Forward, Value, copy_of, device_of, unwrap


class WorkingCopy(ModelLoss):
    """It can be trained and examined again and again, and the user's model is never touched."""

    def __init__(
        self,
        model: nn.Module,
        data: DataLike,
        *,
        optimizer: OptimizerLike,
        lr: float | None = None,
        loss: LossLike,
        target: Target,
        forward: Forward | None,
        batch_size: int | None,
        drop_last: bool,
    ) -> None:
        self.optimizer = read_optimizer(optimizer, lr=lr)
        loss = read_loss(loss)
        check_count("batch_size", batch_size, optional=True)
        training = [part for part in unwrap(model).modules() if part.training]
        if any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in training):
            raise TheoryError(
                "Batch norm in training mode rescales small neurons to size 1, which the theory does not cover. "
                "Remove it, or call `model.eval()` if you train with it frozen."
            )
        self.batch_size = batch_size
        self.drop_last = bool(drop_last)
        exact_on = in_float64(torch.zeros(0, device=device_of(model))).device
        twin = copy_of(model).eval()
        twin = (twin if exact_on == device_of(model) else twin.to(exact_on)).double()
        left_alone = untrained_by(optimizer, unwrap(model))
        held = [parameter for name, parameter in twin.named_parameters() if name not in left_alone]
        # A model that is frozen as a whole is taken as one to be trained as a whole.
        self.trained = [parameter for parameter in held if parameter.requires_grad] or held
        super().__init__(twin.requires_grad_(), data, loss, target=target, forward=forward)
        if self.batches[0].differentiates:
            raise TheoryError("The model returns derivatives, which the theory does not cover. Pass its network alone.")
        if any(isinstance(part, nn.modules.dropout._DropoutNd) and part.p for part in training):
            self.notes.append("Dropout is turned off here. In training it adds noise, which can shift the lines.")
        self.ends_plainly = self.head() is no_head

    def is_trained(self, value: Value | None) -> list[bool]:
        """Tell for each parameter that a weight or a bias is made of whether it is trained."""
        moving = set(map(id, self.trained))
        owners = [leaf.owners[0] for leaf in value.stored] if value is not None else []
        return [id(owner.tensor) in moving for owner in owners if owner.is_parameter]

    @property
    def has_output_bias(self) -> bool:
        return any(self.is_trained(self.last_layer.calls[0].linear.bias))

    @property
    def has_constant(self) -> bool:
        """Whether the last layer's output has a constant part that can move while the neurons are still small."""
        readers = (layer for layer in self.traced.layers.values() if self.last_layer.use in layer.neurons.flow.readers)
        has_offset = any(layer.neurons.term and layer.neurons.term.value for layer in readers)
        return self.has_output_bias or (has_offset and any(self.is_trained(self.last_layer.use.weight)))

    @property
    def fits_mean(self) -> bool:
        return self.has_constant and self.optimizer.fits_mean_first

    def neuron_weights(self, name: str) -> Array:
        rows = self.traced.layers[name].neuron_weights()
        assert rows is not None  # only sums of convolutions have none, and they are not predicted
        return rows
