"""The generated reference pages are up to date, and their sources document everything."""

import re

import pytest

from tools.references import DOCS_DIRECTORY, PAGE_RENDERERS, python_api, render_page
from tools.references.commands import get_command_parsers
from tools.references.config import list_config_sections
from wfm_jax.core.config import flatten_config
from wfm_jax.recipes import RECIPE_NAMES, load_recipe


def list_public_definitions():
    """Return the functions and classes of the API reference, and the classes' public methods."""
    definitions = []
    for section in python_api.get_public_definitions().values():
        for definition in section:
            definitions.append(definition)
            if definition.is_class:
                definitions += python_api.get_public_methods(definition)
    return definitions


def find_undocumented_parameters(definition):
    """Return the parameters of `definition` that lack an `Args:` entry.

    A docstring without an `Args:` section may name its parameters in backticks instead, unless it
    belongs to one of the `wfm_jax.*` functions.
    """
    descriptions = python_api.get_parameter_descriptions(definition)
    names = [parameter.name for parameter in python_api.get_parameters(definition)]
    if descriptions or definition.path.startswith("wfm_jax.api."):
        return [name for name in names if not descriptions.get(name)]
    return [name for name in names if f"`{name}`" not in definition.docstring.value]


@pytest.mark.parametrize("page_name", PAGE_RENDERERS)
def test_generated_page_is_up_to_date(page_name):
    current_text = (DOCS_DIRECTORY / page_name).read_text("utf-8")
    assert current_text == render_page(page_name), "Run `make docs`."


def test_every_public_parameter_and_attribute_is_documented():
    undocumented = []
    for definition in list_public_definitions():
        assert definition.docstring, f"{definition.path} has no docstring"
        names = find_undocumented_parameters(definition)
        if definition.is_class:
            attributes = python_api.get_attribute_descriptions(definition)
            names += [name for name, description in attributes.items() if not description]
        undocumented += [f"{definition.path}: {name}" for name in names]
    assert undocumented == []


def test_every_documented_parameter_exists():
    nonexistent = []
    for definition in list_public_definitions():
        names = {parameter.name for parameter in python_api.get_parameters(definition)}
        documented_names = python_api.get_parameter_descriptions(definition).keys()
        nonexistent += [f"{definition.path}: {name}" for name in documented_names - names]
    assert nonexistent == []


def test_every_command_line_argument_has_help():
    undocumented = []
    for command, parser in get_command_parsers().items():
        names = [action.dest for action in parser._actions if not action.help]
        undocumented += [f"wfm {command}: {name}" for name in names]
    assert undocumented == []


def test_every_config_key_has_a_description():
    keys = [key for section in list_config_sections() for key in section.keys]
    assert [key.name for key in keys if not key.description] == []


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_every_key_of_a_recipe_is_in_the_config_reference(recipe):
    config = load_recipe(recipe)
    constructors = {"", config["model"]["constructor"]}
    constructors |= {section["constructor"] for section in config["objectives"].values()}
    documented_names = {
        key.name
        for section in list_config_sections()
        for key in section.keys
        if section.constructor in constructors and key.description
    }
    recipe_names = set()
    for name in flatten_config(config):
        name = re.sub(r"^objectives\.\w+\.constructor$", "objectives.NAME.constructor", name)
        recipe_names.add(re.sub(r"^model\.sizes\..*", "model.sizes", name))
    assert recipe_names - documented_names == set()
