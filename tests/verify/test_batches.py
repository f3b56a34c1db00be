"""Every input of a batch reaches the model, and a mask hides only the positions that it belongs to."""

import pytest
import torch
from torch import nn

import condensation as c

pytestmark = pytest.mark.filterwarnings("ignore:.*capped by")


def square_sum(values):
    """The trace of the Gram matrix, which changes with any position that is counted or left out."""
    return values.detach().square().sum(-1).mean().item()


def trace(report, name):
    return pytest.approx(report.layers[name].spectrum.eigenvalues.sum(), rel=1e-5)


def real(lengths, size):
    return torch.arange(size) < torch.tensor(lengths)[:, None]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.attention = nn.Embedding(50, 6), nn.MultiheadAttention(6, 2, batch_first=True)
        self.encode, self.decode, self.out = nn.Linear(6, 6), nn.Linear(6, 30), nn.Linear(30, 5)

    def parts(self, input_ids, decoder_input_ids):
        memory = self.encode(self.embed(input_ids)).tanh()
        mixed = self.attention(self.embed(decoder_input_ids), memory, memory)[0]
        return memory, self.decode(memory.mean(1, keepdim=True) + mixed + self.embed(decoder_input_ids)).relu()

    def forward(self, input_ids, attention_mask=None, decoder_input_ids=None, decoder_attention_mask=None, labels=None):
        if decoder_input_ids is None:
            decoder_input_ids = labels.new_zeros(labels.shape)
            decoder_input_ids[:, 1:] = labels[:, :-1]
        return self.out(self.parts(input_ids, decoder_input_ids)[1])


@pytest.mark.parametrize("length", [4, 6])
@pytest.mark.parametrize("masks_target", [False, True])
@pytest.mark.parametrize("by_labels", [False, True])
def test_source_and_target_have_their_own_padding(length, masks_target, by_labels):
    model = Translator()
    source, target = torch.randint(50, (6, 6)), torch.randint(50, (6, length))
    target[:, 0] = 0
    in_source, in_target = real([6, 1, 2, 3, 2, 1], 6), real([1, 4, 4, 2, 3, 3], length) | (not masks_target)
    batch = {"input_ids": source, "attention_mask": in_source.long()}
    batch |= {"labels": target.roll(-1, 1)} if by_labels else {"decoder_input_ids": target}
    batch |= {"decoder_attention_mask": in_target.long()} if masks_target else {}
    memory, hidden = model.parts(source, target)
    report = c.inspect_model(model, batch)
    assert square_sum(memory[in_source]) == trace(report, "encode")
    assert square_sum(hidden[in_target]) == trace(report, "decode")
    assert square_sum(memory[in_source] @ model.attention.in_proj_weight[6:12].T) == trace(report, "attention:key")
    with pytest.warns(c.CondensationWarning, match="changed much"):
        result = c.prune(model, batch, layers="decode", width=2)
    change = (result.model(**batch) - model(**batch))[in_target]
    assert result.error == pytest.approx(change.square().sum().item() / 6, rel=1e-4)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("as_floats", [False, True])
def test_torchs_own_padding_mask_even_when_square(batch_first, as_floats):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(4, 2, 16, dropout=0, batch_first=batch_first)
    x, padding, seen = torch.randn(5, 5, 4), ~real([5, 1, 2, 1, 3], 5), []
    hook = model.linear2.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(x, src_key_padding_mask=padding)
    hook.remove()
    mask = torch.zeros(5, 5).masked_fill(padding, -torch.inf) if as_floats else padding
    report = c.inspect_model(model, {"src": x, "src_key_padding_mask": mask})
    assert square_sum(seen[0][~padding if batch_first else ~padding.T]) == trace(report, "linear1")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.pooled, self.out = nn.Linear(2, 9), nn.Linear(9, 9), nn.Linear(9, 1)

    def forward(self, x, attention_mask=None, shift=0, labels=None):
        flat = self.hidden(x.flatten(0, 1) + shift).tanh()
        output = self.out(self.pooled(flat.unflatten(0, x.shape[:2]).mean(1)).tanh())
        return output if labels is None else (output - labels).square().mean()


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Tagger()

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


X, REAL, SHIFT = torch.linspace(-2, 2, 48).reshape(4, 6, 2), real([6, 2, 3, 1], 6), torch.tensor(0.5)


@pytest.mark.parametrize(
    ("batch", "shift"),
    [
        ((X, REAL), 0),
        ((X, REAL, torch.zeros(4)), 0),
        ([(X, REAL, SHIFT, torch.zeros(4))], 0.5),
        ({"x": X, "attention_mask": REAL, "shift": SHIFT, "idx": torch.arange(4), "text": list("abcd")}, 0.5),
        ({"x": X, "attention_mask": REAL, "labels": torch.zeros(4, 1)}, 0),
    ],
)
def test_inputs_pass_through_a_wrapper_and_a_mask_follows_a_flattening(batch, shift):
    model = Wrapper()
    report, hidden = c.inspect_model(model, batch), model.inner.hidden(X + shift).tanh()
    assert square_sum(hidden[REAL]) == trace(report, "inner.hidden")
    assert square_sum(model.inner.pooled(hidden.mean(1)).tanh()) == trace(report, "inner.pooled")


def test_an_input_that_cannot_arrive_is_named():
    with pytest.raises(c.DataError, match=r"'offset'.*shift"):
        c.inspect_model(Tagger(), {"x": X, "offset": SHIFT})
    plain = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    with pytest.warns(c.CondensationWarning, match="'weights'"):
        c.inspect_model(plain, {"input": X, "weights": X})
    with pytest.warns(c.CondensationWarning, match="3 entries"):
        c.inspect_model(plain, (X, X, X))
    with pytest.warns(c.CondensationWarning, match="shape of no input"):
        c.inspect_model(Tagger(), {"x": X, "attention_mask": REAL[:, :5]})


@pytest.mark.parametrize("label", [0, torch.zeros(2)])
def test_a_list_of_single_examples(label):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)).eval()
    images = torch.randn(20, 1, 5, 5)
    report = c.inspect_model(model, [(image, label) for image in images])
    assert square_sum(model[:3](images).movedim(1, -1)) == trace(report, "0")


def test_batches_of_one_shape_that_take_different_paths():
    class Switch(nn.ModuleDict):
        def forward(self, x, task):
            return self["out"](self[task](x).tanh())

    model = Switch({"a": nn.Linear(2, 5), "b": nn.Linear(2, 5), "out": nn.Linear(5, 1)})
    report = c.inspect_model(model, [{"x": X[k], "task": task} for k, task in enumerate("abab")])
    assert square_sum(model["a"](X[::2]).tanh()) == trace(report, "a")
    assert square_sum(model["b"](X[1::2]).tanh()) == trace(report, "b")


def test_masks_find_their_inputs_by_name_and_a_swallowed_input_is_named():
    class Pair(nn.ModuleList):
        def forward(self, features, input_ids, attention_mask=None, attention_mask_b=None, text_b=None, **others):
            inputs = features, input_ids, text_b
            return self[3](sum(layer(x).tanh().mean(1) for layer, x in zip(self, inputs, strict=False)))

    model = Pair([nn.Linear(2, 5), nn.Linear(2, 5), nn.Linear(2, 5), nn.Linear(5, 1)])
    batch = {"features": X, "input_ids": X, "attention_mask": REAL, "text_b": X, "attention_mask_b": REAL.flip(0)}
    with pytest.warns(c.CondensationWarning, match="no use of it"):
        report = c.inspect_model(model, batch | {"segments": X})
    for k, nodes in enumerate([X, X[REAL], X[REAL.flip(0)]]):
        assert square_sum(model[k](nodes).tanh()) == trace(report, str(k))
