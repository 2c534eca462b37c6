"""Everything that exists only because of earlier format versions.

A manifest is migrated in memory each time it is read, and its file is left as it is. A migration
writes explicit values, so the rest of the package never needs to know a manifest's version. The
tables here record past releases, and must not follow later changes to the defaults.
"""

from collections.abc import Callable, Mapping
from typing import Any

type Manifest = dict[str, Any]

_FORMAT_1_ENCODER = "wfm_jax.models.patch_transformer:build"
_FORMAT_1_ENCODER_ARGUMENTS = {
    "constructor": "wfm_jax.models.composed:build",
    "tokenizer": "patch",
    "backbone": "transformer",
    "height": 0,
    "filled": False,
    "cyclic": False,
    "relative": False,
    "kernels": [],
}

_FORMAT_1_MASKING = {
    "hide_chunks": 0.0,
    "hide_future": 0,
    "hide_span": 0,
    "queries_only": False,
    "no_decoder": False,
}
_FORMAT_1_OBJECTIVE_DEFAULTS = {
    "wfm_jax.objectives.masked:Masked": _FORMAT_1_MASKING,
    "wfm_jax.objectives.jepa:Jepa": _FORMAT_1_MASKING | {"sigreg": 0.0},
    "wfm_jax.objectives.contrastive:Contrastive": {"koleo": 0.0},
}
"""The arguments that format 2 added, at the values that reproduce format 1."""

_FORMAT_2_MASK_TOKENS = {"hide_patches": 0.8, "hide_times": 0.5, "hide_channels": 0.5}
_FORMAT_2_OBJECTIVE_DEFAULTS = {
    "wfm_jax.objectives.momentum:MomentumContrast": {"hide_patches": 0.5},
    "wfm_jax.objectives.morphology:Morphology": {"hide_patches": 0.5},
    "wfm_jax.objectives.morphology:Measures": {"hide_patches": 0.5},
    "wfm_jax.objectives.cross_modal:CrossModal": {"hide_patches": 0.5},
    "wfm_jax.objectives.language:Language": {
        "hide_patches": 0.5,
        "length": 128,
        "each_sentence": 0.0,
    },
    "wfm_jax.objectives.spectral:Spectrogram": _FORMAT_2_MASK_TOKENS,
    "wfm_jax.objectives.spectral:Respiration": _FORMAT_2_MASK_TOKENS,
}
"""The class defaults that format 3 changed, at their values up to format 2."""


def migrate_manifest(manifest: Manifest, version: int) -> Manifest:
    """Return `manifest`, which was written in format `version`, in the current format."""
    for source_version, migrate in _MIGRATIONS.items():
        if version <= source_version:
            manifest = migrate(manifest)
    return manifest


def _migrate_from_format_1(manifest: Manifest) -> Manifest:
    manifest = _migrate_format_1_sections(manifest)
    if manifest["format"] == "wfm_jax.run":
        manifest["config"]["inherited_defaults"] = _FORMAT_1_OBJECTIVE_DEFAULTS
    return manifest


def _migrate_format_1_sections(section: Any) -> Any:
    """Rewrite encoders and fine-tuning targets, wherever they are nested in `section`."""
    if not isinstance(section, dict):
        return section
    section = {key: _migrate_format_1_sections(value) for key, value in section.items()}
    if "target" in section and "encoder_params" in section:
        section["targets"] = [section.pop("target")]
    if section.get("constructor") == _FORMAT_1_ENCODER:
        section |= _FORMAT_1_ENCODER_ARGUMENTS
    return section


def _migrate_from_format_2(manifest: Manifest) -> Manifest:
    if manifest["format"] not in ("wfm_jax.run", "wfm_jax.export"):
        return manifest
    config = manifest["config"]
    if "data" in config:
        config["data"] = {"physical": False} | config["data"]
    if "objective" in config:
        # Which class a user's objective extends is unknown until its file is executed.
        earlier_defaults = config.get("inherited_defaults", {})
        config["inherited_defaults"] = earlier_defaults | _FORMAT_2_OBJECTIVE_DEFAULTS
    return {"code": {}} | manifest


_MIGRATIONS: dict[int, Callable[[Manifest], Manifest]] = {
    1: _migrate_from_format_1,
    2: _migrate_from_format_2,
}


def select_inherited_defaults(
    objective_class: type, defaults_by_class: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Return the values in `defaults_by_class` that `objective_class` inherits.

    A field that a subclass declares again keeps the subclass's own default.
    """
    overridden_fields: set[str] = set()
    for base in objective_class.__mro__:
        if defaults := defaults_by_class.get(f"{base.__module__}:{base.__name__}"):
            return {name: defaults[name] for name in defaults if name not in overridden_fields}
        overridden_fields |= vars(base).keys()
    return {}


def encode_validation_settings(
    grid: Mapping[str, Any], section: Mapping[str, Any], objective: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a patch `grid` and an objective's `section` in the form that format 1 hashed.

    Runs pool in a fit only if their validation digests are equal, and a stored digest cannot be
    recomputed without its dataset. So a setting enters the digest only where `objective`, the
    instance built from `section`, departs from what an earlier format implied.
    """
    implied: dict[str, Any] = {"height": 0, "filled": False}
    for defaults in _FORMAT_1_OBJECTIVE_DEFAULTS.values():
        implied |= defaults

    def drop_implied(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in settings.items()
            if key not in implied or value != implied[key]
        }

    earlier_defaults = select_inherited_defaults(type(objective), _FORMAT_2_OBJECTIVE_DEFAULTS)
    changed_defaults = {
        name: getattr(objective, name)
        for name, value in earlier_defaults.items()
        if getattr(objective, name) != value
    }
    encoded_grid = {**grid, "height": grid["height"] - 1}
    return drop_implied(encoded_grid), drop_implied({**changed_defaults, **section})
