"""Monitor a Lightning run, and carry on in the same file after a checkpoint. Needs `pip install lightning`."""

import tempfile
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import condensation


class RankMonitor(lightning.Callback):
    def __init__(self, data: Any, path: str) -> None:
        self.data, self.path = data, path

    def on_train_start(self, trainer: lightning.Trainer, module: nn.Module) -> None:
        self.monitor = condensation.Monitor(
            module, self.data, path=self.path, resume=True, start_step=trainer.global_step
        )

    def on_train_batch_end(self, trainer: lightning.Trainer, module: nn.Module, outputs: Any, *_: Any) -> None:
        self.monitor.step(outputs["loss"])

    def on_train_end(self, *_: Any) -> None:
        self.monitor.close()


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


lightning.seed_everything(0)
x = torch.linspace(-1, 1, 640)[:, None]
loader = DataLoader(TensorDataset(x, torch.sin(9 * x)), batch_size=32, shuffle=True)
with tempfile.TemporaryDirectory() as folder:
    quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    for steps, checkpoint in ((500, None), (1000, f"{folder}/last.ckpt")):
        callback = RankMonitor(x, f"{folder}/ranks.jsonl")
        trainer = lightning.Trainer(max_steps=steps, precision="64-true", callbacks=[callback], **quiet)
        trainer.fit(Regression(), loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{folder}/last.ckpt")
    history = condensation.Monitor.load(f"{folder}/ranks.jsonl")
print(history, history.steps.tolist(), sep="\n")
