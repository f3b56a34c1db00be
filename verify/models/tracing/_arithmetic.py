"""Keep a device from rounding float32 more coarsely than its type says."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Turn off TF32 and bfloat16 products, which torch uses by default for convolutions on a GPU.

    TF32 keeps 10 bits of 23. Its rounding differs from neuron to neuron, and so would count towards the rank.
    """
    backends: Any = torch.backends
    parents, operations = [], []
    if hasattr(backends, "fp32_precision"):  # since torch 2.9, each kind of operation has its own setting
        cudnn, mkldnn = backends.cudnn, backends.mkldnn
        parents = [backends, cudnn, mkldnn]
        operations = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with contextlib.ExitStack() as undo:
        # A setting of "none" reads as its parent's. With the parents cleared first, each shows what it really holds.
        for switch in parents + operations:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            if switch in parents:
                switch.fp32_precision = "none"
        # The older switches cannot be read once a user has set the newer ones, and are then left alone.
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield
