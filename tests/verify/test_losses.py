"""Every loss, in every function that takes one, against plain torch training."""

import copy
import functools
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from cases import LABELS, LOSSES, NUMBERS, SAMPLE_WEIGHTS, YES, X
from plain_training import TwoLayers, angle, neurons
from stored_runs import StoredRun
from torch import nn
from torch.nn import functional

import condensation as c
from condensation._cli import main
from condensation.analysis.run import read_setup
from condensation.analysis.run._loss import LOSSES as NAMED
from condensation.verify.checks._verify import predict_and_plan
from condensation.verify.training import train_networks

every_loss = pytest.mark.parametrize("case", LOSSES.values(), ids=LOSSES)
INPUTS = torch.tensor(X)


def loss_of(model, case):
    output = model(INPUTS)
    return case.plain(output if case.y.ndim == 2 else output.squeeze(1), torch.tensor(case.y))


def descend(model, case, lr, count):
    """Take plain steps, and return the loss before each and after the last."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr), []
    for _ in range(count):
        optimizer.zero_grad()
        loss = loss_of(model, case)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return [*losses, loss_of(model, case).item()]


def small(case, std, output_bias=True, width=8):
    return TwoLayers(torch.tanh, 3, case.n_outputs, width=width, std=std, output_bias=output_bias)


def data_of(case):
    return c.read_data((X, case.y), sample_weight=case.sample_weight)


def test_every_named_loss_has_a_row():
    assert set(NAMED) - {case.loss for case in LOSSES.values() if isinstance(case.loss, str)} == {"mse"}


@every_loss
@pytest.mark.parametrize("output_bias", [False, True])
def test_neurons_take_the_predicted_line_and_grow_at_its_strength(case, output_bias):
    settings = {"loss": case.loss, "sample_weight": case.sample_weight, "output_bias": output_bias}
    with warnings.catch_warnings(record=True, action="always") as raised:
        found = c.predict_orientations("tanh", (X, case.y), **settings)
    assert all(output_bias and "mean of the targets is fitted before" in str(one.message) for one in raised)
    model, lr = small(case, 1e-100, output_bias), 0.1 / found.strengths[0]
    of_layer = c.predict_layers(model, data_of(case), loss=case.loss)["hidden"]
    descend(model, case, min(lr, 0.2), 300)
    descend(model, case, lr := min(lr, 0.5), 500)
    before = np.linalg.norm(neurons(model.hidden))
    descend(model, case, lr, 100)
    growth = (np.linalg.norm(neurons(model.hidden)) / before) ** (1 / 100)
    assert angle(neurons(model.hidden), found.lines) < 1
    assert (growth - 1) / lr == pytest.approx(found.strengths[0], rel=0.01)
    assert angle(of_layer.lines, found.lines) < 0.01
    assert of_layer.strengths == pytest.approx(found.strengths, rel=1e-4)


@every_loss
def test_a_check_and_a_staircase_take_the_steps_of_a_plain_loop(case):
    model = small(case, 1e-3)
    nn.init.zeros_(model.out.bias)
    w, a = neurons(model.hidden), model.out.weight.detach().numpy().T.copy()
    settings = {"loss": case.loss, "optimizer": "sgd", "lr": 0.1, "steps": 10, "width": 8, "output_bias": True}
    plan = predict_and_plan(read_setup("tanh", data_of(case), init_std=1e-3, **settings), np.random.default_rng(0))[1]
    ours = train_networks(plan, np.array([w, w]), np.array([a, a]), torch.device("cpu"))
    assert ours.loss == pytest.approx(descend(model, case, 0.1, 10))
    assert ours.layers["hidden"].snapshots[10][8:] == pytest.approx(neurons(model.hidden))

    start = c.staircase("tanh", data_of(case), **settings | {"steps": 0}).model
    assert c.staircase("tanh", data_of(case), **settings).loss == pytest.approx(descend(start, case, 0.1, 10))


@every_loss
def test_a_forecast_has_the_losses_of_a_plain_loop(case):
    model = small(case, 1e-4, width=3)
    run = c.forecast("tanh", data_of(case), loss=case.loss, lr=0.05, initial=model, steps=400)
    real = np.array(descend(model, case, 0.05, 400))
    assert run.loss[-1] < 0.9 * run.loss[0]
    assert run.loss == pytest.approx(real[run.steps], abs=0.01 * real[0])
    assert c.verify_forecast(run).loss[-1] == pytest.approx(real[-1])


@every_loss
def test_a_diagnosis_and_a_revival_speak_of_the_users_own_loss(case):
    model = small(case, 1e-2, width=48)
    before = loss_of(model, case).item()
    found = c.diagnose(model, data_of(case), loss=case.loss)
    revival = c.revive_(model, data_of(case), loss=case.loss)
    assert (found.loss, revival.loss_before) == pytest.approx((before, before))
    assert revival.loss_after == pytest.approx(loss_of(model, case).item())
    assert max(found.floor, revival.loss_after) < 0.8 * before


@pytest.mark.parametrize("name", ["l1", "class weights", "weighted name"])
def test_a_check_confirms_the_losss_own_line_and_refutes_that_of_the_plain_targets(name):
    case = LOSSES[name]
    settings = {"loss": case.loss, "sample_weight": case.sample_weight, "output_bias": True}
    plain = c.predict_orientations("tanh", (X, case.y), loss="cross_entropy" if case.n_outputs > 1 else "mse")
    run = StoredRun("tanh", (X, case.y), **settings)
    assert (run.judge(run.predicted).verdict, run.judge(plain.lines).verdict) == ("confirmed", "refuted")


@pytest.mark.parametrize(("loss", "y"), [("mse", NUMBERS), ("l1", NUMBERS), ("bce", YES), ("cross_entropy", LABELS)])
@pytest.mark.parametrize("act", ["x^2", "sigmoid"])
def test_whole_sample_weights_are_repeated_rows(loss, y, act, same_lines):
    weighted = c.predict_orientations(act, (X, y), loss=loss, output_bias=True, sample_weight=SAMPLE_WEIGHTS)
    rows = np.repeat(np.arange(len(X)), SAMPLE_WEIGHTS)
    repeated = c.predict_orientations(act, (X[rows], y[rows]), loss=loss, output_bias=True)
    same_lines(weighted.lines, repeated.lines)
    assert weighted.strengths == pytest.approx(repeated.strengths)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_sample_weights_beside_class_weights_keep_the_scale_of_repeated_rows(reduction):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 8.0]), reduction=reduction)
    model, weights = small(LOSSES["cross_entropy"], 0.3), 1 + 4 * (LABELS == 2)
    rows = np.repeat(np.arange(len(X)), weights)
    repeated = loss(model(INPUTS[rows]).float(), torch.tensor(LABELS[rows])).item()
    found = c.diagnose(model, c.read_data((X, LABELS), sample_weight=weights), loss=loss).loss
    assert found == pytest.approx(repeated / (weights.mean() if reduction == "sum" else 1), rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, y: (o - y[:, None]).square().mean(),
        lambda o, y: functional.mse_loss(o, y.view(-1, 1)),
        lambda o, y: functional.mse_loss(o.squeeze(1), y),
        lambda o, y: functional.mse_loss(o[:, 0], y[:, 0]),
        lambda o, y: functional.mse_loss(o.squeeze(), y),
    ],
)
def test_a_function_gets_the_shapes_in_which_each_output_meets_its_own_target(loss):
    pull = NUMBERS @ np.column_stack([X, np.ones(len(X))])
    assert angle(pull[None], c.predict_orientations("tanh", (X, NUMBERS), loss=loss).lines) < 1e-4
    model = small(LOSSES["l1"], 0.3)
    own = functional.mse_loss(model(INPUTS)[:, 0], torch.tensor(NUMBERS)).item()
    assert c.diagnose(model, (X, NUMBERS), loss=loss).loss == pytest.approx(own)


@pytest.mark.parametrize("function", [c.predict_layers, c.diagnose])
@pytest.mark.parametrize(
    ("end", "loss", "words"),
    [
        (nn.Identity(), lambda o, y: functional.mse_loss(o, y + torch.randn_like(y)), "differs from call to call"),
        (nn.Identity(), lambda o, y: (-o.abs()).log().mean(), "not finite"),
        (nn.Identity(), lambda o, y: (o.view(-1, 1) - y.view(-1)).square().mean(), "broadcast"),
        (nn.Identity(), nn.CrossEntropyLoss(), "an output for each class"),
        (nn.Sigmoid(), "bce", r"a second one. Pass nn.BCELoss\(\)"),
    ],
)
def test_a_loss_that_does_not_suit_a_model_is_refused_by_name(function, end, loss, words):
    with pytest.raises(c.SettingError, match=words):
        function(nn.Sequential(small(LOSSES["bce"], 1e-3), end), (X, YES), loss=loss)


def test_a_loss_of_log_probabilities_on_raw_outputs_is_warned_of():
    with pytest.warns(c.CondensationWarning, match="NLLLoss is linear"):
        c.predict_orientations("tanh", (X, LABELS), loss=nn.NLLLoss())


def test_the_label_that_a_partial_function_ignores_is_left_out():
    labels, loss = np.where(YES, -1, LABELS), functools.partial(functional.cross_entropy, ignore_index=-1)
    kept = c.predict_orientations("tanh", (X[YES == 0], LABELS[YES == 0]), loss="cross_entropy")
    assert angle(c.predict_orientations("tanh", (X, labels), loss=loss).lines, kept.lines) < 1e-4


def test_a_column_of_weights_is_neither_an_input_nor_the_target(tmp_path, capsys):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": np.where(YES, "yes", "no"), "count": SAMPLE_WEIGHTS})
    frame.loc[3, "a"] = np.nan
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    kept = np.arange(41) != 3
    for given in ({"sample_weight": "count"}, {"sample_weight": SAMPLE_WEIGHTS, "exclude": "count"}):
        data = c.read_data(path, labels=True, drop_incomplete=True, **given)
        assert (data.inputs, data.sample_weight.tolist()) == (("a", "b"), SAMPLE_WEIGHTS[kept].tolist())
    pull = (SAMPLE_WEIGHTS * (YES - 0.5))[kept] @ np.column_stack([X[kept, :2], np.ones(40)])
    assert main(["predict", "tanh", str(path), "--loss", "bce", "--sample-weight", "count", "--drop-incomplete"]) == 0
    printed = capsys.readouterr().out
    assert f"a {abs(pull[0]) / np.linalg.norm(pull):+.3f}" in printed
    assert "The class 'yes' counts as 1" in printed


@pytest.mark.parametrize("labels", [YES.astype(int), YES[:, None], 2 * YES - 1])
def test_a_classifier_with_one_logit_gets_the_binary_cross_entropy(labels):
    case, settings = LOSSES["bce"], {"loss": "cross_entropy"}
    model = small(case, 1e-6, width=48)
    own = loss_of(model, case).item()
    assert c.diagnose(model, (X, labels), **settings).loss == pytest.approx(own)
    assert c.forecast("tanh", (X, labels), initial=model, lr=0.1, steps=1, **settings).loss[0] == pytest.approx(own)
    assert c.verify_layers(model, (X, labels), **settings).verdict == "confirmed"
    assert c.revive_(model, (X, labels), **settings).loss_after == pytest.approx(loss_of(model, case).item())


@pytest.mark.parametrize(
    ("end", "loss", "name"), [(nn.Sigmoid(), nn.BCELoss(), "bce"), (nn.LogSoftmax(1), nn.NLLLoss(), "cross_entropy")]
)
def test_a_model_may_end_in_what_its_loss_expects(end, loss, name):
    case = LOSSES[name]
    logits = small(case, 1e-6, width=48)
    model, data = nn.Sequential(copy.deepcopy(logits), end), (X, case.y)
    ours, plain = (
        c.predict_layers(model, data, loss=loss)["0.hidden"],
        c.predict_layers(logits, data, loss=name)["hidden"],
    )
    assert angle(ours.lines, plain.lines) < 0.01
    assert c.diagnose(model, data, loss=loss).floor == pytest.approx(c.diagnose(logits, data, loss=name).floor, 1e-3)


def test_a_model_that_returns_its_inputs_too_is_diagnosed_on_its_prediction():
    model = TwoLayers(torch.tanh, 3, std=0.1, width=48, after=lambda x, y: (x, y))
    own = functional.mse_loss(model(INPUTS)[1][:, 0], torch.tensor(NUMBERS)).item()
    assert c.diagnose(model, (X, NUMBERS)).loss == pytest.approx(own)


def test_targets_on_the_kink_of_a_loss_make_the_lines_an_estimate():
    with pytest.warns(c.CondensationWarning, match="kink at the early output for 24 rows"):
        found = c.predict_orientations("tanh", (X, np.where(np.arange(41) < 24, 0, NUMBERS)), loss="l1")
    assert (found.status, found.complete) == ("estimate", False)


def test_a_result_keeps_the_loss_that_it_was_given():
    loss = nn.CrossEntropyLoss(torch.tensor([0.3, 1.0, 4.0]))
    run = c.forecast("tanh", (X, LABELS), loss=loss, lr=0.1, width=3, init_std=1e-2, steps=100, n_runs=1)
    loss.weight[0] = 30
    assert c.verify_forecast(pickle.loads(pickle.dumps(run))).verdict == "confirmed"


def test_a_sweep_tells_losses_and_optimisers_apart_by_what_they_compute(tmp_path):
    own = torch.optim.RMSprop([torch.zeros(1)], 1e-3, alpha=0.9)
    grid = {"activations": "tanh", "data": (X, NUMBERS), "optimizers": ["lion", own], "widths": 8, "steps": 5}
    with ThreadPoolExecutor(1) as pool:
        for delta in (0.3, 0.3, 0.5):
            frame = c.sweep(loss=nn.HuberLoss(delta=delta), out=tmp_path, executor=pool, n_networks=1, **grid)
    assert frame.optimizer.tolist() == ["lion", "rmsprop(lr=0.001, alpha=0.9)"]
    assert frame.error.isna().all()
    assert c.load_sweep(tmp_path).loss.value_counts().tolist() == [2, 2]


@pytest.mark.parametrize(
    ("y", "settings", "words"),
    [
        (NUMBERS, {"loss": "hinge"}, "'huber', a torch loss module"),
        (NUMBERS, {"loss": nn.L1Loss}, r"instance of it: L1Loss\(\)"),
        (NUMBERS, {"loss": nn.L1Loss(reduction="none")}, "L1Loss must return one number"),
        (YES, {"loss": nn.BCELoss()}, "BCELoss fails.*BCEWithLogitsLoss"),
        (LABELS, {"loss": nn.CrossEntropyLoss(torch.ones(2))}, "2 class weights, but the labels need 3"),
        (NUMBERS, {"loss": nn.TripletMarginLoss()}, "TripletMarginLoss fails"),
        (NUMBERS, {"loss": lambda output, y: (output.detach() - y).mean()}, "has no gradient"),
        (NUMBERS, {"loss": lambda output, y: (output.log() - y).mean()}, "not finite"),
        (NUMBERS, {"loss": lambda output, y: (torch.rand(41) * output).mean()}, "differs from call to call"),
        (NUMBERS, {"loss": nn.CrossEntropyLoss()}, "takes class labels"),
        (NUMBERS, {"loss": "bce"}, "two classes"),
        (LABELS, {"loss": "bce"}, "two classes"),
        (LABELS, {"loss": nn.NLLLoss(), "output_bias": True}, "falls for ever"),
        (0 * YES, {"loss": "bce", "output_bias": True}, "class has no sample"),
        (LABELS + 1, {"loss": nn.CrossEntropyLoss(), "output_bias": True}, "class has no sample"),
        (NUMBERS, {"loss": LOSSES["function of all rows"].loss, "sample_weight": YES}, "sample_weight"),
        (NUMBERS, {"sample_weight": YES[1:]}, "each of the 41 rows"),
        (NUMBERS, {"sample_weight": YES - 0.5}, "0 or more"),
        (NUMBERS, {"sample_weight": "count"}, "suits a table"),
    ],
)
def test_a_loss_that_cannot_be_placed_is_refused_by_name(y, settings, words):
    with pytest.raises(c.CondensationError, match=words):
        c.predict_orientations("tanh", (X, y), **settings)


def test_weight_decay_is_weighed_on_the_scale_of_the_loss_that_is_given(fig5, recwarn):
    c.predict_orientations("tanh", fig5, weight_decay=0.2, loss=nn.MSELoss())
    assert not recwarn  # the line's strength is 0.28 there
    with pytest.warns(c.CondensationWarning, match="No neuron grows.*½"):
        c.predict_orientations("tanh", fig5, weight_decay=0.2)
