import ast
import dataclasses
import inspect
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from wfm_jax.core.imports import import_object
from wfm_jax.objectives.base import Objective
from wfm_jax.objectives.registry import OBJECTIVE_CONSTRUCTORS, make_config_section

CONSTRUCTORS = list(OBJECTIVE_CONSTRUCTORS.values())


def make_all_sections():
    return {name: make_config_section(path) for name, path in OBJECTIVE_CONSTRUCTORS.items()}


def test_sections_have_the_released_keys_values_and_types():
    expected = json.loads(Path(__file__).with_name("default_sections.json").read_text())
    # Compared as JSON text, since 0 == 0.0 but `--set` parses a value by the type of its default.
    assert json.dumps(make_all_sections(), sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize("constructor", CONSTRUCTORS)
def test_parsed_section_equals_the_dataclass_fields(constructor):
    objective_class = import_object(constructor)
    excluded_names = {field.name for field in dataclasses.fields(Objective)}
    excluded_names.update(getattr(objective_class, "non_config_fields", ()))
    expected = {
        field.name: field.default
        for field in dataclasses.fields(objective_class)
        if field.name not in excluded_names
    }
    assert make_config_section(constructor) == {"constructor": constructor} | expected


@pytest.mark.parametrize("constructor", CONSTRUCTORS)
def test_every_config_field_has_an_attribute_docstring(constructor):
    config_keys = make_config_section(constructor).keys()
    for objective_class in import_object(constructor).__mro__:
        if not issubclass(objective_class, Objective):
            continue
        (class_node,) = ast.parse(inspect.getsource(objective_class)).body
        for statement, following in itertools.pairwise([*class_node.body, None]):
            if isinstance(statement, ast.AnnAssign) and statement.target.id in config_keys:
                assert isinstance(following, ast.Expr), statement.target.id


def test_sections_are_generated_without_importing_jax():
    script = """
import sys
from wfm_jax.objectives.registry import OBJECTIVE_CONSTRUCTORS, make_config_section
for constructor in OBJECTIVE_CONSTRUCTORS.values():
    make_config_section(constructor)
assert not {"jax", "flax"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_path_that_is_not_an_objective_raises():
    with pytest.raises(ValueError, match="Masking is not a subclass of Objective"):
        make_config_section("wfm_jax.objectives.masks:Masking")
