"""Inspect the MLP blocks of a pretrained language model. Needs `pip install transformers` and a download."""

import pydoc_data.topics
import resource
import sys
import time

from transformers import AutoModel, AutoTokenizer

import condensation


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


name = "distilbert/distilgpt2"
model, text = AutoModel.from_pretrained(name), " ".join(" ".join(pydoc_data.topics.topics.values()).split())
tokens = AutoTokenizer.from_pretrained(name)(text[:100_000], return_tensors="pt", verbose=False).input_ids
batches = [{"input_ids": rows} for rows in tokens[0, : 64 * 128].reshape(64, 128).split(8)]

before, start = peak_gigabytes(), time.perf_counter()
report = condensation.inspect_model(model, batches, layers="*.mlp.c_fc")
print(report)
for layer in report.layers.values():
    print(layer.layer, {eps: layer.spectrum.rank(eps) for eps in (1e-2, 1e-3, 1e-4)})
print(f"{time.perf_counter() - start:.0f} s; peak memory {before:.2f} GB before, {peak_gigabytes():.2f} GB after")
condensation.write_report(report, "out/distilgpt2.html")
