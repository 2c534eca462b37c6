"""Linear probes during pretraining.

They use only the run's training and validation subjects, so held-out subjects stay unseen.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from wfm_jax.core.names import normalize_name
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.samplers import SegmentSubset
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.probe.cross_validation import (
    ProbeConfig,
    check_scorable,
    cross_validate_probes,
)
from wfm_jax.evaluation.targets import Target, group_targets_by_level
from wfm_jax.inference.embedder import Embedder, compute_subject_means
from wfm_jax.training.setup import TrainingSetup
from wfm_jax.training.train_step import TrainState

_MAX_SUBJECTS = 1000
_SEGMENTS_PER_SUBJECT = 4


def make_online_probe(
    setup: TrainingSetup, label_names: Sequence[str]
) -> Callable[[TrainState], dict[str, float]]:
    """Build the function that probes the encoder at each evaluation of a run.

    Args:
        setup: The run's config, dataset and subject split.
        label_names: The labels to predict.

    Returns:
        A function from a train state to a metric `probe_LABEL_METRIC` for each label.

    Raises:
        InputError: If a label is unknown, or too few of the run's subjects have it.
    """
    cohort = Cohort.from_duplicates(DuplicateSubjects.from_dataset(setup.dataset))
    probes = [
        _make_level_probe(setup, cohort, targets, per_segment)
        for per_segment, targets in group_targets_by_level(setup.dataset, label_names).items()
    ]

    def compute_probe_metrics(state: TrainState) -> dict[str, float]:
        variables = {"params": state["params"], **state["buffers"]}
        embedder = Embedder.from_variables(setup.config, setup.inputs, variables)
        return {name: score for probe in probes for name, score in probe(embedder).items()}

    return compute_probe_metrics


def _make_level_probe(
    setup: TrainingSetup, full_cohort: Cohort, targets: list[Target], per_segment: bool
) -> Callable[[Embedder], dict[str, float]]:
    """Return a function that scores `targets`, all per segment or all per subject."""
    dataset = setup.dataset
    subjects = np.r_[setup.split.validation, setup.split.training][:_MAX_SUBJECTS]
    if per_segment:
        labeled = np.flatnonzero(np.any([target.label_mask for target in targets], 0))
        labeled = labeled[np.isin(dataset.get_subject_indices(labeled), subjects)]
        shuffled = np.random.default_rng(0).permutation(labeled)
        segment_indices = np.sort(shuffled[: _MAX_SUBJECTS * _SEGMENTS_PER_SUBJECT])
        label_rows = segment_indices
        cohort = full_cohort.select_rows(dataset.get_subject_indices(segment_indices))
    else:
        subset = SegmentSubset.from_subjects(dataset.subjects, subjects, _SEGMENTS_PER_SUBJECT)
        segment_indices = subset.get_segment_indices(np.arange(len(subset))).ravel()
        label_rows = subjects
        cohort = full_cohort.select_rows(subjects)
    targets = [target.select_rows(label_rows) for target in targets]
    for target in targets:
        check_scorable(target, cohort)

    def score_embedder(embedder: Embedder) -> dict[str, float]:
        chunks = embedder.iterate_embeddings(setup.data.signal, segment_indices)
        if per_segment:
            features = np.concatenate([embeddings for _, embeddings in chunks])
        else:
            features = compute_subject_means(dataset, chunks)[subjects]
        embedded_cohort = replace(cohort, usable=np.isfinite(features).all(1))
        config = ProbeConfig(bootstrap_count=0)
        metrics = {}
        for predictions in cross_validate_probes(features, targets, embedded_cohort, config):
            metric = predictions.target.primary_metric
            name = normalize_name(f"probe_{predictions.target.name}_{metric}")
            metrics[name] = float(predictions.compute_scores()[metric][0])
        return metrics

    return score_embedder
