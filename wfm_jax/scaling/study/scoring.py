"""Linear-probe scores of a study's runs, cached in each run's directory."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

import jax
import numpy as np

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.hashing import compute_digest, hash_values
from wfm_jax.core.names import normalize_name
from wfm_jax.core.paths import Path, to_path, write_atomic
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.probe.cross_validation import (
    Predictions,
    ProbeConfig,
    check_scorable,
    cross_validate_probes,
    get_bootstrap_count,
)
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.evaluation.targets import Target, group_targets_by_level
from wfm_jax.training.run import Run
from wfm_jax.training.storage.checkpoints import list_saved_steps

_FINGERPRINT_PREFIX_LENGTH = 6


class ProbeScore(TypedDict):
    """One run's score on one target, as it is cached.

    Attributes:
        metric: The name of the metric.
        people: The number of scored subjects.
        model: The score of the trained encoder, followed by its bootstrap replicates.
        untrained: The same for the encoder at its initial weights.
    """

    metric: str
    people: int
    model: list[float]
    untrained: list[float]


type ScoresByColumn = dict[str, ProbeScore]


@dataclass(frozen=True)
class ProbeEvaluation:
    """Probe targets that are scored from the same embeddings.

    Attributes:
        dataset: The dataset to embed.
        targets: The targets, by the name of their column in `runs.csv`.
        per_segment: Whether a row is a segment instead of a subject.
    """

    dataset: Dataset
    targets: dict[str, Target]
    per_segment: bool = False

    def make_features(self, run: Run) -> RunFeatures:
        """Return the features that `run` gives the dataset."""
        return RunFeatures([[run]], self.dataset, self.per_segment)

    def make_cohort(self) -> Cohort:
        """Return the cohort of all subjects, with one row per row of the targets."""
        cohort = Cohort.from_duplicates(DuplicateSubjects.from_dataset(self.dataset))
        if not self.per_segment:
            return cohort
        return cohort.select_rows(self.dataset.get_subject_indices(np.arange(len(self.dataset))))

    def compute_cache_key(self) -> str:
        """Return a digest of the dataset, its folds and the targets' labels."""
        folds = self.dataset.subjects["fold"].tolist()
        labels = {name: hash_values(target.masked_values) for name, target in self.targets.items()}
        return compute_digest(self.dataset.fingerprint, folds, labels)


def make_evaluations(entries: Sequence[str], default_path: Path) -> list[ProbeEvaluation]:
    """Resolve a study's `eval` entries.

    Args:
        entries: Each is `DATASET:TARGET`, or a target of the dataset at `default_path`.
        default_path: The path of the training dataset.

    Returns:
        One evaluation per dataset and kind of row. The columns of any other dataset than the
        default are prefixed with its name.

    Raises:
        InputError: If two targets would have the same column name.
    """
    names_by_path: dict[Path, list[str]] = defaultdict(list)
    for entry in entries:
        path_text, _, target_name = entry.rpartition(":")
        names_by_path[to_path(path_text) if path_text else default_path].append(target_name)
    dataset_names = [normalize_name(path.name) for path in names_by_path]

    evaluations = []
    for path, target_names in names_by_path.items():
        dataset = Dataset(path)
        if path == default_path:
            prefix = ""
        elif dataset_names.count(normalize_name(path.name)) > 1:
            prefix = f"{path.name}_{dataset.fingerprint[:_FINGERPRINT_PREFIX_LENGTH]}_"
        else:
            prefix = f"{path.name}_"
        for per_segment, targets in group_targets_by_level(dataset, target_names).items():
            targets_by_column = {
                normalize_name(f"{prefix}{target.name}_{target.primary_metric}"): target
                for target in targets
            }
            if len(targets_by_column) < len(targets):
                raise InputError(
                    f"{path}: two of {format_list(target_names)} would share a column of "
                    "runs.csv. Rename one."
                )
            evaluations.append(ProbeEvaluation(dataset, targets_by_column, per_segment))
    return evaluations


class RunScorer:
    """Scores runs, and their untrained encoders, on each of `evaluations`."""

    def __init__(self, evaluations: Sequence[ProbeEvaluation]) -> None:
        self.evaluations = evaluations
        self._untrained_scores: dict[str, list[list[float]]] = {}

    def check_enough_subjects(self, training_fingerprint: str, holdouts: set[int]) -> None:
        """Raise InputError, before any training, if a target will have too few subjects to score.

        Args:
            training_fingerprint: Identifies the training dataset, in which only a run's held-out
                fold can be scored.
            holdouts: The folds that the runs hold out.
        """
        for evaluation in self.evaluations:
            cohort = evaluation.make_cohort()
            is_external = evaluation.dataset.fingerprint != training_fingerprint
            for holdout in holdouts:
                scored_cohort = replace(cohort, scorable=(cohort.fold == holdout) | is_external)
                for target in evaluation.targets.values():
                    check_scorable(target, scored_cohort)

    def score_run(self, run_directory: Path) -> ScoresByColumn:
        """Return the scores of the finished run in `run_directory`, from its cache if possible."""
        run = Run(run_directory, require_finished=True)
        all_scores: ScoresByColumn = {}
        for evaluation in self.evaluations:
            evaluation_key = evaluation.compute_cache_key()
            cache_key = compute_digest(evaluation_key, list_saved_steps(run_directory)[-1])
            cache_path = run_directory / f"scores-{cache_key}.json"
            if cache_path.exists():
                scores = json.loads(cache_path.read_text())
            else:
                scores = self._compute_scores(run, evaluation, evaluation_key)
                if jax.process_index() == 0:
                    write_atomic(cache_path, json.dumps(scores))
            all_scores |= scores
        return all_scores

    def _compute_scores(
        self, run: Run, evaluation: ProbeEvaluation, evaluation_key: str
    ) -> ScoresByColumn:
        features = evaluation.make_features(run)
        targets = list(evaluation.targets.values())
        config = ProbeConfig(bootstrap_count=get_bootstrap_count(targets))
        trained_features = features.trained_features
        cohort = features.embedded_cohort
        trained = cross_validate_probes(trained_features, targets, cohort, config)

        # Runs with the same initial weights, inputs and scored subjects have the same baseline.
        initialization = {"model": run.config.model.to_json(), "seed": run.config.seed}
        baseline_key = compute_digest(
            evaluation_key, initialization, run.manifest.inputs, hash_values(cohort.scorable)
        )
        if baseline_key not in self._untrained_scores:
            untrained_features = features.compute_untrained_features()
            untrained = cross_validate_probes(untrained_features, targets, cohort, config)
            self._untrained_scores[baseline_key] = list(map(_compute_replicates, untrained))
        return {
            column: ProbeScore(
                metric=predictions.target.primary_metric,
                people=predictions.count_subjects(),
                model=_compute_replicates(predictions),
                untrained=untrained_replicates,
            )
            for column, predictions, untrained_replicates in zip(
                evaluation.targets, trained, self._untrained_scores[baseline_key], strict=True
            )
        }

    def compute_selection_criterion(self, run_directory: Path) -> float:
        """Score the run in `run_directory` on the first target, signed so that lower is better.

        It uses only subjects seen in pretraining, so selecting on it does not bias the study's
        scores, which use the others.
        """
        evaluation = self.evaluations[0]
        features = evaluation.make_features(Run(run_directory, require_finished=True))
        target = next(iter(evaluation.targets.values()))
        cohort = features.embedded_cohort
        is_seen = ~cohort.scorable
        seen_cohort = replace(cohort, usable=cohort.usable & is_seen, scorable=is_seen)
        (predictions,) = cross_validate_probes(
            features.trained_features, [target], seen_cohort, ProbeConfig(bootstrap_count=0)
        )
        score = _compute_replicates(predictions)[0]
        return -score if target.classes else score


def _compute_replicates(predictions: Predictions) -> list[float]:
    """Return the primary metric of `predictions`, followed by its bootstrap replicates."""
    return predictions.compute_scores()[predictions.target.primary_metric].tolist()
