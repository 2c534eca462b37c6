"""The reference of config keys, from the classes and functions that receive them."""

import ast
import json
import typing
from typing import Any, Literal, NamedTuple

import griffe
from pydantic.fields import FieldInfo

from tools.references.markdown import format_table
from tools.references.python_api import (
    get_attribute_descriptions,
    get_definition,
    get_parameter_descriptions,
    get_parameters,
)
from wfm_jax.core.schema import ComponentConfig, DataConfig, MeshConfig, RunConfig, TrainConfig
from wfm_jax.core.validation import FrozenModel
from wfm_jax.objectives.registry import OBJECTIVE_CONSTRUCTORS, make_config_section

_SCHEMAS_BY_SECTION = {"data": DataConfig, "train": TrainConfig, "mesh": MeshConfig}
_ENCODER_CONSTRUCTORS = {
    "Composed encoder": "wfm_jax.models.composed:build",
    "ResNet encoder": "wfm_jax.models.resnet:build",
    "MBConv encoder": "wfm_jax.models.mbconv:build",
}
_PREPROCESSING_CLASS = "wfm_jax.signals.preprocessing:Preprocessing"
_TRAINER_ARGUMENTS = ("channels", "samples", "route")
"""The parameters of an encoder's constructor that are not config keys."""
_DERIVED_KEYS = ("partner", "words", "inherited_defaults")
_TYPE_NAMES = {
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "str": "string",
    "Sequence[int]": "list of integers",
    "tuple[str, ...]": "list of strings",
    "Mapping[str, str] | None": "mapping",
}
_BOUND_PHRASES = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_REQUIRED = "required"


class ConfigKey(NamedTuple):
    """One row of the reference. All fields except the dotted `name` are Markdown."""

    name: str
    value_type: str
    default: str
    description: str


class ConfigSection(NamedTuple):
    """One table of the reference. `constructor` is set if the keys are its arguments."""

    title: str
    introduction: str
    keys: list[ConfigKey]
    constructor: str = ""


def list_config_sections() -> list[ConfigSection]:
    """Return every config key that the user can set, grouped as in docs/config.md."""
    top_level_keys = [
        *_list_schema_keys(RunConfig, "", ["seed", "objective"]),
        *_list_schema_keys(ComponentConfig, "model."),
        *_list_schema_keys(ComponentConfig, "objectives.NAME."),
    ]
    sections = [ConfigSection("General", "", top_level_keys), _make_segments_section()]
    for name, schema in _SCHEMAS_BY_SECTION.items():
        keys = _list_schema_keys(schema, f"{name}.")
        sections.append(ConfigSection(name.title(), schema.__doc__ or "", keys))
    sections += [_make_encoder_section(*item) for item in _ENCODER_CONSTRUCTORS.items()]
    sections += [_make_objective_section(*item) for item in OBJECTIVE_CONSTRUCTORS.items()]
    return sections


def render_config_reference() -> list[str]:
    """Return the Markdown blocks of docs/config.md."""
    blocks = []
    for section in list_config_sections():
        rows = [(f"`{name}`", *cells) for name, *cells in section.keys]
        table = format_table(("key", "type", "default", "meaning"), rows)
        blocks += [f"## {section.title}", section.introduction]
        if section.constructor:
            blocks.append(f"The constructor is `{section.constructor}`.")
        blocks.append(table or "It has no other keys.")

    descriptions = _get_schema_descriptions(RunConfig)
    derived_rows = [(f"`{name}`", descriptions[name]) for name in _DERIVED_KEYS]
    return [
        *blocks,
        "## Derived keys",
        "The config in `run.json` may also have these keys, which wfm_jax sets itself.",
        format_table(("key", "meaning"), derived_rows),
    ]


def _find_definition(import_path: str) -> Any:
    """Return griffe's definition of `import_path`, which has the form `wfm_jax.module:name`."""
    return get_definition(import_path.removeprefix("wfm_jax.").replace(":", "."))


def _get_schema_descriptions(schema: type[FrozenModel]) -> dict[str, str]:
    return get_attribute_descriptions(_find_definition(f"{schema.__module__}:{schema.__name__}"))


def _list_schema_keys(
    schema: type[FrozenModel], prefix: str, names: list[str] | None = None
) -> list[ConfigKey]:
    """Return the fields `names` of `schema`, by default all, with `prefix` before each name."""
    descriptions = _get_schema_descriptions(schema)
    keys = []
    for name in names or schema.model_fields:
        field = schema.model_fields[name]
        default = _REQUIRED if field.is_required() else _format_value(field.default)
        keys.append(
            ConfigKey(prefix + name, _format_field_type(field), default, descriptions[name])
        )
    return keys


def _make_segments_section() -> ConfigSection:
    definition = _find_definition(_PREPROCESSING_CLASS)
    descriptions = get_attribute_descriptions(definition)
    keys = [
        _make_key("segments.", field, field.value, descriptions[name])
        for name, field in definition.attributes.items()
        if "property" not in field.labels
    ]
    introduction = (
        "These keys define how recordings become fixed-length segments, or windows. They apply\n"
        "only to `ingest` and `simulate`, and are stored with the dataset, the run and the export."
    )
    return ConfigSection("Segments", introduction, keys)


def _make_encoder_section(title: str, constructor: str) -> ConfigSection:
    definition = _find_definition(constructor)
    descriptions = get_parameter_descriptions(definition)
    keys = [
        _make_key("model.", parameter, parameter.default, descriptions.get(parameter.name, ""))
        for parameter in get_parameters(definition)
        if parameter.name not in _TRAINER_ARGUMENTS
    ]
    return ConfigSection(title, "", keys, constructor)


def _make_objective_section(name: str, constructor: str) -> ConfigSection:
    definition = _find_definition(constructor)
    keys = []
    for field_name in make_config_section(constructor):
        if field_name != "constructor":
            field = definition.all_members[field_name]
            description = field.docstring.value if field.docstring else ""
            keys.append(_make_key(f"objectives.{name}.", field, field.value, description))
    return ConfigSection(f"Objective `{name}`", definition.docstring.value, keys, constructor)


def _make_key(
    prefix: str,
    declaration: griffe.Attribute | griffe.Parameter,
    default_expression: griffe.Expr | str | None,
    description: str,
) -> ConfigKey:
    """Return the key of a dataclass field or a parameter, whose default is a literal or absent."""
    default = _REQUIRED
    if default_expression is not None:
        default = _format_value(ast.literal_eval(str(default_expression)))
    value_type = _TYPE_NAMES[str(declaration.annotation)]
    return ConfigKey(prefix + declaration.name, value_type, default, description)


def _format_field_type(field: FieldInfo) -> str:
    """Return the type and the bounds of a pydantic `field`, such as `integer, at least 1`."""
    parts = [_format_annotation(field.annotation)]
    for constraint in field.metadata:
        for attribute, phrase in _BOUND_PHRASES.items():
            if hasattr(constraint, attribute):
                parts.append(f"{phrase} {getattr(constraint, attribute)}")
    return ", ".join(parts)


def _format_annotation(annotation: Any) -> str:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        *choices, last_choice = map(_format_value, arguments)
        return f"{', '.join(choices)} or {last_choice}"
    if origin is tuple and typing.get_origin(arguments[0]) is Literal:
        return f"list of {_format_annotation(arguments[0])}"
    return _TYPE_NAMES[str(annotation) if origin else annotation.__name__]


def _format_value(value: Any) -> str:
    """Return `value` as it is written after `--set KEY=`."""
    if value in (None, "", ()):
        return "empty"
    return f"`{value}`" if isinstance(value, str) else f"`{json.dumps(value)}`"
