"""One of two processes that go through every situation together. test_distributed.py runs this twice."""

import contextlib
import datetime
import json
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import condensation as c
from condensation.verify.models.watching import _processes

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
torch.manual_seed(0)
X = torch.randn(40, 3)
OWN = X.split([15, 25])[RANK]


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def seen(found, model, layer="0"):
    """Tell whose data a spectrum is of, by its trace."""
    eigenvalues = found.layers[layer].spectrum.eigenvalues if hasattr(found, "layers") else found
    for name, x in {"all": X, "own": OWN}.items():
        if abs(eigenvalues.sum() / model[:2](x).square().sum(dim=1).mean().item() - 1) < 1e-5:
            return name
    return "neither"


def refusal(call):
    try:
        call()
    except c.CondensationError as error:
        return str(error)
    return None


def brief_wait(is_in_vain=True):
    """Give up soon where the other process is known not to come."""
    return mock.patch.object(_processes, "_MOST_WAIT", 0.1) if is_in_vain else contextlib.nullcontext()


def together():
    model = DDP(mlp())
    time.sleep(RANK / 5)
    with c.Monitor(model, OWN, every=1) as monitor:
        monitor.step(float(RANK))
    found = c.inspect_model(model, OWN)
    return [monitor.history.loss[-1], seen(monitor.history.eigenvalues[-1], mlp()), seen(found, mlp()), found.notes]


def alone_and_then_together():
    model = DDP(mlp())
    with brief_wait():
        alone = c.inspect_model(model, OWN) if RANK == 0 else None
    dist.barrier()
    return [alone and [seen(alone, mlp()), alone.notes[0]], seen(c.inspect_model(model, OWN), mlp())]


def monitor_alone():
    model = DDP(mlp())
    if RANK == 0:
        with brief_wait(), c.Monitor(model, OWN, every=1) as monitor:
            monitor.step(1.0)
        return monitor.history.steps.tolist()
    return None


def late_once():
    with c.Monitor(DDP(mlp()), OWN, every=3) as monitor:
        for step in range(1, 7):
            if step == 3 and RANK == 1:
                dist.barrier()  # until the other has given up
            with brief_wait(step == 3):
                monitor.step(float(RANK))
            if step == 3 and RANK == 0:
                dist.barrier()
            dist.barrier()
    return monitor.history.loss[1:].tolist()


def error_on_one():
    model, found = DDP(mlp()), []
    batches = [OWN, OWN[:, :2]] if RANK else [OWN]
    message = refusal(lambda: found.append(c.inspect_model(model, batches)))
    return message or [seen(found[0], mlp()), found[0].notes[0]]


def other_models():
    models = DDP(mlp(0)), DDP(mlp(1))
    return seen(c.inspect_model(models[RANK], OWN), mlp(RANK))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.shared = nn.ModuleList([mlp(1), mlp(2)]), mlp()

    def forward(self, x):
        return self.experts[RANK](x) + self.shared(x)


def experts():
    found = c.inspect_model(DDP(Routed(), find_unused_parameters=True), OWN)
    return [seen(found, mlp(1 + RANK), f"experts.{RANK}.0"), seen(found, mlp(), "shared.0")]


def uneven_inputs():
    model = DDP(mlp())
    monitor = c.Monitor(model, OWN, every=2)
    with model.join():
        for step in range(1, 4 + 4 * RANK):
            model(OWN).sum().backward()
            with brief_wait(step > 3):
                monitor.step(float(RANK))
    return monitor.history.loss[1:].tolist()


def resumed():
    model, path = DDP(mlp()), FOLDER / "history.jsonl"
    for _ in range(2):
        with c.Monitor(model, OWN, every=5, path=path, resume=True) as monitor:
            monitor.step(1.0)
    return monitor.history.steps.tolist()


def wrapped_part():
    model = nn.Sequential(DDP(nn.Sequential(mlp(), nn.BatchNorm1d(1))))
    return RANK == 0 and list(c.inspect_model(model, OWN).layers)


def refused():
    newer = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
    older, plain = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu")), DDP(mlp())
    messages = [refusal(lambda: c.Monitor(newer, OWN)), refusal(lambda: c.prune(older, OWN))]
    if hasattr(torch.cpu.Stream, "record_event"):  # without it, torch cannot run this model on the CPU
        newer(OWN).sum().backward()  # the run is unharmed
    return [*messages, refusal(lambda: c.revive_(plain, (OWN, OWN[:, :1])))]


JOBS = [together, alone_and_then_together, monitor_alone, late_once, error_on_one, other_models, experts]
JOBS += [uneven_inputs, resumed, wrapped_part, refused]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", (FOLDER / "store").as_uri(), rank=RANK, world_size=2, timeout=timeout)
    c.inspect_model(mlp(), X)  # so that neither is late for its imports
    results = {}
    for job in JOBS:
        dist.barrier()
        results[job.__name__] = job()
    print(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
