import json
import re

import pydantic
import pytest

from wfm_jax import InputError
from wfm_jax.scaling.study.config import MAX_RUNS, StudyConfig
from wfm_jax.scaling.study.grid import make_run_name


def parse_config(**entries):
    return StudyConfig.parse({"recipe": "lsm2", "grid": {"seed": [0, 1]}, **entries}, "study.py")


def test_stored_json_has_dotted_keys_lists_and_values_as_written():
    config = parse_config(
        grid={"model": {"size": "xs"}, "seed": range(2), "data.log": [("a", "b"), None]},
        set={"train": {"batch": 8}},
        eval="age",
        rates=[1, 0.5, "1e-3"],
    )
    expected = {
        "recipe": "lsm2",
        "grid": [{"model.size": ["xs"], "seed": [0, 1], "data.log": [["a", "b"], None]}],
        "set": {"train.batch": 8},
        "eval": ["age"],
        "rates": [1, 0.5, "1e-3"],
    }
    assert json.dumps(config.to_json()) == json.dumps(expected)
    assert StudyConfig.parse(expected).to_json() == expected


def test_config_is_frozen():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        parse_config().recipe = "lsm"


@pytest.mark.parametrize(
    ("entries", "expected_message"),
    [
        ({"rate": [0.1]}, "Did you mean 'rates'?"),
        ({"recipe": ""}, "`recipe` and `grid` must not be empty"),
        ({"grid": {}}, "`recipe` and `grid` must not be empty"),
        ({"grid": ["seed"]}, "grid.0 must be a valid dictionary, got 'seed'"),
        ({"grid": {"seed": []}}, "the axis seed has no values"),
        ({"set": ["train.batch"]}, "set must be a valid dictionary"),
        ({"eval": [3]}, "eval.0 must be a valid string, got 3"),
        ({"rates": [None]}, "each of `rates` must be a number, got None"),
        ({"grid": {"train.lr": [0.1]}, "rates": [0.1]}, "train.lr cannot also be an axis"),
    ],
)
def test_invalid_config_names_its_source_and_key(entries, expected_message):
    with pytest.raises(InputError, match=f"^study.py: .*{re.escape(expected_message)}"):
        parse_config(**entries)


def test_overrides_pin_an_axis_replace_the_run_length_and_disable_the_sweep():
    config = parse_config(set={"train.passes": 2}, rates=[0.1, 0.2])
    overrides = {"seed": 3, "train.steps": 10, "train.lr": 0.1}
    overridden = config.apply_overrides(overrides)
    assert overridden.list_points() == [{"seed": 3}]
    assert overridden.set == overrides
    assert not overridden.rates
    with pytest.raises(InputError, match=r"length by train\.flops"):
        parse_config(grid={"train.flops": [1e9]}).apply_overrides({"train.steps": 10})


def test_oversized_grid_is_rejected():
    with pytest.raises(InputError, match=f"over {MAX_RUNS} runs"):
        parse_config(grid={"seed": range(101), "train.steps": range(100)}).list_points()


def test_run_names_are_safe_and_distinct():
    names = [make_run_name({"objective": value}) for value in ("../a", "..\\a", "A", "a")]
    assert len({name.lower() for name in names}) == 4
    assert all(re.fullmatch(r"objective=[\w.-]+", name) for name in names)
