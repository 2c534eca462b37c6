"""Out-of-fold predictions of linear heads on frozen features, with folds grouped by subject."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.evaluation import metrics
from wfm_jax.evaluation.bootstrap import DEFAULT_BOOTSTRAP_COUNT, draw_multinomial_weights
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.probe import papagei
from wfm_jax.evaluation.probe.linear_models import CrossValidatedLinearModel, split_training_fold
from wfm_jax.evaluation.targets import Target

MIN_SCORED_SUBJECTS = 5
MIN_SUBJECTS_PER_CLASS = 3
_MIN_BOOTSTRAP_COUNT = 100
_MAX_OUTPUT_VALUES = 2**24  # Of one target, over all resamples and repeats.
_FEW_SHOT_MIN_SD_FRACTION = 0.5
_NEARLY_CONSTANT_SD_FRACTION = 0.05

type FoldFeatures = Float[np.ndarray, "N D"] | Mapping[int, Float[np.ndarray, "N D"]]
"""The features of all rows: one array, or an array for each fold that has its own encoder."""


@dataclass(frozen=True)
class ProbeConfig:
    """How heads are fitted and resampled.

    Attributes:
        bootstrap_count: The number of bootstrap resamples.
        components: The number of principal components of the training rows to keep. 0 keeps all.
        shots: The number of training subjects, per class for classification. 0 uses all.
        seed: The seed that samples those subjects.
        repeats: The number of new fold assignments to average over. 0 uses the cohort's folds.
        papagei: Whether to use the protocol of the PaPaGei paper instead.
    """

    bootstrap_count: int = DEFAULT_BOOTSTRAP_COUNT
    components: int = 0
    shots: int = 0
    seed: int = 0
    repeats: int = 0
    papagei: bool = False


def get_bootstrap_count(targets: Sequence[Target], repeats: int = 0) -> int:
    """Return the default bootstrap count, or less if the outputs would not fit in memory.

    The size of the outputs follows from the largest of `targets` and the number of `repeats`.
    """
    values_per_resample = max(target.y.size for target in targets) * max(1, repeats)
    affordable_count = _MAX_OUTPUT_VALUES // values_per_resample
    return int(np.clip(affordable_count, _MIN_BOOTSTRAP_COUNT, DEFAULT_BOOTSTRAP_COUNT))


@dataclass(frozen=True)
class Predictions:
    """Out-of-fold predictions of one target. Axis W has the original fit, then each resample.

    A `row_mask` argument restricts a method to some of the cohort's N rows.

    Attributes:
        target: The target, for all rows of `cohort`.
        rows: The indices of the n scored rows.
        cohort: All rows.
        outputs: The predicted values or logits.
        weights: The bootstrap weights.
        repeats: Predictions under other fold assignments. Scores are averaged over all of them.
        use_percentiles: Whether intervals are bootstrap percentiles, which have no correction for
            small samples.
    """

    target: Target
    rows: Int[np.ndarray, " n"]
    cohort: Cohort
    outputs: Float[np.ndarray, "n K W"]
    weights: Float[np.ndarray, "n W"]
    repeats: tuple[Predictions, ...] = ()
    use_percentiles: bool = False

    def compute_scores(
        self, row_mask: Bool[np.ndarray, " N"] | None = None
    ) -> dict[str, Float[np.ndarray, " W"]]:
        """Return the bootstrap replicates of each metric within `row_mask`, by its name."""
        repeat_scores = [repeat._compute_metrics(row_mask) for repeat in (self, *self.repeats)]
        return {
            metric: metrics.compute_nan_mean(np.array([scores[metric] for scores in repeat_scores]))
            for metric in repeat_scores[0]
        }

    def get_scored_mask(self, row_mask: np.ndarray | None = None) -> Bool[np.ndarray, " N"]:
        """Return whether each row of the cohort is scored and within `row_mask`."""
        scored_mask = np.zeros(len(self.cohort.subject_index), bool)
        scored_mask[self.rows] = True
        return scored_mask if row_mask is None else scored_mask & row_mask

    def count_subjects(self, row_mask: np.ndarray | None = None) -> int:
        """Return the number of scored subjects within `row_mask`."""
        return self.cohort.count_subjects(self.get_scored_mask(row_mask))

    def count_effective_subjects(self, row_mask: np.ndarray | None = None) -> int:
        """Return the count within `row_mask` that sets an interval's degrees of freedom.

        It is that of the rarest class for classification, and that of all subjects for regression.
        """
        counts = count_subjects_by_class(self.target, self.cohort, self.get_scored_mask(row_mask))
        return min(counts.values(), default=self.count_subjects(row_mask))

    @property
    def is_nearly_constant(self) -> bool:
        """Whether the predictions' SD within every fold is below 5% of the target's."""
        predicted = self.outputs[..., 0]
        if self.target.classes:
            predicted = expit(predicted)
        fold = self.cohort.fold[self.rows]
        predicted_sd = max(predicted[fold == fold_id].std(0).max() for fold_id in np.unique(fold))
        target_sd = self.target.y[self.rows].std(0).max()
        return bool(predicted_sd < _NEARLY_CONSTANT_SD_FRACTION * target_sd)

    def _compute_metrics(self, row_mask: np.ndarray | None) -> dict[str, np.ndarray]:
        selected = slice(None) if row_mask is None else row_mask[self.rows]
        rows = self.rows[selected]
        y = self.target.y[rows]
        outputs = self.outputs[selected]
        weights = self.weights[selected]
        if self.target.classes:
            fold = self.cohort.fold[rows]
            return metrics.compute_classification_metrics(y, outputs, weights, fold)
        return metrics.compute_regression_metrics(y, outputs, weights)


def count_subjects_by_class(
    target: Target, cohort: Cohort, row_mask: Bool[np.ndarray, " N"]
) -> dict[str, int]:
    """Return how many subjects of `cohort` have each class of `target` within `row_mask`."""
    return {
        name: cohort.count_subjects(row_mask & class_mask)
        for name, class_mask in zip(target.classes, target.class_masks, strict=True)
    }


def get_skip_reason(target: Target, cohort: Cohort) -> str | None:
    """Return why `target` cannot be scored on `cohort`, or None if it can."""
    if len(target.classes) == 1 or not target.label_mask.any():
        return (
            f"'{target.name}' has the same value for all subjects, or none. Choose another target."
        )
    labeled_mask = target.label_mask & cohort.usable
    scored_mask = labeled_mask & cohort.scorable
    scored_count = cohort.count_subjects(scored_mask)
    fold_count = len(np.unique(cohort.fold[labeled_mask]))
    remedy = "Add subjects, or pretrain with `--holdout each` so that all of them can be scored."
    if scored_count < MIN_SCORED_SUBJECTS or fold_count < 2:
        return (
            f"Too few subjects to score '{target.name}': {cohort.count_subjects(labeled_mask)} "
            f"have a label, in {fold_count} folds, and {scored_count} of them were not seen in "
            f"pretraining. At least {MIN_SCORED_SUBJECTS} unseen subjects and 2 folds are needed. "
            f"{remedy}"
        )
    class_counts = count_subjects_by_class(target, cohort, scored_mask)
    rare_classes = [
        f"{count} have '{name}'"
        for name, count in class_counts.items()
        if count < MIN_SUBJECTS_PER_CLASS
    ]
    if not rare_classes:
        return None
    if len(class_counts) > 2:
        remedy += " Or exclude rare classes with --where."
    return (
        f"Too few subjects to score '{target.name}': of the {scored_count} who can be scored, "
        f"{format_list(rare_classes)}. Each class needs {MIN_SUBJECTS_PER_CLASS}. {remedy}"
    )


def check_scorable(target: Target, cohort: Cohort) -> None:
    """Raise InputError if `target` cannot be scored on `cohort`."""
    if reason := get_skip_reason(target, cohort):
        raise InputError(reason)


def cross_validate_probes(
    features: FoldFeatures,
    targets: Sequence[Target],
    cohort: Cohort,
    config: ProbeConfig = ProbeConfig(),
    ablated_features: FoldFeatures | None = None,
) -> list[Predictions]:
    """Predict each fold's scorable rows with heads fitted on the other folds.

    Args:
        features: The features that the heads are fitted on. They may hold NaN.
        targets: The targets. Those of one kind with labels in the same rows are solved together.
        cohort: The subject, fold and eligibility of each row.
        config: How heads are fitted and resampled.
        ablated_features: If given, the heads are applied to these in place of `features`.

    Returns:
        The predictions of each of `targets`, in order.

    Raises:
        InputError: If a target cannot be scored on `cohort`.
    """
    if config.papagei:
        return [
            _run_papagei_protocol(features, ablated_features, target, cohort, config)
            for target in targets
        ]
    if config.repeats:
        return _repeat_cross_validation(features, ablated_features, targets, cohort, config)

    target_groups = defaultdict(list)
    for target in targets:
        check_scorable(target, cohort)
        # A few-shot sample depends on the target's classes, so such targets are fitted alone.
        few_shot_key = target.name if config.shots else None
        key = (bool(target.classes), target.label_mask.tobytes(), few_shot_key)
        target_groups[key].append(target)

    weights = cohort.draw_bootstrap_weights(config.bootstrap_count)
    predictions = {}
    for group in target_groups.values():
        rows, outputs = _fit_target_group(
            features, ablated_features, group, cohort, config, weights
        )
        column_ends = np.cumsum([target.y.shape[1] for target in group])
        split_outputs = np.split(outputs, column_ends[:-1], axis=1)
        for target, target_outputs in zip(group, split_outputs, strict=True):
            predictions[target.name] = Predictions(
                target, rows, cohort, target_outputs, weights[rows]
            )
    return [predictions[target.name] for target in targets]


def _get_fold_features(features: FoldFeatures, fold: int) -> Float[np.ndarray, "N D"]:
    return features if isinstance(features, np.ndarray) else features[fold]


def _get_shared_features(features: FoldFeatures) -> Float[np.ndarray, "N D"]:
    """Return the one array that all folds share. Raises ValueError if they have several."""
    if isinstance(features, np.ndarray):
        return features
    (shared,) = {id(array): array for array in features.values()}.values()
    return shared


def _add_missing_indicators(features: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N F"]:
    """Zero the missing values, and append an indicator for each distinct pattern of them.

    A head then learns its own fill value from its training rows.
    """
    missing = ~np.isfinite(features)
    indicators = {column.tobytes(): column for column in missing.T if column.any()}
    return np.column_stack([np.where(missing, 0, features), *indicators.values()]).astype(float)


def _repeat_cross_validation(
    features: FoldFeatures,
    ablated_features: FoldFeatures | None,
    targets: Sequence[Target],
    cohort: Cohort,
    config: ProbeConfig,
) -> list[Predictions]:
    features = _get_shared_features(features)
    if ablated_features is not None:
        ablated_features = _get_shared_features(ablated_features)
    single_config = replace(config, repeats=0)
    predictions_by_repeat = [
        cross_validate_probes(
            features, targets, cohort.reshuffle_folds(seed), single_config, ablated_features
        )
        for seed in range(config.repeats)
    ]
    return [
        replace(first, repeats=tuple(others))
        for first, *others in zip(*predictions_by_repeat, strict=True)
    ]


def _run_papagei_protocol(
    features: FoldFeatures,
    ablated_features: FoldFeatures | None,
    target: Target,
    cohort: Cohort,
    config: ProbeConfig,
) -> Predictions:
    labeled_mask = target.label_mask & cohort.usable
    test_mask = cohort.fold == papagei.TEST_FOLD
    training_mask = labeled_mask & ~test_mask
    test_rows = np.flatnonzero(labeled_mask & test_mask & cohort.scorable)

    fold_features = _get_fold_features(features, papagei.TEST_FOLD)
    stacked = np.vstack([fold_features[training_mask], fold_features[test_rows]])
    training_features, test_features = np.split(
        _add_missing_indicators(stacked), [training_mask.sum()]
    )
    if ablated_features is not None:
        test_features = _get_fold_features(ablated_features, papagei.TEST_FOLD)[test_rows]

    training_target = target.select_rows(training_mask)
    outputs = papagei.fit_and_predict(training_features, training_target, test_features)
    outputs = np.broadcast_to(outputs[..., None], (*outputs.shape, 1 + config.bootstrap_count))
    weights = draw_multinomial_weights(len(test_rows), config.bootstrap_count).T
    return Predictions(target, test_rows, cohort, outputs, weights, use_percentiles=True)


def _fit_target_group(
    features: FoldFeatures,
    ablated_features: FoldFeatures | None,
    targets: list[Target],
    cohort: Cohort,
    config: ProbeConfig,
    weights: Float[np.ndarray, "N W"],
) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, "n K W"]]:
    """Return the scored rows and their outputs, for `targets` of one kind and one label mask."""
    labeled_mask = targets[0].label_mask & cohort.usable
    y = np.hstack([target.y for target in targets])

    def make_model(
        fold_features: np.ndarray, row_mask: np.ndarray, fold: np.ndarray, test_mask: np.ndarray
    ) -> CrossValidatedLinearModel:
        labeled_features = _add_missing_indicators(fold_features[labeled_mask])
        min_sd = 0
        if config.shots:  # This uses the training folds' features, and none of their labels.
            min_sd = _FEW_SHOT_MIN_SD_FRACTION * labeled_features[~test_mask[labeled_mask]].std(0)
        return CrossValidatedLinearModel(
            labeled_features[row_mask[labeled_mask]],
            y[row_mask],
            fold,
            cohort.subject_index[row_mask],
            logistic=bool(targets[0].classes),
            component_count=config.components,
            min_sd=min_sd,
        )

    scored_rows = []
    outputs = []
    model = None
    previous_features = None
    for test_fold in np.unique(cohort.fold[labeled_mask & cohort.scorable]).tolist():
        fold_features = _get_fold_features(features, test_fold)
        test_mask = labeled_mask & (cohort.fold == test_fold)
        row_mask = labeled_mask
        if config.shots:
            training_mask = labeled_mask & ~test_mask
            row_mask = test_mask | _sample_few_shot_rows(targets[0], cohort, training_mask, config)
        fold = cohort.fold[row_mask]
        has_one_training_fold = len(np.unique(fold)) == 2
        if has_one_training_fold:
            fold = split_training_fold(fold, cohort.subject_index[row_mask], test_fold)

        # Test folds with the same features and rows reuse one model's moments and inner fits.
        rows_changed = config.shots or has_one_training_fold
        if model is None or rows_changed or fold_features is not previous_features:
            model = make_model(fold_features, row_mask, fold, test_mask)
        previous_features = fold_features

        test_features = None
        if ablated_features is not None:
            test_features = _get_fold_features(ablated_features, test_fold)[test_mask]
        fold_outputs = model.predict_fold(test_fold, weights[row_mask, 1:], test_features)
        outputs.append(fold_outputs[cohort.scorable[test_mask]])
        scored_rows.append(np.flatnonzero(test_mask & cohort.scorable))
    return np.concatenate(scored_rows), np.concatenate(outputs)


def _sample_few_shot_rows(
    target: Target, cohort: Cohort, training_mask: Bool[np.ndarray, " N"], config: ProbeConfig
) -> Bool[np.ndarray, " N"]:
    """Mark the rows of `config.shots` subjects per class. A larger sample contains a smaller."""
    subject_keys = np.random.default_rng(config.seed).random(cohort.subject_index.max() + 1)
    random_keys = subject_keys[cohort.subject_index]
    stratum = np.zeros(len(training_mask))
    if target.classes:
        stratum = target.y @ np.arange(1, 1 + target.y.shape[1])
    sample_mask = np.zeros(len(training_mask), bool)
    for stratum_id in np.unique(stratum[training_mask]):
        stratum_mask = training_mask & (stratum == stratum_id)
        max_key = np.unique(random_keys[stratum_mask])[: config.shots][-1]
        sample_mask |= stratum_mask & (random_keys <= max_key)
    return sample_mask
