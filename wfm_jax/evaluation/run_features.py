"""The features that runs give for a dataset, and the subjects that they may be scored on."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np
from jaxtyping import Bool, Float

from wfm_jax.core.errors import InputError
from wfm_jax.core.names import find_name
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.leakage import find_training_subjects
from wfm_jax.data.model_inputs import InputSpec, NormalizedDataset
from wfm_jax.data.normalization import Normalization
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.patch_selection import PatchSelection
from wfm_jax.inference.embedder import (
    Embedder,
    FeatureChunks,
    compute_subject_means,
    iterate_feature_chunks,
)
from wfm_jax.signals.features.engineered import get_feature_extractors
from wfm_jax.training.run import UNKNOWN_SUBJECTS_WARNING, Run

type FeaturesByFold = dict[int, Float[np.ndarray, "N E"]]

# The `log` and `clip` settings with which the baseline features' inputs are normalized.
_BASELINE_NORMALIZATION = ("auto", 5.0)
_WAVEFORM_BASELINE_NORMALIZATION = ("none", 40.0)
_MIN_NORMALIZATION_SUBJECTS = 5

_SECONDS_PER_HOUR = 3600
_HOUR_RANGE = re.compile(r"(\d+\.?\d*)-(\d+\.?\d*)")


class RunFeatures:
    """Embeddings and baseline features of a dataset, with a row for each subject by default.

    Args:
        runs: The encoders whose embeddings are concatenated. Each is a list of alternative runs,
            such as one for each held-out fold. A fold uses the alternative that saw the fewest of
            its subjects, and scores only subjects that it never saw.
        dataset: The dataset to embed.
        per_segment: Whether there is a row for each segment.
        patches: If given, there is a row for each of these patches.

    Attributes:
        dataset: The dataset to embed.
        runs_by_fold: For each fold, the selected alternative of each encoder.
    """

    def __init__(
        self,
        runs: Sequence[Sequence[Run]],
        dataset: Dataset,
        per_segment: bool = False,
        patches: PatchSelection | None = None,
    ) -> None:
        self.dataset = dataset
        self._per_segment = per_segment
        self._patches = patches
        self._duplicates = DuplicateSubjects.from_dataset(dataset)
        self._normalized_datasets = {
            run: NormalizedDataset(dataset, run.inputs) for run in chain(*runs)
        }
        self._seen_by_run = {
            run: self._duplicates.propagate_flags(find_training_subjects(run.path, dataset))
            for run in self._normalized_datasets
        }
        self.runs_by_fold = {
            fold: tuple(self._select_run(alternatives, fold) for alternatives in runs)
            for fold in np.unique(self._duplicates.fold).tolist()
        }
        if patches:
            self._row_subjects = dataset.get_subject_indices(patches.segment_index)
        elif per_segment:
            self._row_subjects = dataset.get_subject_indices(np.arange(len(dataset)))
        else:
            self._row_subjects = np.arange(len(self._duplicates.fold))

    @property
    def all_runs(self) -> list[Run]:
        """Every alternative of every encoder."""
        return list(self._normalized_datasets)

    @cached_property
    def planned_cohort(self) -> Cohort:
        """The cohort as it is known before anything is embedded, with every row usable."""
        cohort = Cohort.from_duplicates(self._duplicates)
        seen = np.zeros(len(cohort.fold), bool)
        for fold, runs in self.runs_by_fold.items():
            for run in runs:
                seen |= (cohort.fold == fold) & self._seen_by_run[run]
        return replace(cohort, scorable=~seen).select_rows(self._row_subjects)

    @cached_property
    def embedded_cohort(self) -> Cohort:
        """`planned_cohort`, in which the rows that have no token to embed are not usable."""
        is_finite = [np.isfinite(features).all(1) for features in self.trained_features.values()]
        return replace(self.planned_cohort, usable=np.all(is_finite, 0))

    @cached_property
    def trained_features(self) -> FeaturesByFold:
        """The embeddings of all rows, under each fold's encoders."""
        return self._embed_by_fold()

    @property
    def warning_messages(self) -> list[str]:
        """Warnings about duplicate subjects, imported encoders and the sampling of patches."""
        warnings = list(self._duplicates.get_warnings())
        if any(run.imported for run in self.all_runs):
            warnings.append(UNKNOWN_SUBJECTS_WARNING)
        if self._patches:
            warnings += self._patches.warning_messages
        return warnings

    @property
    def seen_by_any_run(self) -> Bool[np.ndarray, " S"]:
        """Whether any of `all_runs` saw each subject."""
        return np.any(list(self._seen_by_run.values()), 0)

    @property
    def has_per_fold_encoders(self) -> bool:
        """Whether some folds use other runs than the rest."""
        return len(set(self.runs_by_fold.values())) > 1

    def compute_untrained_features(self) -> FeaturesByFold:
        """Return the embeddings under the encoders' initial weights."""
        return self._embed_by_fold(trained=False)

    def compute_ablated_features(self, ablation: str) -> FeaturesByFold:
        """Return the embeddings with the channel or the range of hours `ablation` masked out."""
        return self._embed_by_fold(ablation=ablation)

    def compute_baseline_features(self) -> dict[str, Float[np.ndarray, "N F"]]:
        """Return each set of engineered features, by name, for the channels that the runs take.

        The features do not depend on the runs' own normalization.
        """
        dataset = self.dataset
        normalization = self._fit_baseline_normalization()
        matched = chain(*(inputs.channel_indices for inputs in self._normalized_datasets.values()))
        channel_indices = list(dict.fromkeys(index for index in matched if index >= 0))
        channel_names = [dataset.channels[index]["name"] for index in channel_indices]
        extractors = get_feature_extractors(channel_names, dataset.preprocessing)

        def read_segments(segment_indices: np.ndarray) -> np.ndarray:
            values = normalization.normalize_values(dataset.read_segments(segment_indices))
            return values.take(channel_indices, 1)

        if not self._patches:
            return {
                name: self._collect_rows(iterate_feature_chunks(dataset, read_segments, extract))
                for name, extract in extractors.items()
            }
        segment_chunks = iterate_feature_chunks(
            dataset, read_segments, lambda values: values, self._patches.unique_segments
        )
        feature_chunks: dict[str, list[np.ndarray]] = {name: [] for name in extractors}
        for samples in self._patches.iterate_samples(segment_chunks):
            for name, extract in extractors.items():
                feature_chunks[name].append(extract(samples))
        return {name: np.concatenate(chunks) for name, chunks in feature_chunks.items()}

    def expand_ablations(self, requested: Sequence[str]) -> list[str]:
        """Return `requested`, with `each` replaced by every channel and quarter of a segment.

        Raises:
            InputError: If an ablation masks no input of any run.
        """
        input_specs = [run.inputs for run in self.all_runs]
        channel_names = dict.fromkeys(chain(*(spec.channel_names for spec in input_specs)))
        quarter_hours = input_specs[0].preprocessing.seconds / _SECONDS_PER_HOUR / 4
        quarters = [f"{n * quarter_hours:g}-{(n + 1) * quarter_hours:g}" for n in range(4)]
        ablations = []
        for name in requested:
            ablations += [*channel_names, *quarters] if name == "each" else [name]
        for ablation in ablations:
            if not any(_make_ablation_mask(spec, ablation).any() for spec in input_specs):
                raise InputError(
                    f"--without takes a channel, hours such as 0-6, or each, not '{ablation}'."
                )
        return ablations

    def _select_run(self, alternatives: Sequence[Run], fold: int) -> Run:
        fold_mask = self._duplicates.fold == fold
        return min(alternatives, key=lambda run: self._seen_by_run[run][fold_mask].sum())

    def _fit_baseline_normalization(self) -> Normalization:
        """Fit on the subjects who are not scored, or on all subjects if those are too few."""
        channel_sums = self.dataset.subjects["sums"]
        unscored = np.unique(self._row_subjects[~self.planned_cohort.scorable])
        if len(unscored) >= _MIN_NORMALIZATION_SUBJECTS:
            channel_sums = channel_sums.iloc[unscored]
        is_waveform = self.dataset.preprocessing.is_waveform
        log, clip = _WAVEFORM_BASELINE_NORMALIZATION if is_waveform else _BASELINE_NORMALIZATION
        return Normalization.from_sums(channel_sums.sum(), log, clip)

    def _embed_by_fold(self, trained: bool = True, ablation: str | None = None) -> FeaturesByFold:
        """Embed with each selected run once. Folds with the same runs share one array."""
        used_runs = dict.fromkeys(chain(*self.runs_by_fold.values()))
        embeddings = {run: self._embed_rows(run, trained, ablation) for run in used_runs}
        concatenated = {
            runs: np.hstack([embeddings[run] for run in runs])
            for runs in dict.fromkeys(self.runs_by_fold.values())
        }
        return {fold: concatenated[runs] for fold, runs in self.runs_by_fold.items()}

    def _embed_rows(self, run: Run, trained: bool, ablation: str | None) -> np.ndarray:
        ablation_mask = False if ablation is None else _make_ablation_mask(run.inputs, ablation)
        embedder = Embedder.from_run(run, trained)
        inputs = self._normalized_datasets[run]
        if not self._patches:
            return self._collect_rows(embedder.iterate_embeddings(inputs, None, ablation_mask))
        token_chunks = embedder.iterate_embeddings(
            inputs, self._patches.unique_segments, ablation_mask, per_patch=True
        )
        return self._patches.gather_embeddings(token_chunks)

    def _collect_rows(self, chunks: FeatureChunks) -> np.ndarray:
        """Return the segments' features in `chunks`, or their mean for each subject."""
        if self._per_segment:
            return np.concatenate([features for _, features in chunks])
        return compute_subject_means(self.dataset, chunks)


def _make_ablation_mask(input_spec: InputSpec, ablation: str) -> Bool[np.ndarray, "C L"]:
    """Mark the samples of a channel, or of a range of hours that may wrap around, such as 22-6."""
    preprocessing = input_spec.preprocessing
    mask = np.zeros((len(input_spec.channels), preprocessing.samples), bool)
    if channel_name := find_name(ablation, input_spec.channel_names):
        mask[input_spec.channel_names.index(channel_name)] = True
    elif match := _HOUR_RANGE.fullmatch(ablation):
        hour = (np.arange(preprocessing.samples) + 0.5) / preprocessing.rate_hz / _SECONDS_PER_HOUR
        start, stop = map(float, match.groups())
        if start <= stop:
            mask[:] = (hour >= start) & (hour < stop)
        else:
            mask[:] = (hour >= start) | (hour < stop)
    return mask
