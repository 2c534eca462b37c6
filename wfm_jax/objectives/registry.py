"""The built-in objectives by name, and their default config sections.

Commands that only read a recipe, such as `wfm ingest`, must not pay for importing JAX. The defaults
are therefore parsed from the source of each class, which is never imported. That requires a
built-in objective to have a single base class, and literals as the defaults of its fields.
"""

import ast
import functools
import importlib.util
from pathlib import Path
from typing import Any

OBJECTIVE_CONSTRUCTORS = {
    "masked": "wfm_jax.objectives.masked:Masked",
    "contrastive": "wfm_jax.objectives.contrastive:Contrastive",
    "momentum": "wfm_jax.objectives.momentum:MomentumContrast",
    "morphology": "wfm_jax.objectives.morphology:Morphology",
    "measures": "wfm_jax.objectives.morphology:Measures",
    "cross_modal": "wfm_jax.objectives.cross_modal:CrossModal",
    "jepa": "wfm_jax.objectives.jepa:Jepa",
    "denoising": "wfm_jax.objectives.pretext:Denoising",
    "variability": "wfm_jax.objectives.pretext:Variability",
    "language": "wfm_jax.objectives.language:Language",
    "spectrogram": "wfm_jax.objectives.spectral:Spectrogram",
    "respiration": "wfm_jax.objectives.spectral:Respiration",
    "forecast": "wfm_jax.objectives.forecast:Forecast",
}
"""The constructor path of each value of the config key `objective`."""

_BASE_CLASS_PATH = "wfm_jax.objectives.base:Objective"


def make_config_section(constructor: str) -> dict[str, Any]:
    """Generate the default `objectives.NAME` config section from an objective's dataclass fields.

    Args:
        constructor: The class as `module:Class`, such as a value of `OBJECTIVE_CONSTRUCTORS`.

    Returns:
        A new dictionary of `constructor` and the default of each field, inherited or not. It omits
        the fields of `Objective`, which the trainer sets, and those that the class lists in
        `non_config_fields`.
    """
    defaults: dict[str, Any] = {}
    non_config_fields: tuple[str, ...] = ()
    for class_node in _parse_class_hierarchy(constructor):
        for statement in class_node.body:
            match statement:
                case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                    if name == "non_config_fields":
                        non_config_fields = ast.literal_eval(value)
                    elif not ast.unparse(statement.annotation).startswith("ClassVar"):
                        defaults[name] = ast.literal_eval(value)
    for name in non_config_fields:
        del defaults[name]
    return {"constructor": constructor} | defaults


def _parse_class_hierarchy(class_path: str) -> list[ast.ClassDef]:
    """Return the definitions of the classes from below `Objective` down to `class_path`."""
    if class_path == _BASE_CLASS_PATH:
        return []
    module_name, class_name = class_path.split(":")
    for statement in _parse_module(module_name).body:
        match statement:
            case ast.ImportFrom(names=names) if class_name in (alias.name for alias in names):
                return _parse_class_hierarchy(f"{statement.module}:{class_name}")
            case ast.ClassDef(name=name, bases=[ast.Name(id=base_name)]) if name == class_name:
                return [*_parse_class_hierarchy(f"{module_name}:{base_name}"), statement]
    raise ValueError(f"{class_path} is not a subclass of Objective by single inheritance.")


@functools.cache
def _parse_module(module_name: str) -> ast.Module:
    spec = importlib.util.find_spec(module_name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"Module {module_name} has no source file.", name=module_name)
    return ast.parse(Path(spec.origin).read_bytes())
