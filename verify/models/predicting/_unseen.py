"""What a user's own run has, and a followed copy of the model does not."""

from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from condensation.analysis.run import is_instance
from condensation.core import Doubt, SettingError
from condensation.verify.models.loss import leaves_of


def outside_doubts(loss: Tensor, twin: nn.Module, model: nn.Module, optimizer: Any) -> list[str]:
    """Refuse a loss on the twin that reads trained weights from elsewhere. Other parameters get a doubt."""
    leaves = leaves_of(loss) - set(twin.parameters())
    if leaves & set(model.parameters()):
        raise SettingError(
            "The loss reads your own model. Let `residual` or `objective` call only the model that it is given, "
            "which is a copy."
        )
    remedy = "Make it an attribute of the model, and read it from the model that the function is given"
    if is_instance(optimizer) and leaves & {one for group in optimizer.param_groups for one in group["params"]}:
        raise SettingError(f"The optimiser trains a parameter of the loss that is not part of the model. {remedy}.")
    if any(isinstance(leaf, nn.Parameter) for leaf in leaves):
        return [Doubt(f"A parameter of the loss is not part of the model, and is held fixed. Is it trained? {remedy}.")]
    return []


def run_doubts(data: Any, n_batches: int, batch_size: int | None, optimizer: Any) -> list[str]:
    doubts = []
    if isinstance(data, DataLoader) and n_batches > 1 and batch_size is None:
        doubts.append("The loader's minibatches are joined into one. A run that steps on each of them will differ.")
    if is_instance(optimizer) and any("initial_lr" in group for group in optimizer.param_groups):
        doubts.append("The optimiser has a scheduler, which is not followed. This is for its present rate throughout.")
    if is_instance(optimizer) and any(optimizer.state.values()):
        doubts.append("The optimiser has taken steps already. This is for a new one, without that memory.")
    return [*map(Doubt, doubts)]
