import numpy as np
import pytest
import torch
from plain_training import angle, neurons, tensors, to_stage_end
from torch import nn

from condensation import (
    CondensationWarning,
    DataError,
    SettingError,
    TheoryError,
    as_activation,
    init_small_,
    predict_layers,
    predict_orientations,
    verify_layers,
)
from condensation.verify._mlp import MLP

MIXED = ["x^2 tanh x", "x tanh x", "sigmoid", "tanh", "softplus"]


def deep(acts, inputs, std, **keywords):
    model = MLP([*map(as_activation, acts)], [inputs, *[18] * len(acts), 1], np.random.default_rng(0), **keywords)
    return init_small_(model, std=std, rng=0)


@pytest.mark.parametrize("optimizer", ["gd", "adam"])
@pytest.mark.parametrize("act", [nn.Tanh(), nn.Softplus(), nn.Tanhshrink()], ids=str)
def test_two_layers_give_the_two_layer_prediction(fig5, same_lines, act, optimizer):
    model = init_small_(nn.Sequential(nn.Linear(1, 9), act, nn.Linear(9, 1)), std=1e-10, rng=0)
    expected = predict_orientations(act, fig5, optimizer=optimizer, output_bias=True)
    same_lines(predict_layers(model, fig5, optimizer=optimizer)["0"].lines, expected.lines)


def test_training_confirms_a_deep_tanh_net():
    model = deep(["tanh"] * 3, 5, 1e-6)
    before = model.readout.weight.clone()
    with pytest.warns(CondensationWarning, match="may leave these lines"):
        assert verify_layers(model, "sample:fig3", optimizer="adam").verdict == "confirmed"
    assert torch.equal(before, model.readout.weight)


def test_the_mixed_six_layer_net():
    x = np.random.default_rng(0).uniform(-4, 2, (80, 3))
    (x, y), model = tensors(x, 4 * np.sin(12 * x + 1).sum(axis=1)), deep(MIXED, 3, 1e-3, residual=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-30)
    found = predict_layers(model, (x, y), optimizer=optimizer)
    assert [layer.multiplicity for layer in found.values()] == [3, 2, 1, 1, 1]
    to_stage_end(model, optimizer, x, y)
    assert max(angle(neurons(layer), one.lines) for layer, one in zip(model.hidden, found.values(), strict=True)) < 5


def test_large_weights_and_missing_targets(fig5):
    with pytest.warns(CondensationWarning, match="too large"):
        assert not predict_layers(deep(["tanh"], 1, 1.0), fig5).small
    with pytest.raises(DataError, match="needs targets"):
        predict_layers(deep(["tanh"], 1, 1e-3), fig5[0])


def test_a_factor_after_the_last_layer_counts(fig5, same_lines):
    class Pinned(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (1 - x**2)

    model, (x, y) = init_small_(Pinned(nn.Linear(1, 9), nn.Tanh(), nn.Linear(9, 1)), std=1e-9, rng=0), fig5
    factor = 1 - x**2
    residual = y - factor * (factor @ y) / (factor @ factor)  # the output bias fits this part first
    same_lines(predict_layers(model, fig5)["0"].lines, (residual * factor) @ np.column_stack([x, np.ones(40)]))
    with pytest.raises(TheoryError, match="Batch norm"):
        predict_layers(model.append(nn.BatchNorm1d(1)), fig5)


def test_a_gate_is_predicted_and_two_activations_are_followed(fig5, same_lines):
    class Branching(nn.Sequential):
        def forward(self, x):
            return self[1](self.mix(self[0](x), x))

    model, (x, y) = init_small_(Branching(nn.Linear(1, 9), nn.Linear(9, 1, bias=False)), std=1e-9, rng=0), fig5
    model.mix = lambda z, x: (1 - (gate := z.tanh())) * x + gate * x.cos()
    same_lines(predict_layers(model, fig5)["0"].lines, (y * (np.cos(x) - x)) @ np.column_stack([x, np.ones(40)]))
    model.mix = lambda z, x: z.cos() * x + z.sin() * x.cos()
    found = predict_layers(model.double(), fig5)["0"]
    assert found.status == "followed"
    to_stage_end(model, torch.optim.SGD(model.parameters(), 1e-4), *tensors(x, y))
    assert angle(neurons(model[0]), found.lines) < 5


def test_frozen_layers_stay_frozen_and_zero_weights_train(fig5):
    model = init_small_(nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1)).double(), std=1e-5, rng=0)
    nn.init.zeros_(model[2].weight)
    assert verify_layers(model, fig5).verdict == "confirmed"
    model[0].requires_grad_(False)
    with pytest.raises(TheoryError, match="frozen"):
        verify_layers(model, fig5)


def test_initialisers_follow_torchs_seed_and_refuse_a_weight_norm():
    def drawn(seed):
        layer = nn.Linear(1, 4)
        torch.manual_seed(seed)
        return init_small_(layer).weight.tolist()

    assert drawn(0) == drawn(0) != drawn(1)
    with pytest.raises(SettingError, match="reparametrised"):
        init_small_(nn.utils.parametrizations.weight_norm(nn.Linear(1, 4)))


def test_given_predictions_are_tested_by_layer_name(fig5):
    model = deep(["tanh"], 1, 1e-5)
    stored = predict_layers(model, fig5)
    line = stored["hidden.0"].lines[0]
    for prediction, verdict in [
        (stored.to_dict(), "confirmed"),
        ({"hidden.0": line}, "confirmed"),
        ({"hidden.0": [line, line[::-1]]}, "refuted"),
        ({"hidden.0": line[::-1]}, "refuted"),
    ]:
        assert verify_layers(model, fig5, prediction=prediction).verdict == verdict
    for prediction, words in [({"readout": line}, "not checked"), (line, "must map")]:
        with pytest.raises(SettingError, match=words):
            verify_layers(model, fig5, prediction=prediction)


def test_a_layer_that_cannot_grow_enough_is_inconclusive(fig5):
    check = verify_layers(deep(["tanh"], 1, 3e-3), fig5).layers["hidden.0"]
    assert (check.verdict, check.untested) == ("inconclusive", (0,))
    assert "smaller" in check.reason
