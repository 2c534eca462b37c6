"""The config and the training setup of a supervised run that starts from a pretrained one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import compute_digest, hash_values
from wfm_jax.core.schema import ComponentConfig, DataConfig, RunConfig
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.leakage import read_subject_hashes
from wfm_jax.data.samplers import BatchIndices
from wfm_jax.data.splits import SubjectSplit, split_subjects
from wfm_jax.evaluation.targets import Target
from wfm_jax.objectives.base import get_encoder_variables
from wfm_jax.objectives.supervised import SUPERVISED_CONSTRUCTOR
from wfm_jax.training.devices.sharding import DATA_PARALLEL
from wfm_jax.training.initial_weights import InitialWeights
from wfm_jax.training.run import Run
from wfm_jax.training.setup import TrainingSetup, prepare_training
from wfm_jax.training.storage.checkpoints import compute_state_digest

_TRAIN_OVERRIDES = {
    "steps": 2000,
    "tokens": 0.0,
    "passes": 0.0,
    "flops": 0.0,
    "warmup": 30,
    "eval_every": 100,
    "patience": 4,
    "rate_rules": ["^encoder/=0.3"],
}
_DATA_OVERRIDES = {"people": 0, "hours": 0.0, "paired": "", "paired_run": ""}
_PATCH_DROPOUT_FRACTION = 0.25


def make_supervised_config(parent: Run, targets: Sequence[Target]) -> RunConfig:
    """Return the config of `parent`, with a supervised objective that predicts `targets`."""
    # One code for each output: the index of its target, then `c` for a class or `n` for a number.
    task_codes = []
    for index, target in enumerate(targets):
        code = f"{index}c" if target.classes else f"{index}n"
        task_codes += [code] * target.y.shape[1]
    objective = {
        "constructor": SUPERVISED_CONSTRUCTOR,
        "hide_patches": _PATCH_DROPOUT_FRACTION,
        "outputs": len(task_codes),
        "logistic": all(target.classes for target in targets),
    }
    if len(targets) > 1:
        objective["tasks"] = " ".join(task_codes)
    replaced_sections = {
        "objective": "supervised",
        "objectives": {"supervised": ComponentConfig.parse(objective)},
        "mesh": DATA_PARALLEL,
        "partner": None,
        "inherited_defaults": None,
    }
    config = parent.config.model_copy(update=replaced_sections)
    return config.apply_overrides({"data": _DATA_OVERRIDES, "train": _TRAIN_OVERRIDES})


def prepare_finetuning(
    config: RunConfig,
    dataset: Dataset,
    parent: Run,
    targets: Sequence[Target],
    per_segment: bool,
    scratch: bool,
) -> TrainingSetup:
    """Assemble a supervised run on the labeled subjects outside the held-out fold.

    Args:
        config: A config from `make_supervised_config`.
        dataset: The labeled dataset.
        parent: The pretrained run, which gives the input spec and the encoder's weights.
        targets: The labels to predict.
        per_segment: Whether each target has a row per segment, instead of per subject.
        scratch: Whether to start from the initial weights of `parent`, instead of its trained ones.
    """
    if scratch:  # There are no pretrained weights to protect with a lower learning rate.
        config = config.apply_overrides({"train.rate_rules": []})
    label_rows = np.arange(len(targets[0].label_mask))
    row_subjects = dataset.get_subject_indices(label_rows) if per_segment else label_rows
    has_label = np.any([target.label_mask for target in targets], 0)
    split = _split_labeled_subjects(dataset, np.unique(row_subjects[has_label]), config.data)
    setup = prepare_training(config, dataset, split=split, inputs=parent.inputs)

    training_mask = np.isin(row_subjects, split.training)
    heads = [_describe_head(target, training_mask) for target in targets]
    columns = [
        (target.masked_values - head["centre"]) / head["scale"]
        for target, head in zip(targets, heads, strict=True)
    ]
    standardized_labels = np.hstack(columns).astype(np.float32)

    def read_labels(indices: BatchIndices) -> np.ndarray:
        rows = indices.segment_indices
        return standardized_labels[rows if per_segment else dataset.get_subject_indices(rows)]

    weights = _load_encoder_weights(parent, scratch)
    label_hash = hash_values(np.hstack([target.masked_values for target in targets]))
    earlier_stages = parent.manifest.metadata.earlier or []
    return replace(
        setup,
        feature_readers={**setup.feature_readers, "targets": read_labels},
        initial_weights=weights,
        extra_metadata={
            "earlier": [] if scratch else [*earlier_stages, parent.describe_stage()],
            "start": compute_digest(compute_state_digest(weights.variables), label_hash),
            "targets": heads,
        },
    )


def _split_labeled_subjects(
    dataset: Dataset, labeled_subjects: Int[np.ndarray, " n"], data: DataConfig
) -> SubjectSplit:
    """Split only `labeled_subjects`. All others count as held out."""
    subjects = dataset.subjects.assign(fold=DuplicateSubjects.from_dataset(dataset).fold)
    split = split_subjects(
        subjects.iloc[labeled_subjects], data.holdout, data.validation_share, dataset.path
    )
    training = labeled_subjects[split.training]
    validation = labeled_subjects[split.validation]
    held_out = np.setdiff1d(np.arange(len(subjects)), [*training, *validation])
    return SubjectSplit(training, validation, held_out)


def _describe_head(target: Target, training_mask: np.ndarray) -> dict[str, Any]:
    """Return the manifest entry of `target`, with the statistics that standardize it."""
    values = target.y[target.label_mask & training_mask]
    if not len(values):
        raise InputError(f"No training subject has a label for '{target.name}'.")
    center = 0.0 if target.classes else float(values.mean())
    scale = 1.0 if target.classes else float(values.std() or 1.0)
    return {"name": target.name, "classes": target.classes, "centre": center, "scale": scale}


def _load_encoder_weights(parent: Run, scratch: bool) -> InitialWeights:
    variables = jax.device_get(get_encoder_variables(parent.load_variables(trained=not scratch)))
    if scratch:
        return InitialWeights("encoder", variables, np.zeros(0, np.uint64), imported_from=None)
    return InitialWeights("encoder", variables, read_subject_hashes(parent.path), parent.imported)
