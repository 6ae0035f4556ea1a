"""Reads Ray Tune's and Optuna's distributions as a space file's ranges and choices, without importing either."""

import math
from collections.abc import Mapping
from typing import Any

from raytrain_neuro.config.space import Dimension
from raytrain_neuro.messages import InputError

MOST_MULTIPLES = 100


def _kinds(value: Any, package: str) -> set[str]:
    return {base.__name__ for base in type(value).__mro__ if base.__module__.startswith(package)}


def is_searched(value: Any) -> bool:
    if isinstance(value, Mapping):
        names = {str(name).lower() for name in value}
        ours = names <= Dimension.model_fields.keys() and ("choices" in names or {"low", "high"} <= names)
        return ours or names == {"grid_search"}
    return "Domain" in _kinds(value, "ray.tune") or "BaseDistribution" in _kinds(value, "optuna")


def holds_searched(value: Any) -> bool:
    """At any depth of plain dicts and lists."""
    inner = (
        value.values() if type(value) is dict and "use" not in value else value if type(value) in (list, tuple) else ()
    )
    return is_searched(value) or any(map(holds_searched, inner))


def as_entry(key: str, value: Any) -> Any:
    """A distribution as a space file would have it. Anything else is returned as it is."""
    if isinstance(value, Mapping) and list(value) == ["grid_search"]:
        raise InputError(f"{key}: Optuna searches no grids. Use tune.choice({value['grid_search']!r}).")
    if isinstance(value, Mapping) or not is_searched(value):
        return value
    if (choices := getattr(value, "categories", getattr(value, "choices", None))) is not None:
        return {"choices": list(choices)}
    if optuna := _kinds(value, "optuna"):
        integer = "IntDistribution" in optuna
        return _range(value.low, value.high, value.log, integer, None if integer and value.step == 1 else value.step)
    sampler, integer = value.get_sampler(), "Integer" in _kinds(value, "ray.tune")
    step = getattr(sampler, "q", None)
    kinds = _kinds(sampler.get_sampler() if step else sampler, "ray.tune")
    if not kinds & {"Uniform", "LogUniform"}:
        raise InputError(f"{key}: Optuna needs a range or choices. Use tune.uniform, loguniform, randint or choice.")
    low, high, log = value.lower, value.upper, "LogUniform" in kinds
    if not step or (integer and step == 1):
        return _range(low, high - integer, log, integer, None)  # Ray's whole numbers stop below their upper end.
    multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    if not log:
        return _range(multiples[0] * step, multiples[-1] * step, False, integer, step)
    if len(multiples) > MOST_MULTIPLES:
        raise InputError(f"{key}: Optuna has no steps on a log scale. Use tune.loguniform or tune.lograndint.")
    return {"choices": [one * step for one in multiples]}


def _range(low: float, high: float, log: bool, integer: bool, step: float | None) -> dict[str, Any]:
    return {"choices": [low]} if low == high else dict(low=low, high=high, log=log, integer=integer, step=step)  # noqa: C408
