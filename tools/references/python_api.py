"""The Python API reference, from the docstrings.

griffe parses the source without importing it, so annotations appear as they were written.
"""

import functools
import re
from pathlib import Path

import griffe

import wfm_jax
from tools.references.markdown import format_call, format_table

_MODEL_CLASSES = ("inference.model.Model",)
_ADAPTERS = ("adapters.Embeddings", "adapters.OpenMHCMethod")
_EXTENSION_CLASSES = (
    "objectives.base.Objective",
    "models.encoder.Encoder",
    "models.encoder.TokenEncoder",
    "models.encoder.Encoded",
    "models.encoder.Batch",
    "objectives.features.BatchFeature",
    "objectives.features.TrainingData",
    "data.samplers.BatchIndices",
    "models.packing.TokenSet",
    "models.patches.PatchGrid",
    "readers.recording.Recording",
    "readers.recording.Channel",
)
_EXTENSION_HELPERS = (
    "objectives.base.squared_errors",
    "core.hashing.uniform",
    "models.packing.row_means",
    "models.sizes.shapes",
    "models.tokenizers.embedded",
    "models.transformer.hidden",
    "models.transformer.readout",
)
_AXIS_LETTERS_MODULE = "models.packing"
_VARIADIC_PREFIXES = {
    griffe.ParameterKind.var_positional: "*",
    griffe.ParameterKind.var_keyword: "**",
}

type Definition = griffe.Function | griffe.Class


@functools.cache
def _load_package() -> griffe.Module:
    return griffe.load(
        "wfm_jax",
        search_paths=[Path(__file__).parents[2]],
        docstring_parser="google",
        docstring_options={
            "warnings": False,
            "returns_multiple_items": False,
            "returns_named_value": False,
        },
        allow_inspection=False,
    )


def get_definition(path: str) -> Definition:
    """Return the function or class at `path`, which is relative to the package."""
    member = _load_package()[path]
    return member.final_target if member.is_alias else member


def get_public_definitions() -> dict[str, list[Definition]]:
    """Return the functions and classes of the public API, by section title."""
    function_names = [name for name in wfm_jax.__all__ if name.islower()]
    paths_by_title = {
        "Functions": [f"api.{name}.{name}" for name in function_names],
        "Loaded models": _MODEL_CLASSES,
        "Adapters": _ADAPTERS,
        "Extension classes": _EXTENSION_CLASSES,
        "Extension helpers": _EXTENSION_HELPERS,
    }
    return {title: list(map(get_definition, paths)) for title, paths in paths_by_title.items()}


def get_public_methods(definition: griffe.Class) -> list[griffe.Function]:
    """Return the public methods of the class `definition`."""
    return [method for name, method in definition.functions.items() if not name.startswith("_")]


def get_parameters(definition: Definition) -> list[griffe.Parameter]:
    """Return the parameters of a function, or of a class's explicit `__init__`, without `self`."""
    function = definition.functions.get("__init__") if definition.is_class else definition
    # griffe synthesizes a dataclass's __init__ at line 0. Its fields are listed as attributes.
    if function is None or not function.lineno:
        return []
    return [parameter for parameter in function.parameters if parameter.name not in ("self", "cls")]


def get_parameter_descriptions(definition: Definition) -> dict[str, str]:
    """Return the entries of the `Args:` section of `definition`, by parameter name."""
    descriptions = _get_section_entries(definition, "parameters")
    if definition.is_class and "__init__" in definition.functions:
        descriptions |= _get_section_entries(definition.functions["__init__"], "parameters")
    return descriptions


def get_attribute_descriptions(definition: griffe.Class) -> dict[str, str]:
    """Return the description of each public attribute, or an empty string if it has none.

    Fields and properties are public. An attribute that is assigned in a method is public only if
    it is documented.
    """
    listed = _get_section_entries(definition, "attributes")
    descriptions = {}
    for name, attribute in definition.attributes.items():
        description = attribute.docstring.value if attribute.docstring else listed.get(name, "")
        is_declared = not get_parameters(definition) or "property" in attribute.labels
        if not name.startswith("_") and (description or is_declared):
            descriptions[name] = description
    return descriptions


def _get_section_entries(definition: Definition, section_kind: str) -> dict[str, str]:
    sections = definition.docstring.parsed if definition.docstring else []
    return {
        entry.name.lstrip("*"): entry.description
        for section in sections
        if section.kind.value == section_kind
        for entry in section.value
    }


def render_api_reference() -> list[str]:
    """Return the Markdown blocks of docs/api.md."""
    blocks = []
    for title, definitions in get_public_definitions().items():
        blocks.append(f"## {title}")
        for definition in definitions:
            blocks += _render_definition(definition)
    return [*blocks, "## Axis letters", *_render_axis_letters()]


def _render_definition(definition: Definition) -> list[str]:
    is_top_level = definition.name in wfm_jax.__all__
    import_path = f"wfm_jax.{definition.name}" if is_top_level else definition.path
    blocks = [f"### {definition.name}", _format_signature(import_path, definition)]
    blocks += _render_docstring(definition)
    if definition.is_class:
        blocks.append(_format_attributes(definition))
        for method in get_public_methods(definition):
            name = f"{definition.name}.{method.name}"
            blocks += [f"#### {name}", _format_signature(name, method), *_render_docstring(method)]
    return blocks


def _format_signature(name: str, definition: Definition) -> str:
    parameters = get_parameters(definition)
    if definition.is_class and not parameters:
        bases = ", ".join(map(str, definition.bases))
        return format_call(f"class {name}({bases})" if bases else f"class {name}", [])

    parts = []
    for parameter in parameters:
        is_keyword_only = parameter.kind is griffe.ParameterKind.keyword_only
        if is_keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(_format_parameter(parameter))
    closing = f") -> {definition.returns}" if definition.is_function else ")"
    last_part = parts.pop() if parts else ""
    return format_call(f"{name}(", [*(f"{part}," for part in parts), last_part + closing])


def _format_parameter(parameter: griffe.Parameter) -> str:
    if parameter.kind in _VARIADIC_PREFIXES:
        return _VARIADIC_PREFIXES[parameter.kind] + parameter.name
    declaration = f"{parameter.name}: {parameter.annotation}"
    return declaration if parameter.default is None else f"{declaration} = {parameter.default}"


def _render_docstring(definition: Definition) -> list[str]:
    """Return the docstring's sections, except `Attributes:`, which `_format_attributes` covers."""
    blocks = []
    for section in definition.docstring.parsed if definition.docstring else []:
        match section.kind.value:
            case "text":
                blocks.append(section.value)
            case "parameters":
                rows = [(f"`{entry.name}`", entry.description) for entry in section.value]
                blocks.append(format_table(("parameter", "meaning"), rows))
            case "returns" | "yields" as kind:
                blocks += [f"**{kind.title()}:** {entry.description}" for entry in section.value]
            case "raises":
                for entry in section.value:
                    blocks.append(f"**Raises `{entry.annotation}`:** {entry.description}")
            case "attributes":
                pass
            case kind:
                raise ValueError(f"Unsupported docstring section {kind!r} in {definition.path}.")
    return blocks


def _format_attributes(definition: griffe.Class) -> str:
    rows = []
    for name, description in get_attribute_descriptions(definition).items():
        annotation = definition.attributes[name].annotation
        rows.append((f"`{name}`", f"`{annotation}`" if annotation else "", description))
    return format_table(("attribute", "type", "meaning"), rows)


def _render_axis_letters() -> list[str]:
    """Return the table of axis letters from the docstring that defines them."""
    docstring = _load_package()[_AXIS_LETTERS_MODULE].docstring.value
    (table,) = re.findall(r"(?:^\|.*\n?)+", docstring, re.MULTILINE)
    introduction = (
        "Array types, such as `Float[Array, 'G R C L']`, name their axes with these letters.\n"
        "[Concepts](concepts.md#models) defines rows and packs."
    )
    return [introduction, table.strip()]
