"""Queries, keys and values, whole and by head, against projections that were computed by hand."""

import pytest
import torch
from small_models import Net, eigenvalues, linear, rank
from torch import nn
from torch.nn import functional

import condensation as c


def low_rank_heads(attention):
    for rows, count in zip(attention.in_proj_weight.data.split(4), [1, 2, 3, 4, 2, 1], strict=True):
        rows[count:] = 0
    return attention


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("cross", [False, True])
def test_torchs_attention_whole_and_by_head(batch_first, need_weights, cross):
    def attend(n, x):
        memory = x.sin() if cross else x
        return n.attention(x, memory, memory, need_weights=need_weights)[0]

    torch.manual_seed(0)
    attention = low_rank_heads(nn.MultiheadAttention(8, 2, batch_first=batch_first))
    x = torch.randn(6, 9, 8)
    report = c.inspect_model(Net(attend, linear(8, 1), attention=attention), x)
    for k, part in enumerate(["query", "key", "value"]):
        values = (x.sin() if cross and k else x) @ attention.in_proj_weight[8 * k : 8 * k + 8].T
        row = report.layers[f"attention:{part}"]
        assert row.spectrum.eigenvalues == pytest.approx(eigenvalues(values), abs=1e-6)
        assert [head.epsilon_rank for head in row.heads] == [rank(values[..., :4]), rank(values[..., 4:])]


@pytest.mark.parametrize("fused_call", [False, True])
def test_attention_by_hand_with_rotation_and_shared_keys(fused_call):
    def attend(n, x):
        q, k, v = (z.unflatten(-1, (-1, 4)).transpose(1, 2) for z in (n.q(x), *n.kv(x).chunk(2, -1)))
        angle = torch.arange(9.0)[:, None].expand(9, 4)
        q, k = (z * angle.cos() + torch.cat([-z[..., 2:], z[..., :2]], -1) * angle.sin() for z in (q, k))
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        if fused_call:
            return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return torch.einsum("bhij,bhjd->bihd", (q @ k.mT / 2).softmax(-1), v).flatten(2)

    torch.manual_seed(0)
    model, x = Net(attend, linear(16, 1), q=linear(2, 16), kv=linear(2, 16)), torch.randn(6, 9, 2)
    report = c.inspect_model(model, x)
    assert {name: (row.role, len(row.heads)) for name, row in report.layers.items()} == {
        "q": ("query", 4),
        "kv": (None, 0),
        "kv:key": ("key", 2),
        "kv:value": ("value", 2),
    }
    head = c.inspect_model(model, x, layers="kv:value:head1").layers["kv:value:head1"]
    assert head.spectrum.eigenvalues == pytest.approx(eigenvalues(model.kv(x)[..., 12:]), abs=1e-6)
