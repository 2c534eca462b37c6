"""Loading of runs and exports for inference, and the check that they name no untrusted code."""

from wfm_jax.core.errors import InputError
from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.inference.export_manifest import ExportManifest, read_export_manifest
from wfm_jax.inference.model import Model
from wfm_jax.objectives.base import Tree
from wfm_jax.objectives.registry import OBJECTIVE_CONSTRUCTORS
from wfm_jax.objectives.supervised import SUPERVISED_CONSTRUCTOR
from wfm_jax.training.run import Run
from wfm_jax.training.storage.code_snapshots import resolve_code_snapshots
from wfm_jax.training.storage.safetensors_io import read_weights

# An allowlist, not a test of the `wfm_jax.` prefix: a config can call any function that it names.
BUILTIN_CONSTRUCTORS = frozenset(
    {
        "wfm_jax.models.composed:build",
        "wfm_jax.models.mbconv:build",
        "wfm_jax.models.resnet:build",
        *OBJECTIVE_CONSTRUCTORS.values(),
        SUPERVISED_CONSTRUCTOR,
    }
)
"""The constructors that a stored config may name without `trust`."""


def load_model(directory: Path, trust: bool) -> Model:
    """Load the run or export in `directory`. Unless `trust`, it may name only built-in code."""
    if has_manifest(directory, "run") or has_manifest(directory, "folds"):
        run = Run(directory)
        if not trust:
            _check_builtin_constructors(run.manifest.config, directory)
        return Model(run.config, run.inputs, run.load_variables())
    manifest = read_export_manifest(directory)
    config, variables = load_export(directory, manifest, trust)
    return Model(config, manifest.inputs, variables)


def load_export(directory: Path, manifest: ExportManifest, trust: bool) -> tuple[RunConfig, Tree]:
    """Return the buildable config and the variables of the export in `directory`.

    Raises:
        InputError: If `manifest` names code from outside wfm_jax, and `trust` is false.
    """
    if not trust:
        _check_builtin_constructors(manifest.config, directory)
    config = resolve_code_snapshots(manifest.config, directory, manifest.code)
    return config, read_weights(directory)


def _check_builtin_constructors(config: RunConfig, directory: Path) -> None:
    if external := config.constructor_paths - BUILTIN_CONSTRUCTORS:
        raise InputError(
            f"{directory} names code from outside wfm_jax: {min(external)}. If you trust that "
            "code, pass trust=True."
        )
