"""Read the weights that a run starts from: arrays, or a torch model. Torch itself is never imported."""

import copy
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from condensation.analysis.engine import Network
from condensation.analysis.run import OptimizerLike, Setup, read_data_loss, squared_loss_on, untrained_by
from condensation.core import Array, SettingError, as_floats

_TRIAL_SIZES = (0.1, 1.0, 5.0)  # of pre-activations, at which a model must compute what is forecast
_TRIAL_ROWS = 16
_SAME = 1e-5  # of the largest output; a constant in the model may have only float32's digits
_OR_ARRAYS = "Or pass the weights as `initial=(W, a)`."


class Weights(NamedTuple):
    w: Array  # (width, D), the bias last
    a: Array  # (width, K)
    b: Array  # (K,), the output's bias; 0 if it has none


def read_initial(initial: Any, setup: Setup, optimizer: OptimizerLike) -> tuple[Setup, Weights]:
    """Return the weights, and the setup with the width and the biases that they have. ``optimizer`` is as given."""
    if hasattr(initial, "named_modules"):
        return _from_model(initial, setup, untrained_by(optimizer, initial))
    if not isinstance(initial, tuple | list) or len(initial) not in (2, 3):
        raise SettingError(
            f"`initial` must be a two-layer torch model, (W, a), or (W, a, b) with the output's bias, "
            f"not {type(initial).__name__}."
        )
    w, a = as_floats("W", initial[0]), as_floats("a", initial[1])
    if a.shape[1:] in ((), (1,)):
        setup = _with_one_output(setup)
    n_outputs, columns = setup.data.y.shape[1], len(setup.coordinates)
    b = as_floats("b", initial[2]).reshape(-1) if len(initial) == 3 else np.zeros(n_outputs)
    if w.ndim != 2 or w.shape[1] != columns or not len(w):
        last = "and then the bias" if setup.bias else "and none for a bias, as `bias` is False"
        raise SettingError(
            f"W needs a row for each neuron, with a column for each input {last}: shape (width, {columns}), "
            f"not {w.shape}. Change W, or `bias`."
        )
    if a.shape != (len(w), n_outputs) and (a.shape, n_outputs) != ((len(w),), 1):
        raise SettingError(
            f"a needs a row for each neuron and a column for each output: shape {(len(w), n_outputs)}, not {a.shape}. "
            "Torch stores it transposed."
        )
    if len(b) != n_outputs:
        raise SettingError(f"b needs one number for each of the {n_outputs} outputs, not {len(b)}.")
    setup = replace(setup, width=len(w), output_bias=setup.output_bias or len(initial) == 3)
    return setup, Weights(w.copy(), a.reshape(len(w), n_outputs).copy(), b.copy())


def _with_one_output(setup: Setup) -> Setup:
    """A classifier of two classes may have a single logit."""
    loss = setup.loss.for_outputs(1)
    return setup if loss is setup.loss else replace(setup, data_loss=read_data_loss(loss, setup.data))


def _from_model(model: Any, setup: Setup, untrained: list[str]) -> tuple[Setup, Weights]:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise SettingError("The model is on the meta device, and has no weights. Load them first.")
    layers = {name: part for name, part in model.named_modules() if getattr(getattr(part, "weight", 0), "ndim", 0) == 2}
    if len(layers) != 2:
        raise SettingError(
            f"A forecast covers two linear layers with an activation between, but the model has {len(layers)} "
            f"linear layers. `predict_layers` and `Monitor` take any model. {_OR_ARRAYS}"
        )
    _check_plain_training(model, layers, untrained)
    if len(list(layers.values())[-1].weight) == 1:
        setup = _with_one_output(setup)
    n_inputs, n_outputs = setup.data.x.shape[1], setup.data.y.shape[1]
    problem = None
    for hidden, readout in itertools.permutations(layers):
        width, reads = layers[hidden].weight.shape
        if reads == n_inputs and tuple(layers[readout].weight.shape) == (n_outputs, width):
            has_bias, has_output_bias = (getattr(layers[name], "bias", None) is not None for name in (hidden, readout))
            if (has_bias and not setup.bias) or (setup.output_bias and not has_output_bias):
                raise SettingError("`bias` or `output_bias` contradicts the model, which sets both. Leave them out.")
            found = replace(setup, width=width, bias=has_bias, output_bias=has_output_bias)
            problem = _difference(model, hidden, readout, found)
            if problem is None:
                return found, _weights_of(layers[hidden], layers[readout])
    shapes = " and ".join(f"{part.weight.shape[1]} → {part.weight.shape[0]}" for part in layers.values())
    raise SettingError(
        problem
        or f"The model's layers are {shapes}, but the data has {n_inputs} inputs and {n_outputs} outputs. "
        "Check `data`, `target` and `loss`."
    )


def _check_plain_training(model: Any, layers: dict[str, Any], untrained: list[str]) -> None:
    own = {id(getattr(layer, name, None)) for layer in layers.values() for name in ("weight", "bias")}
    for name, parameter in model.named_parameters():
        is_trained = parameter.requires_grad and name not in untrained
        if is_trained != (id(parameter) in own):
            state = "is trained too" if is_trained else "is frozen, or is not in `optimizer`"
            raise SettingError(
                f"A forecast trains the weights and biases of both layers, and nothing else, but {name!r} {state}. "
                "Change that, or follow the real run with `Monitor`."
            )
    for name, part in model.named_modules():
        kind = getattr(part, "original_name", type(part).__name__)  # the first for TorchScript
        is_dropout = hasattr(part, "inplace") and getattr(part, "p", 0) > 0
        if hasattr(part, "track_running_stats") or is_dropout:
            raise SettingError(f"A forecast does not cover {name!r}, a {kind}. Take it out, or use `Monitor`.")


def _weights_of(hidden: Any, readout: Any) -> Weights:
    w, a = as_floats("The first layer", hidden.weight), as_floats("The last layer", readout.weight).T
    if getattr(hidden, "bias", None) is not None:
        w = np.column_stack([w, as_floats("The first layer's bias", hidden.bias)])
    has_bias = getattr(readout, "bias", None) is not None
    b = as_floats("The last layer's bias", readout.bias) if has_bias else np.zeros(a.shape[1])
    return Weights(w.copy(), a.copy(), b.copy())


def _difference(model: Any, hidden: str, readout: str, setup: Setup) -> str | None:
    """Say how the model differs from the network that is forecast, by running a copy with trial weights.

    Its own weights would not do: where they are small, all activations with one leading term look alike.
    """
    assert setup.width is not None
    trial = copy.deepcopy(model).cpu().double().eval()
    layers = [dict(trial.named_modules())[name] for name in (hidden, readout)]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((_TRIAL_ROWS, setup.data.x.shape[1]))
    no_targets = np.zeros((_TRIAL_ROWS, setup.data.y.shape[1]))
    network = Network(replace(setup, data_loss=squared_loss_on(replace(setup.data, x=x), no_targets)))
    for size in _TRIAL_SIZES:
        for parameter in itertools.chain(*(layer.parameters() for layer in layers)):
            values = rng.standard_normal(tuple(parameter.shape)) * size / np.sqrt(x.shape[1] + 1)
            parameter.data.copy_(parameter.new_tensor(values))
        try:
            output = trial(layers[0].weight.new_tensor(x)).detach().numpy().reshape(no_targets.shape)
        except Exception as error:
            return f"The model does not map rows of the data to a tensor of outputs ({error}). {_OR_ARRAYS}"
        with np.errstate(all="ignore"):
            expected = -network.residual(network.joined(*_weights_of(*layers)))
        known = np.isfinite(expected)
        if not np.allclose(output[known], expected[known], rtol=0, atol=_SAME * np.abs(expected[known]).max(initial=0)):
            return (
                f"The model does not compute its last layer of {setup.term.activation} of its first. Give its own "
                "activation as `act`, and take out any scaling, skip connection or final softmax."
            )
    return None
