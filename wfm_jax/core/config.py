"""Config trees: the nested dictionaries that recipes return and `--set` overrides.

`core.schema` parses a finished tree into typed classes.
"""

import ast
import copy
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from wfm_jax.core.errors import InputError, make_unknown_name_error

ConfigTree = dict[str, Any]

BUDGET_NAMES = ("tokens", "passes", "flops")
"""The keys of `train` that, if one is nonzero, set a run's length in place of `train.steps`."""
RUN_LENGTH_KEYS = ("train.steps", *(f"train.{name}" for name in BUDGET_NAMES))

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number"}


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `config` by dotted key, with `prefix` before each key."""
    leaves: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            leaves |= flatten_config(value, f"{prefix}{key}.")
        else:
            leaves[prefix + key] = value
    return leaves


def override_config(config: ConfigTree, overrides: Mapping[str, Any] | None) -> ConfigTree:
    """Return a copy of `config` with the dotted or nested keys of `overrides` replaced.

    Each value is converted to the type of the value that it replaces. Overriding one of
    `RUN_LENGTH_KEYS` clears any other budget in `config`.
    """
    config = copy.deepcopy(config)
    current_values = flatten_config(config)
    length_keys = []
    for key, value in flatten_config(overrides or {}).items():
        if key not in current_values:
            raise make_unknown_name_error("config key", key, current_values)
        *section_names, name = key.split(".")
        section = config
        for section_name in section_names:
            section = section[section_name]
        section[name] = _coerce_value(value, current_values[key], key)
        if key in RUN_LENGTH_KEYS and section[name]:
            length_keys.append(key)

    check_single_run_length(length_keys)
    for name in BUDGET_NAMES:
        if length_keys and f"train.{name}" not in length_keys:
            config["train"][name] = 0.0
    return config


def check_single_run_length(length_keys: list[str]) -> None:
    """Raise InputError if `length_keys` has more than one of `RUN_LENGTH_KEYS`."""
    if len(length_keys) > 1:
        raise InputError(f"{' and '.join(length_keys)} both set the run's length. Keep one.")


def _coerce_value(value: Any, current_value: Any, key: str) -> Any:
    """Convert `value`, which may be command-line text, to the type of `current_value`."""
    try:
        match current_value:
            case str():
                return str(value)
            case bool():
                return _BOOLEANS[str(value).lower()]
            case int() | float():
                number = Fraction(str(value))  # Parses both 1e4 and 1/60.
                if isinstance(current_value, int) and not number.is_integer():
                    raise ValueError
                return type(current_value)(number)
            case list() if isinstance(value, str) and not value.startswith("["):
                return [_parse_literal(item.strip()) for item in value.split(",") if item.strip()]
            case list():
                return list(_parse_literal(value))
            case _:
                return _parse_literal(value)
    except KeyError, ValueError, TypeError, ZeroDivisionError, OverflowError:
        expected_type = _TYPE_DESCRIPTIONS.get(type(current_value), "a list")
        raise InputError(f"{key} must be {expected_type}, got '{value}'.") from None


def _parse_literal(value: Any) -> Any:
    """Return the Python literal that `value` spells, or `value` itself if it spells none."""
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except ValueError, SyntaxError:
        return value


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Raise InputError, naming `name`, unless `value` is finite and within [`low`, `high`]."""
    if not (low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be {bounds}, got {value:g}.")


def diff_configs(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the values in `old` and `new` of each dotted key that differs. Absent is None."""
    old_values = flatten_config(old)
    new_values = flatten_config(new)
    return {
        key: (old_values.get(key), new_values.get(key))
        for key in old_values | new_values
        if old_values.get(key) != new_values.get(key)
    }
