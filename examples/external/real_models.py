"""Compare every rank that `inspect_model` gives on library models with plain hooks and an SVD.

Needs `pip install transformers peft` and two downloads. It fails if any rank differs.
"""

import fnmatch
import pydoc_data.topics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import condensation

EPSILONS = (1e-2, 1e-4, 1e-6)
# For a row's name: the module to hook, "input" or "output", and a function that picks the row's values from that.
Place = tuple[str, str, Callable[[Tensor], Tensor]]


def hooked(model: nn.Module, batch: dict[str, Any], module: str, side: str) -> Tensor:
    seen = []
    hook = model.get_submodule(module).register_forward_hook(
        lambda _, inputs, output: seen.append((inputs[0] if side == "input" else output).clone())
    )
    with torch.no_grad():
        model(**batch)
    hook.remove()
    return seen[0]


def ranks(rows: Tensor) -> list[int]:
    eigenvalues = np.linalg.svd(rows.double().numpy(), compute_uv=False) ** 2 / len(rows)
    return [int((eigenvalues > eps).sum()) for eps in EPSILONS]


def compare(title: str, model: nn.Module, batch: dict[str, Any], place_of: Callable[[str], Place]) -> int:
    """Print how many rows and heads agree, and return how many do not."""
    report = condensation.inspect_model(model.eval(), batch)
    n_compared, n_wrong = 0, 0
    for name, row in report.layers.items():
        module, side, pick = place_of(name)
        values = pick(hooked(model, batch, module, side))
        if values.ndim == 4:
            values = values.movedim(1, -1)
        in_decoder = name.startswith("decoder") and not fnmatch.fnmatch(name, "*EncDecAttention.[kv]")
        mask = batch.get("decoder_attention_mask" if in_decoder else "attention_mask")
        rows = values.flatten(0, -2) if mask is None else values[mask.bool()]
        for found, own in zip((row, *row.heads), (rows, *rows.chunk(len(row.heads) or 1, -1)), strict=False):
            ours = [found.spectrum.rank(eps) for eps in EPSILONS] if found.spectrum else None
            n_compared += 1
            if ours != ranks(own):
                n_wrong += 1
                print(f"  {found.layer}: {ours}, but hooks give {ranks(own)}")
    print(f"{title}: {n_compared - n_wrong} of {n_compared} layers and heads agree")
    return n_wrong


def whole(values: Tensor) -> Tensor:
    return values


def read_by(readers: dict[str, str]) -> Callable[[str], Place]:
    """The layers named here have the neurons that a sibling reads. All others have their own outputs."""

    def place_of(name: str) -> Place:
        name = name.removesuffix(".base_layer").removesuffix(".lora_B.default")  # hook the sum, which is their parent
        parent, _, own = name.rpartition(".")
        return (f"{parent}.{readers[own]}", "input", whole) if own in readers else (name, "output", whole)

    return place_of


def fused(sizes: list[int], readers: dict[str, str]) -> Callable[[str], Place]:
    def place_of(name: str) -> Place:
        module, _, part = name.partition(":")
        if not part:
            return read_by(readers)(name)
        return module, "output", lambda values: values.split(sizes, -1)[["query", "key", "value"].index(part)]

    return place_of


def in_resnet(name: str) -> Place:
    """A block's last convolution and its shortcut share the activation after their sum."""
    layer = name.removesuffix(".convolution")
    for ending in (".layer.2", ".shortcut"):
        layer = layer.removesuffix(ending) if "stages" in layer else layer
    return layer, "output", whole


def tokens(rows: int, length: int, prefix: str = "") -> dict[str, Tensor]:
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {f"{prefix}input_ids": torch.randint(100, (rows, length)), f"{prefix}attention_mask": mask.long()}


def llama(attention: str = "sdpa") -> nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, initializer_range=0.1, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def t5(feed_forward: str) -> nn.Module:
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 160, "num_heads": 4, "num_layers": 2}
    config = transformers.T5Config(vocab_size=100, feed_forward_proj=feed_forward, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


warnings.simplefilter("ignore", condensation.CondensationWarning)  # with few tokens, some ranks are capped by them
torch.manual_seed(0)
gated = read_by({"gate_proj": "down_proj", "up_proj": "down_proj"})
in_t5 = read_by({"wi": "wo", "wi_0": "wo", "wi_1": "wo"})
falcon = transformers.FalconConfig(vocab_size=100, hidden_size=32, num_attention_heads=4, num_hidden_layers=2)
lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "gate_proj", "down_proj"], init_lora_weights=False)

text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:20_000]
words = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt", verbose=False)
photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 127.5 - 1

wrong = [
    compare("Llama", llama(), tokens(12, 16), gated),
    compare("Llama, eager attention", llama("eager"), tokens(12, 16), gated),
    compare("Llama with LoRA", peft.get_peft_model(llama(), lora), tokens(12, 16), gated),
    compare("T5, unequal lengths", t5("relu"), tokens(12, 16) | tokens(12, 9, "decoder_"), in_t5),
    compare("T5, equal lengths, gated", t5("gated-gelu"), tokens(12, 12) | tokens(12, 12, "decoder_"), in_t5),
    compare(
        "Falcon",
        transformers.FalconForCausalLM(falcon),
        tokens(12, 16),
        fused([32, 8, 8], {"dense_h_to_4h": "dense_4h_to_h"}),
    ),
    compare(
        "distilgpt2",
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        {"input_ids": words.input_ids[0, :512].reshape(4, 128)},
        fused([768] * 3, {"c_fc": "c_proj"}),
    ),
    compare(
        "ResNet-50",
        transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        {"pixel_values": photos[..., 100:324, 200:424]},
        in_resnet,
    ),
]
raise SystemExit(sum(wrong) > 0)
