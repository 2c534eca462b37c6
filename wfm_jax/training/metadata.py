"""Describe a prepared run in its manifest: sizes, and the digests that identify its data."""

from dataclasses import asdict

from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.migrations import encode_validation_settings
from wfm_jax.objectives.features import get_batch_features
from wfm_jax.training.build import build_optimizer
from wfm_jax.training.data_selection import compute_split_digest
from wfm_jax.training.flops import get_weight_shapes
from wfm_jax.training.manifest import DatasetIdentity, RunManifest, RunMetadata, get_provenance
from wfm_jax.training.setup import TrainingSetup
from wfm_jax.training.storage.code_snapshots import compute_source_digests
from wfm_jax.training.token_statistics import count_unique_tokens
from wfm_jax.training.train_step import count_params


def make_run_manifest(setup: TrainingSetup) -> RunManifest:
    """Return the manifest of the run that `setup` describes."""
    dataset = setup.dataset
    return RunManifest(
        config=setup.config,
        steps=setup.schedule.steps,
        inputs=asdict(setup.inputs),
        dataset=DatasetIdentity(fingerprint=dataset.fingerprint, simulated=dataset.simulated),
        facts=compute_metadata(setup),
        code=compute_source_digests(setup.user_sources),
        provenance=get_provenance(setup.mesh, str(dataset.path)),
    )


def compute_metadata(setup: TrainingSetup) -> RunMetadata:
    """Return the parameter counts, data sizes and digests of `setup`."""
    param_shapes, _, _ = get_weight_shapes(setup.objective)
    # Raises if a rule matches no parameter, so that a study fails before any run starts.
    build_optimizer(setup.config.train).get_lr_multipliers(param_shapes)

    segments = setup.data.train_segments
    subject_count = len(segments.segment_counts)
    total_hours = len(segments) * setup.dataset.preprocessing.seconds / 3600
    metadata = RunMetadata(
        params=count_params(param_shapes),
        encoder_params=count_params(param_shapes["encoder"]),
        loss_compares=setup.objective.loss_compares,
        imported=setup.initial_weights.imported_from if setup.initial_weights else None,
        people=subject_count,
        hours_per_person=total_hours / subject_count,
        segments=len(segments),
        unique_tokens=count_unique_tokens(
            setup.objective.encoder.grid, setup.data.signal, segments
        ),
        split=compute_split_digest(setup.dataset, setup.split),
        validation=_compute_validation_digest(setup),
        start=_compute_features_digest(setup),
    )
    return metadata.model_copy(update=setup.extra_metadata)


def _compute_validation_digest(setup: TrainingSetup) -> str:
    grid_settings, objective_settings = encode_validation_settings(
        asdict(setup.objective.encoder.grid),
        setup.config.objective_section.to_json(),
        setup.objective,
    )
    return compute_digest(
        setup.dataset.fingerprint,
        setup.validation_indices.segment_indices.tolist(),
        asdict(setup.inputs.normalisation),
        grid_settings,
        objective_settings,
    )


def _compute_features_digest(setup: TrainingSetup) -> str | None:
    digests = (each.compute_digest(setup.data) for each in get_batch_features(setup.objective))
    return " ".join(filter(None, digests)) or None
