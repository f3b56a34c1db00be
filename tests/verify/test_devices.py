"""A model on an accelerator gives the answers that it gives on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import backend_registration

from condensation import inspect_model


@pytest.mark.skipif(not hasattr(backend_registration, "_DummyBackendModule"), reason="this torch has no stand-in")
def test_every_job_on_a_stand_in_for_a_gpu_and_for_mps():
    script = Path(__file__).with_name("device_jobs.py")
    results = json.loads(subprocess.run([sys.executable, script], stdout=subprocess.PIPE, check=True).stdout)
    expected = results.pop("cpu")
    assert list(results) == ["as the default", "without float64"]
    for situation, answers in results.items():
        for job, answer in answers.items():
            assert not isinstance(answer, str), f"{job}, {situation}: {answer}"
            assert answer == pytest.approx(expected[job], rel=1e-4, abs=1e-7, nan_ok=True), (job, situation)


HAS_NEWER_SETTINGS = hasattr(torch.backends, "fp32_precision")


class RoundsLikeAGpu(torch.overrides.TorchFunctionMode):
    """Keep 10 bits of each factor wherever torch's settings allow TF32."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        setting = {torch.conv1d: getattr(cudnn, "conv", cudnn), nn.functional.linear: matmul}.get(function)
        if setting and (setting.fp32_precision == "tf32" if HAS_NEWER_SETTINGS else setting.allow_tf32):
            args = (args[0].half().float(), args[1].half().float(), *args[2:])
        return function(*args, **kwargs or {})


@pytest.fixture(params=["the older switch", *["the newer setting"] * HAS_NEWER_SETTINGS])
def tf32_everywhere(request):
    if request.param == "the older switch":
        torch.set_float32_matmul_precision("high")
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    with RoundsLikeAGpu():
        yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("make", [lambda: nn.Conv1d(8, 32, 3, bias=False), lambda: nn.Linear(8, 32, bias=False)])
def test_tf32_adds_nothing_to_the_rank_and_stays_on_for_training(tf32_everywhere, make):
    torch.manual_seed(0)
    first = make()
    is_linear = isinstance(first, nn.Linear)
    first.weight.data = torch.stack([first.weight.data[k % 2] * (1 + k / 7) for k in range(32)])  # two lines
    model = nn.Sequential(first, nn.ReLU(), nn.Linear(32, 1) if is_linear else nn.Conv1d(32, 1, 1))
    x = 10 * torch.randn(50, 8, 8)
    assert inspect_model(model, x).layers["0"].epsilon_rank == 2
    rounded = model[:2](x).detach().movedim(-1 if is_linear else 1, -1).reshape(-1, 32).double()
    assert (torch.linalg.eigvalsh(rounded.T @ rounded / len(rounded)) > 1e-6).sum() > 2
