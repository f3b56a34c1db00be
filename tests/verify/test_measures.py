"""Lines of each kind of layer, and the field's own measures of rank."""

import copy

import numpy as np
import pytest
import torch
from small_models import linear
from torch import nn

import condensation as c


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolutions_rows_are_its_responses_to_single_inputs(kind, groups):
    from condensation.analysis.orientations import neuron_rows

    layer = kind(4, 6, 1, groups=groups)
    responses = (layer(torch.eye(4)[:, :, None]) - layer(torch.zeros(1, 4, 1)))[:, :, 0].T
    assert neuron_rows("it", layer) == pytest.approx(
        np.column_stack([responses.detach(), layer.bias.detach()]), abs=1e-6
    )


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(3, 8)
        self.lora_A, self.lora_B = nn.Parameter(torch.randn(1, 3)), nn.Parameter(torch.randn(8, 1))

    def forward(self, x):
        return super().forward(x) + x @ self.lora_A.T @ self.lora_B.T


def test_measuring_and_initialising_take_the_same_kinds():
    class Conv1D(nn.Module):
        def __init__(self):
            super().__init__()
            self.nf, self.weight, self.bias = 8, nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.ones(8))

    columns, adapted, attention = Conv1D(), Adapted(), nn.MultiheadAttention(8, 2)
    columns.weight.data[:, :5] = columns.weight.data[:, :1]
    adapted.weight.data, adapted.bias.data = 1 - (adapted.lora_B @ adapted.lora_A).data, torch.ones(8)
    attention.in_proj_weight.data[12:16] = attention.in_proj_weight.data[12]
    assert c.measure_orientations(columns).counts.tolist() == [5]
    assert c.measure_orientations(adapted).counts.tolist() == [8]
    counts = [
        c.measure_orientations(attention, **where).counts.tolist()
        for where in ({}, {"part": "query"}, {"part": "key", "head": 1})
    ]
    assert counts == [[4], [], [4]]

    kept = nn.ModuleList([nn.Embedding(5, 4), nn.LayerNorm((4, 4)), nn.PReLU(4)])
    before = copy.deepcopy(kept.state_dict())
    layers = nn.ModuleList([columns, adapted, attention, nn.ConvTranspose2d(4, 4, 3)])
    c.init_small_(nn.ModuleList([layers, kept]), std=1e-6, rng=0)
    assert max(p.abs().max() for p in layers.parameters()) < 1e-5
    torch.testing.assert_close(kept.state_dict(), before, rtol=0, atol=0)


def test_the_fields_measures_against_their_definitions():
    torch.manual_seed(0)
    model, x = nn.Sequential(linear(3, 20), nn.ReLU(), linear(20, 1)), torch.randn(300, 3)
    for parameter in model[0].parameters():
        parameter.data[10:] = 2 * parameter.data[:10]
    model[0].bias.data[[0, 10]] = torch.tensor([-50.0, -100.0])
    h = model[:2](x).detach().double()
    sizes = torch.linalg.svdvals(h).numpy()[:9]
    parts = sizes / sizes.sum()
    row = c.inspect_model(model, x).layers["0"]
    assert row.srank == next(k for k in range(10) if parts[:k].sum() >= 0.99)
    assert row.effective_rank == pytest.approx(np.prod(parts**-parts), rel=1e-5)
    assert row.stable_rank == pytest.approx((h.square().sum() / torch.linalg.matrix_norm(h, 2) ** 2).item())
    assert row.relative_ranks[1e-2] == (sizes > sizes[0] / 10).sum()
    assert row.dormant_ratio == 0.1
    fan = np.radians([0, 15, 30, 90, 180, 180, 200, 270])  # a cosine of 0.95 is 18°
    assert c.measure_orientations(np.column_stack([np.cos(fan), np.sin(fan)])).effective_ratio() == 5 / 8
    scores = h.mean(0) / h.mean()
    assert c.inspect_model(model, x, dormant_below=0.5).layers["0"].dormant_ratio == (scores <= 0.5).double().mean()
    zero = c.gram_spectrum(np.zeros((3, 2)))
    assert (zero.srank(), zero.effective_rank(), zero.stable_rank()) == (0, 0, 0)
