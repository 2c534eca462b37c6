"""A fitted risk model on disk, and its table of scores. docs/formats.md describes the files."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Bool, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.locking import check_output_directory
from wfm_jax.core.manifests import has_manifest, read_manifest
from wfm_jax.core.paths import Path, open_atomic
from wfm_jax.data.leakage import (
    find_training_subjects,
    hash_subject_ids,
    read_subject_hashes,
    write_hash_array,
    write_subject_hashes,
)
from wfm_jax.evaluation.feature_source import FeatureSource
from wfm_jax.evaluation.risk.config import RiskManifest
from wfm_jax.evaluation.risk.cross_validation import FoldModel, RiskPredictions
from wfm_jax.training.storage.safetensors_io import read_weights, write_weights

MANIFEST_KIND = "risk"
_ROWS_PER_GROUP = 2**20


def check_risk_directory(output_directory: Path) -> None:
    """Raise InputError unless `output_directory` is new, or was left by an interrupted job."""
    was_interrupted = False
    if has_manifest(output_directory, MANIFEST_KIND):
        was_interrupted = not read_manifest(output_directory, MANIFEST_KIND).get("finished")
    check_output_directory(output_directory, MANIFEST_KIND if was_interrupted else None)


def write_risk_model(
    directory: Path,
    models: Sequence[FoldModel],
    source: FeatureSource,
    training_mask: Bool[np.ndarray, " N"],
) -> None:
    """Write to `directory` the weights of `models`, and hashes of their training subjects.

    `training_mask` marks those subjects among the rows of `source`.
    """
    write_weights(directory, {str(index): model.weights for index, model in enumerate(models)})
    if dataset := source.source_dataset:
        held_out_subjects = np.flatnonzero(~training_mask)
        write_subject_hashes(directory, dataset, held_out_subjects, np.zeros(0, np.uint64))
    else:
        hashes = hash_subject_ids(source.labels.index)[training_mask]
        write_hash_array(directory, hashes)


def read_risk_model(directory: Path) -> tuple[RiskManifest, list[FoldModel]]:
    """Return the manifest and each fold's model in `directory`.

    Raises:
        InputError: If `directory` holds no fitted model, or its manifest is invalid.
    """
    content = read_manifest(directory, MANIFEST_KIND)
    if not content.get("views"):
        raise InputError(
            f"{directory} holds no fitted model. Name the --out of a `wfm risk` that fitted one."
        )
    fields = {key: value for key, value in content.items() if key in RiskManifest.model_fields}
    manifest = RiskManifest.parse(fields, directory / f"{MANIFEST_KIND}.json")
    weights = read_weights(directory)
    views = manifest.views or []
    return manifest, [FoldModel(view, weights[str(index)]) for index, view in enumerate(views)]


def find_fitted_subjects(directory: Path, source: FeatureSource) -> Bool[np.ndarray, " N"]:
    """Return whether the model in `directory` was fitted on each subject of `source`."""
    if dataset := source.source_dataset:
        return find_training_subjects(directory, dataset)
    return np.isin(hash_subject_ids(source.labels.index), read_subject_hashes(directory))


def write_scores(
    path: Path,
    predictions: RiskPredictions,
    subject_ids: Sequence[str],
    seen: Bool[np.ndarray, " N"],
    manifest: RiskManifest,
) -> None:
    """Write a Parquet table with a row for each scored subject and outcome.

    Args:
        path: The file to write.
        predictions: The scores and risks of all subjects.
        subject_ids: The id of each subject.
        seen: Whether each subject was seen in training.
        manifest: The model's manifest. Outcomes that had too few events get NaN.
    """
    outcome_count = len(manifest.outcomes)
    id_array = pa.array(subject_ids)

    def flatten_scores(values: np.ndarray) -> np.ndarray:
        return np.where(manifest.enough, values, np.nan).ravel()

    def make_table(subjects: Int[np.ndarray, " n"]) -> pa.Table:
        row_numbers = np.arange(len(subjects) * outcome_count, dtype=np.int32)
        subject_index, outcome_index = np.divmod(row_numbers, outcome_count)
        columns = {
            "subject": pa.DictionaryArray.from_arrays(subject_index, id_array.take(subjects)),
            "outcome": pa.DictionaryArray.from_arrays(outcome_index, pa.array(manifest.outcomes)),
            "seen": seen[subjects][subject_index],
            "score": flatten_scores(predictions.scores["model"][subjects]),
            "linear_score": flatten_scores(predictions.scores["linear"][subjects]),
        }
        for index, horizon in enumerate(manifest.horizons):
            columns[f"risk_{horizon:g}"] = flatten_scores(predictions.risks[subjects, :, index])
        return pa.table(columns)

    scored_subjects = np.flatnonzero(predictions.scored_mask)
    schema = make_table(scored_subjects[:1]).schema
    group_count = math.ceil(len(scored_subjects) * outcome_count / _ROWS_PER_GROUP)
    with (
        open_atomic(path) as file,
        pq.ParquetWriter(file, schema, use_dictionary=["subject", "outcome"]) as writer,
    ):
        for subjects in np.array_split(scored_subjects, group_count):
            writer.write_table(make_table(subjects))
