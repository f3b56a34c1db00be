import dataclasses
import gzip
import json
import re

import numpy as np
import pytest
import torch

from condensation import DataError, reproduce
from condensation._cli import main
from condensation.verify.experiments import _resnet
from condensation.verify.experiments._images import load_images
from condensation.verify.experiments._reproduce import EXPERIMENTS
from condensation.verify.experiments._zhou import FIG3, FIG4

PIXELS = np.random.default_rng(0).integers(256, size=(20, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


@pytest.fixture
def idx(tmp_path):
    for part in ("train", "t10k"):
        for kind, array in (("images-idx3", PIXELS[:, 0]), ("labels-idx1", LABELS)):
            raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(raw))
    return tmp_path


@pytest.fixture
def fewer_nets(monkeypatch):
    """Keep two of the five activations, and cut the six-layer run short. Their pictures take most of the time."""
    two = FIG3[:2]
    for name, nets in {"fig3": two, "fig15": two, "fig7": [*two, dataclasses.replace(FIG4, steps=40)]}.items():
        monkeypatch.setitem(EXPERIMENTS[name].run.keywords, "nets", nets)


def test_the_command_lists_runs_and_reports(tmp_path, capsys, fewer_nets):
    assert main(["reproduce", "--list", "--json"]) == 0
    assert {"fig3", "fig18b", "example4.3", "conjecture"} <= {
        row["name"] for row in json.loads(capsys.readouterr().out)
    }
    assert main(["reproduce", "fig3", "fig15", "fig7", "--quick", "--json", "--out", str(tmp_path)]) == 0
    fig3 = json.loads(capsys.readouterr().out)["experiments"][0]
    # Adam gives x·tanh x the four lines that the cube predicts, and not the paper's two.
    assert (fig3["outcome"], fig3["findings"][1]["predicted"], fig3["findings"][1]["measured"][0][0]) == (
        "partly",
        "4",
        "4",
    )
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("data:image/png") == 3
    assert main(["reproduce", "fig99", "--out", str(tmp_path)]) == 2


def test_image_experiments_label_a_substitute(idx, monkeypatch):
    monkeypatch.setattr(_resnet, "_QUICK_STEPS", 3)
    state = torch.get_rng_state()
    for outcome in reproduce(["fig18b", "fig18c"], quick=True, images=idx).experiments:
        assert outcome.outcome != "not run"
        assert {len(finding.measured) for finding in outcome.findings} == {1}  # one value for the one seed
        assert all(re.search(r"\d", finding.measured[0]) for finding in outcome.findings)
        assert "substitute" in " ".join(outcome.settings)
    assert torch.equal(state, torch.get_rng_state())


def test_the_convolutional_part_has_the_size_of_resnet_18():
    body = _resnet.ResNet18Like("tanh", 3, 10).body
    assert sum(p.numel() for p in body.parameters()) == 11_689_512 - 513_000  # He et al.'s, less its last layer


def test_image_files(idx):
    assert np.array_equal(load_images(idx, "MNIST").train[0], PIXELS[:, :1])
    for names, labels in ((("data_batch_1", "test_batch"), [LABELS]), (("train", "test"), [LABELS // 5, LABELS])):
        for name in names:
            np.column_stack([*labels, PIXELS.reshape(20, -1)]).tofile(idx / f"{name}.bin")
    for name in ("CIFAR-10", "CIFAR-100"):
        found = load_images(idx, name)
        assert (found.name, found.test[1].tolist()) == (name, LABELS.tolist())
        assert np.array_equal(found.train[0], PIXELS)
    (idx / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"\0\0\x08\x03\xff"))
    for folder, words in ((idx, "damaged"), (idx / "nothing", "no images")):
        with pytest.raises(DataError, match=words):
            load_images(folder, "MNIST")
