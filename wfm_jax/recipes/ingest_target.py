"""The segments that a recipe, a run or an export takes, which `ingest` and `simulate` produce."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from wfm_jax.core.config import override_config
from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.ingest.run import read_model_manifest
from wfm_jax.inference.export_manifest import read_export_manifest
from wfm_jax.recipes import load_recipe
from wfm_jax.signals.preprocessing import Preprocessing


class IngestTarget(NamedTuple):
    """What a dataset must match to serve a model."""

    preprocessing: Preprocessing
    objective: str | None
    """The name of the objective, unless the target is an export."""
    summed_channels: list[str] | None
    """The channels that a trained model takes as counts. None for a recipe."""


def load_ingest_target(recipe: PathLike, overrides: Mapping[str, Any] | None) -> IngestTarget:
    """Return the target of `recipe` with `overrides` applied. It may also be a run or an export."""
    if has_manifest(to_path(recipe), "export"):
        read_export_manifest(to_path(recipe))  # Raises InputError if a field is invalid.
    if manifest := read_model_manifest(recipe):
        config = override_config(manifest["config"], overrides)
        summed_channels = manifest["inputs"]["summed"]
    else:
        config = load_recipe(recipe, overrides)
        summed_channels = None
    preprocessing = Preprocessing(**config["segments"])
    return IngestTarget(preprocessing, config.get("objective"), summed_channels)
