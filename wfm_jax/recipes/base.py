"""The parts that recipes start from."""

from dataclasses import MISSING, fields
from typing import Any

from ml_collections import ConfigDict

from wfm_jax.core.schema import DataConfig, MeshConfig, TrainConfig
from wfm_jax.objectives.registry import OBJECTIVE_CONSTRUCTORS, make_config_section
from wfm_jax.signals.preprocessing import Preprocessing


def make_base_config() -> ConfigDict:
    """Return the default of every key. A recipe adds `model` and the grid of its `segments`."""
    segment_defaults = {
        field.name: field.default for field in fields(Preprocessing) if field.default is not MISSING
    }
    return ConfigDict(
        {
            "seed": 0,
            "segments": segment_defaults,
            "objective": "masked",
            "objectives": {
                name: make_config_section(path) for name, path in OBJECTIVE_CONSTRUCTORS.items()
            },
            "data": DataConfig().to_json(),
            "train": TrainConfig().to_json(),
            "mesh": MeshConfig().to_json(),
        }
    )


def make_composed_model_config(
    tokenizer: str, backbone: str, patch: int, **overrides: Any
) -> dict[str, Any]:
    """Return the `model` section for `tokenizer` and `backbone`, with `patch` samples in a token.

    `overrides` sets other arguments of `wfm_jax.models.composed.build`.
    """
    section = {
        "constructor": "wfm_jax.models.composed:build",
        "tokenizer": tokenizer,
        "backbone": backbone,
        "patch": patch,
        "size": "xxs",
        "width": 0,
        "depth": 0,
        "height": 0,
        "min_observed": 0.5,
        "pool": "mean",
        "filled": False,
        "cyclic": False,
        "relative": False,
        "kernels": [],
    }
    return section | overrides
