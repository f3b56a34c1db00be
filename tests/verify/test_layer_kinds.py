"""Each kind of layer must give the rank of values that were computed by hand, and be cut without a change."""

import pytest
import torch
from small_models import Net, eigenvalues, linear, rank
from torch import nn
from torch.nn import functional

import condensation as c

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def by_hand(z, axis=-1):
    centred = z - z.mean(axis, keepdim=True)
    return centred / (centred.square().mean(axis, keepdim=True) + 1e-3).sqrt()


def halves(z):
    gate, value = z.chunk(2, -1)
    return functional.silu(gate) * value


def snake(z, a):
    return z + torch.sin(a * z) ** 2 / (a + 1e-9)


def dora(n, x):
    scale = 1 / (n.a.weight + n.b(n.down(torch.eye(1))).T).norm(dim=1)
    base = n.a(x)
    return base + (scale - 1) * base + scale * n.b(n.down(x))


# Each case: the model, the rows that must have the rank of what `out` reads, and whether it can be cut.
DENSE = {
    "gate": (
        lambda: Net(lambda n, x: functional.silu(n.a(x)) * n.b(x), linear(24, 2), a=linear(), b=linear()),
        "ab",
        True,
    ),
    "bilinear": (lambda: Net(lambda n, x: n.a(x) * n.b(x), linear(24, 2), a=linear(), b=linear()), "ab", True),
    "fused gate": (lambda: Net(lambda n, x: halves(n.a(x)), linear(12, 2), a=linear()), "a", True),
    "glu": (lambda: Net(lambda n, x: functional.glu(n.a(x)), linear(12, 2), a=linear()), "a", True),
    "interleaved gate": (
        lambda: Net(lambda n, x: (z := n.a(x))[:, ::2].tanh() * (z[:, 1::2] + 1), linear(12, 2), a=linear()),
        "a",
        True,
    ),
    "layer norm": (
        lambda: Net(lambda n, x: n.n(n.a(x)).tanh(), linear(24, 2), a=linear(), n=nn.LayerNorm(24)),
        "a",
        False,
    ),
    "norm by hand": (lambda: Net(lambda n, x: by_hand(n.a(x)).tanh(), linear(24, 2), a=linear()), "a", False),
    "sum": (lambda: Net(lambda n, x: (n.a(x) + n.b(x**2)).tanh(), linear(24, 2), a=linear(), b=linear()), "ab", True),
    "lora": (
        lambda: Net(
            lambda n, x: (n.a(x) + 2 * n.b(n.down(x))).tanh(), linear(24, 2), a=linear(), down=linear(1, 1), b=linear()
        ),
        "ab",
        True,
    ),
    "sine and cosine": (
        lambda: Net(lambda n, x: torch.cat([(z := n.a(x)).sin(), z.cos()], 1), linear(48, 2), a=linear()),
        "a",
        True,
    ),
    "matmul": (
        lambda: Net(lambda n, x: (x @ n.a + n.bias).tanh(), linear(24, 2), a=torch.randn(1, 24), bias=torch.randn(24)),
        "a",
        True,
    ),
    "einsum": (
        lambda: Net(lambda n, x: torch.einsum("...i,oi", x, n.a).tanh(), linear(24, 2), a=torch.randn(24, 1)),
        "a",
        True,
    ),
    "snake": (
        lambda: Net(lambda n, x: snake(n.a(x), n.log.exp()), linear(24, 2), a=linear(), log=torch.rand(24)),
        "a",
        True,
    ),
    "graph": (lambda: Net(lambda n, x: ((x @ x.T).cos() / 99 @ n.a(x)).tanh(), linear(24, 2), a=linear()), "a", True),
    "film": (lambda: Net(lambda n, x: (n.a(x) * n.b(x) + x).tanh(), linear(24, 2), a=linear(), b=linear()), "ab", True),
    "norms after": (
        lambda: Net(lambda n, x: by_hand(n.n(n.a(x).relu()).tanh()), linear(24, 2), a=linear(), n=nn.LayerNorm(24)),
        "a",
        False,
    ),
    "spectral norm": (
        lambda: Net(lambda n, x: n.a(x).tanh(), linear(24, 2), a=nn.utils.spectral_norm(linear())),
        "a",
        False,
    ),
    "dora": (
        lambda: Net(dora, linear(24, 2), a=linear(), down=nn.Linear(1, 1, False), b=nn.Linear(1, 24, False)),
        "ab",
        True,
    ),
    "softmax": (lambda: Net(lambda n, x: n.a(x).softmax(-1), linear(24, 2), a=linear()), "a", False),
    "logged": (
        lambda: Net(lambda n, x: ((z := n.a(x)).abs().mean(), z.tanh())[1], linear(24, 2), a=linear()),
        "a",
        True,
    ),
    "scripted module": (
        lambda: Net(lambda n, x: n.f(n.a(x)), linear(24, 2), a=linear(), f=torch.jit.script(nn.Tanh())),
        "a",
        True,
    ),
    "scripted function": (
        lambda: Net(lambda n, x: torch.jit.script(snake)(n.a(x), torch.ones(())), linear(24, 2), a=linear()),
        "a",
        True,
    ),
}


def conv(inputs, outputs, size=1, **keywords):
    return nn.Conv2d(inputs, outputs, size, **keywords)


def excited(n, x):
    h = n.a(x).tanh()
    return h * n.up(n.down(h.mean((2, 3), keepdim=True)).relu()).sigmoid()


IMAGES = {
    "transposed": (
        lambda: Net(lambda n, x: n.a(x).tanh(), nn.ConvTranspose2d(24, 2, 2), a=nn.ConvTranspose2d(1, 24, 1)),
        "a",
        True,
    ),
    "grouped": (
        lambda: Net(lambda n, x: n.a(x.repeat(1, 2, 1, 1)).tanh(), conv(24, 2), a=conv(2, 24, groups=2)),
        "a",
        False,
    ),
    "depthwise": (
        lambda: Net(
            lambda n, x: n.b(n.n(n.a(x)).tanh()).tanh(),
            conv(24, 2),
            a=conv(1, 24),
            n=nn.BatchNorm2d(24),
            b=conv(24, 24, groups=24),
        ),
        "b",
        True,
    ),
    "pixel norm": (lambda: Net(lambda n, x: by_hand(n.a(x), 1).tanh(), conv(24, 2), a=conv(1, 24)), "a", False),
    "instance norm by hand": (
        lambda: Net(lambda n, x: by_hand(n.a(x), (2, 3)).tanh(), conv(24, 2), a=conv(1, 24)),
        "a",
        True,
    ),
    "channels last": (
        lambda: Net(lambda n, x: n.a(x.movedim(1, -1)).tanh().movedim(-1, 1), conv(24, 2, 3), a=linear()),
        "a",
        True,
    ),
}


def build(name):
    torch.manual_seed(0)
    make, rows, can_cut = (DENSE | IMAGES)[name]
    x = torch.linspace(-1, 1, 200)[:, None] if name in DENSE else 2 * torch.rand(8, 1, 6, 6) - 1
    return make().eval(), x, rows, can_cut


@pytest.mark.parametrize("name", DENSE | IMAGES)
def test_a_layers_neurons_are_what_the_next_one_reads(name):
    model, x, rows, _ = build(name)
    report = c.inspect_model(model, x)
    expected = eigenvalues(model.neurons(model, x), 1)
    for row in rows:
        assert report.layers[row].spectrum.eigenvalues == pytest.approx(expected, rel=1e-4, abs=1e-9)
        assert report.layers[row].width == len(expected)


@pytest.mark.filterwarnings("ignore::condensation.CondensationWarning")
@pytest.mark.parametrize("name", DENSE | IMAGES)
def test_it_is_cut_with_a_true_error_or_left_whole(name):
    model, x, rows, can_cut = build(name)
    result = c.prune(model, x, layers=rows[0])
    change = (result.model(x) - model(x)).detach().double()
    assert result.error == pytest.approx(change.square().sum().item() / len(x), rel=1e-3, abs=1e-14)
    assert change.abs().max() < 0.01
    assert (result.parameters_after < 0.7 * result.parameters_before) == can_cut
    assert (rows[0] in result.skipped) != can_cut
    assert all(cut.error <= cut.bound for cut in result.layers.values())
    result.model.train()(x).sum().backward()


def test_concatenated_layers_keep_their_own_neurons_through_a_shared_norm():
    def neurons(n, x):
        return n.norm(torch.cat([n.a(x), x, n.b(x)], 1)).tanh()

    torch.manual_seed(0)
    model = Net(neurons, linear(45, 2), a=linear(1, 20), b=linear(), norm=nn.BatchNorm1d(45)).eval()
    model.norm.weight.data.uniform_(0.5, 2)
    x = torch.linspace(-1, 1, 200)[:, None]
    expected = {"a": rank(neurons(model, x)[:, :20]), "b": rank(neurons(model, x)[:, 21:])}
    assert {name: row.epsilon_rank for name, row in c.inspect_model(model, x).layers.items()} == expected
    small = c.prune(model, x).model
    assert small.out.in_features == small.norm.num_features == expected["a"] + 1 + expected["b"]
    torch.testing.assert_close(small(x), model(x), atol=3e-3, rtol=0)


def test_a_squeeze_and_excitation_block_is_cut_with_its_gate():
    torch.manual_seed(0)
    model = Net(excited, conv(8, 2), a=conv(1, 8), down=conv(8, 3), up=conv(3, 8))
    for parameter in (*model.a.parameters(), *model.up.parameters()):
        parameter.data[4:] = parameter.data[:4]
    x = torch.randn(30, 1, 4, 4) + torch.randn(30, 1, 1, 1)
    small = c.prune(model, x, layers="a", eps=1e-12).model
    assert small.a.out_channels == small.up.out_channels == small.down.in_channels == 4
    torch.testing.assert_close(small(2 * x), model(2 * x), atol=1e-4, rtol=0)


def test_a_trunk_with_several_heads_is_cut_for_all():
    class Heads(nn.ModuleList):
        def forward(self, h):
            return {"first": self[0](h), "second": self[1](functional.dropout(h, training=False))}

    torch.manual_seed(0)
    model = Net(lambda n, x: n.a(x).tanh(), Heads([linear(24, 2), linear(24, 3)]), a=linear())
    x = torch.linspace(-1, 1, 200)[:, None]
    result = c.prune(model, x, layers="a")
    assert [head.in_features for head in result.model.out] == [rank(model.a(x).tanh())] * 2
    true = sum((result.model(x)[key] - model(x)[key]).square().sum().item() for key in ("first", "second")) / 200
    assert (result.error, result.layers["a"].error) == pytest.approx((true, true), rel=0.02)


def test_tied_weights_give_each_use_its_own_row():
    torch.manual_seed(0)
    model = nn.Sequential(linear(1, 9), nn.Tanh(), linear(9, 9), nn.Tanh(), linear(9, 9), nn.ReLU(), linear(9, 1))
    model[4].weight = model[2].weight
    x = torch.linspace(-1, 1, 200)[:, None]
    report = c.inspect_model(model, x)
    assert [report.layers[name].epsilon_rank for name in "24"] == [rank(model[:4](x)), rank(model[:6](x))]
    with pytest.warns(c.CondensationWarning, match="No layer"):
        assert "more than once" in c.prune(model, x).skipped["2"]

    decoder = Net(lambda n, x: (n.a(x).tanh() @ n.a.weight).sin(), linear(3, 1), a=linear(3, 9))
    assert {name: row.width for name, row in c.inspect_model(decoder, x.repeat(1, 3)).layers.items()} == {
        "a": 9,
        "a'": 3,
    }


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_that_a_batch_does_not_reach(stacked):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Parameter(torch.randn(3, 24, 1)) if stacked else nn.ModuleList(linear() for _ in range(3))
            self.out = nn.ModuleList(linear(24, 1) for _ in range(3))

        def hidden(self, k, x):
            return (functional.linear(x, self.first[k]) if stacked else self.first[k](x)).tanh()

        def forward(self, x):
            choice, result = (x[:, 0] > 0).long(), torch.zeros(len(x), 1)
            for k in choice.unique():
                result[choice == k] = self.out[k](self.hidden(k, x[choice == k]))
            return result

    torch.manual_seed(0)
    model, batches = Mixture(), torch.linspace(-1, 3, 400)[:, None].split(100)
    report = c.inspect_model(model, list(batches))
    for k, x in enumerate([batches[0], torch.cat(batches[1:])]):
        found = report.layers[f"first[{k}]" if stacked else f"first.{k}"].spectrum.eigenvalues
        assert found == pytest.approx(eigenvalues(model.hidden(k, x)), rel=1e-4, abs=1e-9)
    assert report.skipped["out.2"] == "the data never reaches it"
    if not stacked:
        result = c.prune(model, list(batches))
        assert (set(result.layers), result.error < 1e-5) == ({"first.0", "first.1"}, True)


def test_lines_are_those_of_the_whole_linear_map():
    model, x, _, _ = build("lora")
    weight = model.a.weight + 2 * model.b.weight @ model.down.weight
    bias = model.a.bias + 2 * (model.b.weight @ model.down.bias + model.b.bias)
    model.a.bias.data += torch.where(torch.arange(24) < 10, weight[:, 0] - bias, 0)
    found = c.inspect_model(model, x).layers["a"].measurement
    assert (found.labels[:10] == 0).all()
    assert found.lines[0] == pytest.approx([0.5**0.5] * 2)


def test_real_layers_beside_a_complex_one_and_a_scripted_model():
    torch.manual_seed(0)
    model = Net(
        lambda n, x: n.a(n.z(x + 0j).abs()).tanh(), linear(24, 1), z=nn.Linear(1, 1, dtype=torch.cfloat), a=linear()
    )
    x = torch.linspace(-1, 1, 200)[:, None]
    report = c.inspect_model(model, x)
    assert (report.layers["a"].epsilon_rank, "complex" in report.skipped["z"]) == (rank(model.neurons(model, x)), True)
    plain = nn.Sequential(linear(), nn.Tanh(), linear(24, 1))
    assert c.inspect_model(torch.jit.script(plain), x).layers["0"].epsilon_rank == rank(plain[:2](x))


def test_a_model_that_differentiates_and_keeps_its_activations():
    class Derivative(nn.Sequential):
        def forward(self, x):
            self.last = self[0](x).tanh()
            return torch.autograd.grad(self[1](self.last).sum(), x, create_graph=True)[0]

    torch.manual_seed(0)
    model, x = Derivative(linear(), linear(24, 1)), torch.linspace(-1, 1, 200)[:, None].requires_grad_()
    expected = model(x)
    assert c.inspect_model(model, (x, x.sin())).layers["0"].epsilon_rank == rank(model.last)
    result = c.prune(model, x)
    assert result.removed["0"] == 24 - rank(model.last)
    assert result.error == pytest.approx((result.model(x) - expected).square().mean().item(), rel=1e-3)
    assert "derivatives are not" in str(result)


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="needs torch 2.8")
def test_experts_in_one_grouped_product():
    def neurons(n, x):
        return halves(torch._grouped_mm(x, n.experts.mT, offs=torch.tensor([30, 30, 80], dtype=torch.int32)))

    torch.manual_seed(0)
    model, x = Net(neurons, linear(8, 1), experts=torch.randn(3, 16, 4)), torch.randn(80, 4)
    report = c.inspect_model(model, x)
    assert list(report.layers) == ["experts[0]", "experts[2]"]
    assert report.layers["experts[2]"].spectrum.eigenvalues == pytest.approx(
        eigenvalues(neurons(model, x)[30:]), rel=1e-4
    )
