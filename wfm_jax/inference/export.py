"""Export of a run: its weights, manifest and model card, without any subject data."""

from collections.abc import Callable
from typing import Any

from wfm_jax.core.locking import check_output_directory
from wfm_jax.core.manifests import write_manifest
from wfm_jax.core.paths import Path, write_atomic
from wfm_jax.core.schema import ComponentConfig, RunConfig, TrainConfig
from wfm_jax.inference.export_manifest import ExportManifest, TrainingSummary
from wfm_jax.objectives.base import Tree
from wfm_jax.training.build import resolve_objective_section
from wfm_jax.training.run import Run
from wfm_jax.training.storage.safetensors_io import write_weights

_EXPORTED_METADATA_KEYS = ("encoder_params", "imported", "earlier")


def export_run(
    run: Run, output_directory: Path, render_model_card: Callable[[dict[str, Any]], str]
) -> dict[str, Any]:
    """Write the export of a run.

    Args:
        run: The run to export.
        output_directory: A new or empty directory.
        render_model_card: Returns the text of `README.md` for the JSON form of the manifest.

    Returns:
        The path under `export`, and the number of encoder parameters under `params`.
    """
    check_output_directory(output_directory)
    variables = _select_variables(run)
    manifest = _make_manifest(run)
    content = manifest.to_json()
    write_weights(output_directory, variables)
    write_atomic(output_directory / "README.md", render_model_card(content))
    write_manifest(output_directory, "export", content)
    return {"export": str(output_directory), "params": manifest.training.encoder_params}


def _select_variables(run: Run) -> Tree:
    """Return every layer of a language model. Otherwise, the encoder and any fine-tuned head."""
    variables = run.load_variables()
    if run.functions.objective.reads_text:
        return variables
    modules = ("encoder", "head") if run.manifest.metadata.targets else ("encoder",)
    return {
        collection: {module: tree[module] for module in modules if module in tree}
        for collection, tree in variables.items()
    }


def _select_config(run: Run) -> RunConfig:
    """Return the sections of the stored config that build the exported layers."""
    stored = run.manifest.config
    config = RunConfig(model=stored.model, train=TrainConfig(dtype=stored.train.dtype))
    if not run.functions.objective.reads_text:
        return config
    section = ComponentConfig.parse(
        resolve_objective_section(run.config) | stored.objective_section.to_json()
    )
    language = {"objective": "language", "objectives": {"language": section}, "words": stored.words}
    return config.model_copy(update=language)


def _make_manifest(run: Run) -> ExportManifest:
    config = _select_config(run)
    metadata = run.manifest.metadata.to_json()
    training = run.describe_stage()
    training["versions"] = run.manifest.provenance.versions
    training |= {key: metadata[key] for key in _EXPORTED_METADATA_KEYS if key in metadata}
    modules = {path.rpartition(":")[0] for path in config.constructor_paths}
    source_digests = run.manifest.code
    return ExportManifest(
        config=config,
        inputs=run.inputs,
        training=TrainingSummary.parse(training, run.path),
        code={module: digest for module, digest in source_digests.items() if module in modules},
    )
