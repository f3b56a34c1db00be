"""Monitor a run of the Hugging Face Trainer. Needs `pip install transformers accelerate`."""

import tempfile
from typing import Any

import torch
import transformers

import condensation


class RankMonitor(transformers.TrainerCallback):
    """The Trainer shows its loss only when it logs, so give it `logging_steps=1`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, train_dataloader: Any, **_: Any) -> None:
        self.monitor = condensation.Monitor(
            model, train_dataloader, every=20, max_samples=64, layers="*.mlp.up_proj", start_step=state.global_step
        )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self.monitor.step(logs["loss"])

    def on_train_end(self, *args: Any, **_: Any) -> None:
        self.monitor.close()


transformers.set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
counting = (torch.randint(50, (400, 1)) + torch.arange(16)) % 50
examples = [{"input_ids": row, "labels": row} for row in counting]
with tempfile.TemporaryDirectory() as folder:
    quiet: dict[str, Any] = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    settings = transformers.TrainingArguments(folder, max_steps=200, learning_rate=3e-3, logging_steps=1, **quiet)
    callback = RankMonitor()
    trainer = transformers.Trainer(model, settings, train_dataset=examples, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
print(callback.monitor.history)
