"""Turn a name with its settings, or a ``torch.optim`` instance, into an ``Optimizer``. Torch is never imported."""

import reprlib
from dataclasses import replace
from typing import Any, TypeAlias

from condensation.analysis.run._optimizer import OPTIMIZERS, TINY_EPS, Optimizer
from condensation.core import SettingError, check_positive

OptimizerLike: TypeAlias = Any  # a name, or a torch.optim instance

_KEYWORDS = {"momentum": "momentum", "weight_decay": "weight_decay", "adam_eps": "eps"}  # ours, and torch's names
_FOR_SPEED = ("foreach", "fused", "capturable", "differentiable")  # torch's settings that change no step
_READ_APART = ("lr", "decoupled_weight_decay")


def read_optimizer(optimizer: OptimizerLike, *, lr: float | None = None, **settings: float | None) -> Optimizer:
    """Check the argument ``optimizer``, and the keywords ``momentum``, ``weight_decay`` and ``adam_eps``."""
    check_positive("lr", lr, optional=True)
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        check_positive(name, value, or_zero=name != "adam_eps")
    if isinstance(optimizer, Optimizer):
        found = optimizer.at_rate(lr or optimizer.lr)
    elif is_instance(optimizer):
        found = _from_instance(optimizer)
        _check_agreement(found, {"lr": lr, **given})
    elif isinstance(optimizer, str) and optimizer in OPTIMIZERS:
        found = _with_settings(OPTIMIZERS[optimizer], given).at_rate(None if lr is None else float(lr))
    elif isinstance(optimizer, type):
        name = optimizer.__name__
        raise SettingError(f"`optimizer` is the class {name}. Pass an instance of it: {name}(model.parameters()).")
    else:
        raise SettingError(
            f"`optimizer` must be one of {', '.join(map(repr, OPTIMIZERS))}, or a torch.optim instance, "
            f"not {reprlib.repr(optimizer)}."
        )
    if found.momentum >= 1:
        raise SettingError(f"`momentum` must be below 1, or the steps grow without end, but it is {found.momentum!r}.")
    return found


def is_instance(optimizer: OptimizerLike) -> bool:
    return hasattr(optimizer, "param_groups")


def untrained_by(optimizer: OptimizerLike, model: Any) -> list[str]:
    """Name the parameters that a model's own optimiser does not hold. One for another model says nothing of them."""
    if not is_instance(optimizer):
        return []
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    is_held = {name: id(parameter) in held for name, parameter in model.named_parameters()}
    return [name for name in is_held if not is_held[name]] if any(is_held.values()) else []


def _with_settings(row: Optimizer, given: dict[str, float]) -> Optimizer:
    """A setting that has its default value changes nothing, so it does not ask for ordinary training either."""
    changes = {}
    for keyword, value in given.items():
        name = _KEYWORDS[keyword]
        if value == row.settings.get(name, 0) and keyword != "adam_eps":
            continue
        if name == "momentum" and any(row.settings.get("betas", ())):
            raise SettingError(f"{row.title} has its own momentum. Leave out `momentum`, or use optimizer 'sgd'.")
        if name not in row.settings:
            raise SettingError(f"`{keyword}` has no meaning for {row.name!r}. Leave it out, or change `optimizer`.")
        changes[name] = float(value)
    is_ordinary = row.is_ordinary or bool(changes)
    return replace(row, settings={**row.settings, **changes}, has_own_eps="eps" in changes, is_ordinary=is_ordinary)


def _from_instance(instance: Any) -> Optimizer:
    kind = type(instance)
    rows = [row for row in OPTIMIZERS.values() if row.torch_name == kind.__name__]
    if not rows or not kind.__module__.startswith("torch.optim"):  # a class of the same name may step otherwise
        raise SettingError(
            f"We do not know where neurons go under {kind.__module__}.{kind.__name__}. If it steps as one of "
            f"{', '.join(map(repr, OPTIMIZERS))} does, pass that name as `optimizer`. `Monitor` follows any real run."
        )
    row = max(rows, key=lambda one: one.is_ordinary)  # "sgd", and not "gd"
    names = [name for name in instance.defaults if name not in _FOR_SPEED]
    first, *others = ({name: _number(group[name]) for name in names} for group in instance.param_groups)
    if unequal := [name for name in names if any(other[name] != first[name] for other in others)]:
        raise SettingError(
            f"The groups of this {row.title} differ in {unequal[0]}, but the theory needs one value for all weights. "
            "Pass an optimiser with one group."
        )
    if unknown := [name for name in names if first[name] and name not in (*row.settings, *_READ_APART)]:
        raise SettingError(
            f"We do not know where neurons go under {row.title} with {unknown[0]}={first[unknown[0]]!r}. Turn that "
            "off, or follow the real run with `Monitor`."
        )
    if not first["lr"] > 0:
        raise SettingError(
            f"Your {row.title} has a rate of {first['lr']!r} at present, as under a scheduler that warms up. We do not "
            "follow schedulers, so pass an optimiser that has the rate you want tested."
        )
    settings = {name: first.get(name, value) for name, value in row.settings.items()}
    if first.get("decoupled_weight_decay") and not row.decays_apart:
        settings["decoupled_weight_decay"] = True
    if "eps" in settings:
        settings["eps"] = max(settings["eps"], TINY_EPS)
    return replace(row, settings=settings, lr=float(first["lr"]), has_own_eps=True, is_ordinary=True, is_users_own=True)


def _number(value: Any) -> Any:
    """Torch lets a rate or a beta be a tensor."""
    if isinstance(value, tuple | list):
        return tuple(map(_number, value))
    return value.item() if hasattr(value, "item") else value


def _check_agreement(found: Optimizer, given: dict[str, float | None]) -> None:
    for keyword, value in given.items():
        own = found.lr if keyword == "lr" else found.settings.get(_KEYWORDS[keyword], 0)
        if value is not None and value != own:
            raise SettingError(f"`{keyword}` is {value!r}, but your {found.title} has {own!r}. Leave `{keyword}` out.")
