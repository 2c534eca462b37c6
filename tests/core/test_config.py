"""Overriding and comparing config trees."""

import pytest

from wfm_jax import InputError
from wfm_jax.core.config import diff_configs, override_config

CONFIG = {"seed": 0, "train": {"lr": 0.1, "remat": False, "rules": [], "dtype": "auto"}}


def test_overrides_are_converted_to_the_type_of_their_key():
    overrides = {"seed": "1e3", "train.lr": "1/4", "train": {"remat": "True", "rules": "a=0,b=1"}}
    assert override_config(CONFIG, overrides) == {
        "seed": 1000,
        "train": {"lr": 0.25, "remat": True, "rules": ["a=0", "b=1"], "dtype": "auto"},
    }
    assert CONFIG["seed"] == 0


@pytest.mark.parametrize(
    ("key", "value"), [("seed", 0.5), ("train.lr", "nan"), ("train.remat", "maybe")]
)
def test_override_of_the_wrong_type_is_refused(key, value):
    with pytest.raises(InputError, match=f"{key} must be"):
        override_config(CONFIG, {key: value})


def test_diff_reports_changed_added_and_removed_keys_even_if_zero():
    old = {"train": {"lr": 0.1, "batch": 8, "removed": 0}}
    new = {"train": {"lr": 0.2, "batch": 8, "added": False}}
    assert diff_configs(old, new) == {
        "train.lr": (0.1, 0.2),
        "train.removed": (0, None),
        "train.added": (None, False),
    }
