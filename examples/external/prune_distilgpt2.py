"""Cut distilgpt2's MLPs to one width, reload it, and compare its perplexity with torch-pruning's at the same size.

Needs `pip install transformers torch-pruning` and a download. The text is Python's own reference manual.
"""

import copy
import math
import pydoc_data.topics
import tempfile
import warnings

import torch
import torch_pruning
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import condensation

NAME = "distilbert/distilgpt2"
LENGTH = 128


def batches(topics: list[str], count: int) -> list[Tensor]:
    """Return so many rows of tokens, evenly spread over these topics."""
    text = " ".join(" ".join(topics).split())
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
    return list(rows[:: len(rows) // count][:count].split(8))


def perplexity(net: nn.Module) -> float:
    with torch.no_grad():
        return math.exp(sum(net(rows, labels=rows).loss.item() for rows in held_out) / len(held_out))


def by_condensation(width: int) -> nn.Module:
    smaller = copy.deepcopy(model)
    data = [{"input_ids": rows, "use_cache": False} for rows in calibration]
    smaller.transformer = condensation.prune(model.transformer, data, layers="*.mlp.c_fc", width=width).model
    smaller.config.n_inner = width
    smaller.tie_weights()
    with tempfile.TemporaryDirectory() as folder:
        smaller.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder)


def with_linear_layers() -> nn.Module:
    """Copy the model with `nn.Linear` in its MLPs, which torch-pruning knows, and give those their gradients."""
    net = copy.deepcopy(model)
    for block in net.transformer.h:
        for name in ("c_fc", "c_proj"):
            old = getattr(block.mlp, name)
            new = nn.Linear(*old.weight.shape)
            new.load_state_dict({"weight": old.weight.T, "bias": old.bias})
            setattr(block.mlp, name, new)
    for rows in calibration:
        net(rows, labels=rows).loss.backward()
    return net


def by_torch_pruning(width: int, importance: torch_pruning.importance.Importance) -> nn.Module:
    net = copy.deepcopy(with_gradients)
    for new, old in zip(net.parameters(), with_gradients.parameters(), strict=True):
        new.grad = old.grad.clone()
    for mlp in (block.mlp for block in net.transformer.h):
        graph = torch_pruning.DependencyGraph().build_dependency(mlp, example_inputs=torch.zeros(1, 1, 768))
        cut = torch_pruning.prune_linear_out_channels
        scores = importance(graph.get_pruning_group(mlp.c_fc, cut, list(range(mlp.c_fc.out_features))))
        graph.get_pruning_group(mlp.c_fc, cut, scores.argsort(descending=True)[width:].tolist()).prune()
    return net


warnings.simplefilter("ignore", condensation.CondensationWarning)  # that the output changes is what is measured here
model = AutoModelForCausalLM.from_pretrained(NAME).eval()
topics = pydoc_data.topics.topics
# Long topics quote short ones, so those that share a paragraph with the held-out ones are left out.
held_out_topics = [topics[name] for name in ("debugger", "formatstrings", "string-methods")]
paragraphs = {part for topic in held_out_topics for part in topic.split("\n\n") if len(part) > 200}
other_topics = [topic for topic in dict.fromkeys(topics.values()) if paragraphs.isdisjoint(topic.split("\n\n"))]
calibration, held_out = batches(other_topics, 64), batches(held_out_topics, 32)
with_gradients = with_linear_layers()

print("| MLP width | Parameters | `prune` | torch-pruning, magnitude | torch-pruning, Taylor |\n|---|---|---|---|---|")
print(f"| 3072 | {model.num_parameters() / 1e6:.1f}M | {perplexity(model):.1f} | | |", flush=True)
for width in (2304, 1536, 768):
    ours = by_condensation(width)
    importances = torch_pruning.importance.GroupMagnitudeImportance(), torch_pruning.importance.GroupTaylorImportance()
    theirs = [perplexity(by_torch_pruning(width, importance)) for importance in importances]
    cells = " | ".join(f"{value:.1f}" for value in (perplexity(ours), *theirs))
    print(f"| {width} | {ours.num_parameters() / 1e6:.1f}M | {cells} |", flush=True)
