"""Recipes: one short config for each published model."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from types import ModuleType
from typing import Any

from wfm_jax.core.config import ConfigTree, flatten_config, override_config
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.imports import import_module, import_object
from wfm_jax.core.paths import PathLike
from wfm_jax.core.schema import RunConfig
from wfm_jax.recipes.base import make_base_config
from wfm_jax.signals.preprocessing import Preprocessing

RECIPE_NAMES = (
    "lsm",
    "lsm2",
    "sensorlm",
    "wbm",
    "jets",
    "deepheart",
    "step2heart",
    "papagei-s",
    "papagei-p",
    "apple-ppg",
    "apple-ecg",
    "ha",
    "accelerest",
    "patch-ppg",
    "patch-ecg",
    "patch-acc",
)


def import_recipe(name: str) -> ModuleType:
    """Return the module of the recipe `name`, with its `get_config`, `PAPER` and `DIFFERENCES`."""
    if name not in RECIPE_NAMES:
        raise make_unknown_name_error("recipe", name, RECIPE_NAMES)
    return import_module(f"wfm_jax.recipes.{name.replace('-', '_')}")


def read_config(path: PathLike) -> ConfigTree:
    """Return the result of `get_config()` in the Python file at `path`, as plain data."""
    config = import_object(f"{os.fspath(path)}:get_config")()
    return config.to_dict() if hasattr(config, "to_dict") else dict(config)


def load_recipe(recipe: PathLike, overrides: Mapping[str, Any] | None = None) -> ConfigTree:
    """Return the config tree of `recipe`, a name or a config file, with `overrides` applied."""
    name = os.fspath(recipe)
    if name.endswith(".py"):
        config = override_config(_read_recipe_file(name), overrides)
        RunConfig.parse(config, name)  # Raises InputError if a key or a value is invalid.
        return config
    return override_config(import_recipe(name).get_config().to_dict(), overrides)


def load_training_config(recipe: PathLike, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Return the validated config that trains `recipe` with `overrides` applied."""
    config = load_recipe(recipe, overrides)
    check_training_keys(flatten_config(overrides or {}))
    return RunConfig.parse(config)


def check_training_keys(keys: Iterable[str]) -> None:
    """Raise InputError if one of the overridden `keys` was fixed when the dataset was ingested."""
    for key in keys:
        if key.startswith("segments."):
            raise InputError(f"{key} belongs to the dataset. Pass it to `wfm ingest` instead.")


def _read_recipe_file(path: str) -> ConfigTree:
    """Return the config in the file `path`, with a default for each key that it omits."""
    tree = read_config(path)
    if "grid" in tree:
        raise InputError(f"{path} is a study. Run it with `wfm study`.")
    base_tree = make_base_config().to_dict()
    for section in ("data", "train", "mesh"):
        tree[section] = base_tree[section] | tree.get(section, {})

    segment_defaults = {field.name: field.default for field in fields(Preprocessing)}
    segments = segment_defaults | tree.get("segments", {})
    for name, value in segments.items():
        if name not in segment_defaults:
            known_keys = [f"segments.{known}" for known in segment_defaults]
            raise make_unknown_name_error("config key", f"segments.{name}", known_keys, path)
        if value is MISSING:
            raise InputError(f"{path} lacks segments.{name}. Start from a recipe's get_config().")
    return base_tree | tree | {"segments": segments}
