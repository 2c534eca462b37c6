"""The typed config: immutability, errors that name the dotted key, and the JSON round trip."""

import json
import math
import re

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wfm_jax import InputError
from wfm_jax.core.config import flatten_config
from wfm_jax.core.schema import RunConfig
from wfm_jax.recipes import RECIPE_NAMES, load_recipe, load_training_config

MINIMAL_TREE = {"model": {"constructor": "encoders:build"}}
DEFAULTS = flatten_config(RunConfig.parse(MINIMAL_TREE).to_json())
del DEFAULTS["model.constructor"]

MINIMUMS = {
    "seed": 0,
    "data.validation_segments": 2,
    "data.people": 0,
    "data.hours": 0.0,
    "data.clip": 1.0,
    "train.steps": 1,
    "train.tokens": 0.0,
    "train.passes": 0.0,
    "train.flops": 0.0,
    "train.batch": 1,
    "train.lr": 0.0,
    "train.warmup": 0,
    "train.cooldown": 0.0,
    "train.weight_decay": 0.0,
    "train.beta2": 0.0,
    "train.clip": 1e-6,
    "train.accumulate": 1,
    "train.log_every": 1,
    "train.eval_every": 1,
    "train.save_every": 1,
    "train.patience": 0,
}
MAXIMUMS = {"seed": 2**32 - 1, "train.cooldown": 1.0, "train.beta2": 0.9999}
CHOICES = {"data.log": ["auto", "none"], "train.dtype": ["auto", "float32", "bfloat16"]}
BUDGET_KEYS = ["train.tokens", "train.passes", "train.flops"]
INVALID_VALUES_BY_TYPE = {
    int: [0.5, "many", None, math.inf, math.nan],
    float: ["large", None, [1.0], math.inf, -math.inf, math.nan],
    bool: ["maybe", 2, None],
    str: [["auto"], None],
    list: ["text", 3, [None]],
}


def parse_with_values(values):
    """Parse `MINIMAL_TREE` with `values` by dotted key, which bypass `override_config`."""
    tree = dict(MINIMAL_TREE)
    for key, value in values.items():
        section_name, _, name = key.rpartition(".")
        if section_name:
            tree[section_name] = tree.get(section_name, {}) | {name: value}
        else:
            tree[name] = value
    return RunConfig.parse(tree)


def step_toward(value, direction):
    """Return the nearest value of the same type above (`direction` 1) or below (-1) `value`."""
    if isinstance(value, int):
        return value + direction
    return math.nextafter(value, direction * math.inf)


@pytest.mark.parametrize(
    ("section_name", "name"),
    [("", "seed"), ("data", "people"), ("train", "lr"), ("mesh", "fsdp"), ("model", "patch")],
)
def test_config_is_frozen(section_name, name):
    config = load_training_config("lsm2")
    section = getattr(config, section_name) if section_name else config
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        setattr(section, name, 2)


def test_overrides_and_to_json_return_copies():
    config = load_training_config("lsm2")
    assert config.apply_overrides({"train.lr": "1/4"}).train.lr == 0.25
    tree = config.to_json()
    tree["segments"]["seconds"] = 1
    tree["model"]["kernels"].append(3)
    assert config == load_training_config("lsm2")


def test_every_number_has_a_range_unless_it_is_checked_against_the_data_or_devices():
    numeric_keys = {key for key, value in DEFAULTS.items() if type(value) in (int, float)}
    mesh_keys = {"mesh.data", "mesh.fsdp", "mesh.tensor"}
    assert numeric_keys - MINIMUMS.keys() == {"data.holdout", "data.validation_share"} | mesh_keys


@pytest.mark.parametrize(
    ("limits", "direction", "requirement"),
    [(MINIMUMS, -1, "at least"), (MAXIMUMS, 1, "at most")],
    ids=["minimum", "maximum"],
)
def test_limit_is_accepted_and_the_next_value_is_refused(limits, direction, requirement):
    for key, limit in limits.items():
        assert flatten_config(parse_with_values({key: limit}).to_json())[key] == limit
        value = step_toward(limit, direction)
        with pytest.raises(InputError) as error:
            parse_with_values({key: value})
        bound = limit if isinstance(limit, int) else f"{limit:g}"
        assert str(error.value) == f"{key} must be {requirement} {bound}, got {value}."


@pytest.mark.parametrize("key", DEFAULTS)
def test_wrong_type_or_non_finite_value_names_the_key(key):
    for value in INVALID_VALUES_BY_TYPE[type(DEFAULTS[key])]:
        with pytest.raises(InputError, match=rf"^{re.escape(key)}(\.0)? must .*, got "):
            parse_with_values({key: value})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.log", "always", "data.log must be 'auto' or 'none', got 'always'."),
        ("train.dtype", "float16", "train.dtype must be 'auto', 'float32' or 'bfloat16', got"),
        ("train.trackers", ["csv"], "train.trackers.0 must be 'tensorboard' or 'wandb', got"),
    ],
)
def test_invalid_choice_lists_the_valid_ones(key, value, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_with_values({key: value})


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("sead", "seed"),
        ("data.peoples", "data.people"),
        ("train.warmpu", "train.warmup"),
        ("mesh.tensors", "mesh.tensor"),
    ],
)
def test_unknown_key_is_named_with_the_closest_one(key, suggestion):
    pattern = f"'{re.escape(key)}'.*'{re.escape(suggestion)}'"
    with pytest.raises(InputError, match=pattern):
        parse_with_values({key: 1})
    with pytest.raises(InputError, match=pattern):
        load_training_config("lsm2", {key: 1})


def test_missing_key_is_named_with_its_source():
    with pytest.raises(InputError, match=r"^recipe\.py: The key model\.constructor is missing"):
        RunConfig.parse({"model": {"patch": 20}}, "recipe.py")


def test_two_budgets_are_refused():
    with pytest.raises(InputError, match=r"^train\.tokens and train\.flops both set"):
        parse_with_values({"train.tokens": 1e6, "train.flops": 1e9})


def make_value_strategy(key):
    """Return a strategy of the valid values of the dotted `key`."""
    if key in CHOICES:
        return st.sampled_from(CHOICES[key])
    if key == "train.trackers":
        return st.lists(st.sampled_from(["tensorboard", "wandb"]))
    match DEFAULTS[key]:
        case bool():
            return st.booleans()
        case int():
            return st.integers(MINIMUMS.get(key), MAXIMUMS.get(key))
        case float():
            return st.floats(
                MINIMUMS.get(key), MAXIMUMS.get(key), allow_nan=False, allow_infinity=False
            )
        case str():
            return st.text("abc/.:,é ")
        case _:
            return st.lists(st.text("abc^=0."))


@st.composite
def draw_valid_values(draw):
    """Draw some of the keys, with at most one budget, and arguments of the model's constructor."""
    keys = [key for key in DEFAULTS if key not in BUDGET_KEYS]
    keys.append(draw(st.sampled_from(BUDGET_KEYS)))
    strategies = {key: make_value_strategy(key) for key in keys}
    strategies["model.argument"] = st.none() | st.booleans() | st.lists(st.integers())
    return draw(st.fixed_dictionaries({}, optional=strategies))


@given(draw_valid_values())  # The Hypothesis profile in conftest.py fixes the seed.
def test_parse_and_to_json_round_trip(values):
    config = parse_with_values(values)
    tree = config.to_json()
    assert flatten_config(tree) == DEFAULTS | flatten_config(MINIMAL_TREE) | values
    assert RunConfig.parse(json.loads(json.dumps(tree, allow_nan=False))) == config


def test_derived_keys_round_trip():
    derived = {
        "partner": {"model": {"constructor": "encoders:build", "pool": None}, "channels": 2},
        "words": ["heart", "rate"],
        "inherited_defaults": {"objectives:Custom": {"hide_patches": 0.5}},
    }
    base_tree = RunConfig.parse(MINIMAL_TREE).to_json()
    assert not base_tree.keys() & derived.keys()
    assert RunConfig.parse(MINIMAL_TREE | derived).to_json() == base_tree | derived


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_parsing_a_recipe_changes_no_value(recipe):
    expected = json.dumps(load_recipe(recipe), sort_keys=True)
    assert json.dumps(load_training_config(recipe).to_json(), sort_keys=True) == expected
