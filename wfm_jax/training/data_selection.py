"""Select the subjects and segments that a run trains and validates on, and fit its input scale."""

import math

import numpy as np

from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.schema import DataConfig
from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.data.normalization import Normalization
from wfm_jax.data.samplers import BatchIndices, SegmentSubset, sample_eval_batch
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.data.splits import SubjectSplit


def fit_input_spec(dataset: SegmentSource, split: SubjectSplit, data: DataConfig) -> InputSpec:
    """Return the channels of `dataset`, normalized as `data` says on `split`'s training subjects.

    All training subjects count, even if `data.people` takes fewer, so that losses stay comparable
    across cohort sizes.
    """
    channel_sums = dataset.subjects["sums"].iloc[np.sort(split.training)].sum()
    normalization = Normalization.from_sums(channel_sums, data.log, data.clip)
    if data.physical:
        normalization = normalization.without_scaling()
    return InputSpec(
        dataset.channels, dataset.preprocessing, normalization, dataset.summed_channels
    )


def select_train_segments(
    dataset: SegmentSource, split: SubjectSplit, data: DataConfig, sampler: str
) -> SegmentSubset:
    """Return the training segments of `split` within `data.people` and `data.hours`.

    Subjects with too few segments for `sampler` are left out.
    """
    if data.people > len(split.training):
        raise InputError(
            f"{dataset.path}: data.people={data.people}, but only {len(split.training)} subjects "
            "are left after the held-out fold and validation. Lower it."
        )
    segment_hours = dataset.preprocessing.seconds / 3600
    segments_per_subject = data.hours / segment_hours
    if not math.isclose(segments_per_subject, round(segments_per_subject)):
        raise InputError(
            f"data.hours={data.hours:g} must be a whole number of segments, which last "
            f"{segment_hours:g} hours each."
        )
    subjects = split.training[: data.people or None]
    segments = SegmentSubset.from_subjects(dataset.subjects, subjects, round(segments_per_subject))
    return segments.filter_for_sampler(sampler)


def select_validation_indices(
    dataset: SegmentSource, split: SubjectSplit, data: DataConfig, sampler: str
) -> BatchIndices:
    """Return up to `data.validation_segments` examples of `split`'s validation subjects."""
    segments = SegmentSubset.from_subjects(dataset.subjects, split.validation)
    segments = segments.filter_for_sampler(sampler)
    return sample_eval_batch(segments, sampler, data.validation_segments)


def compute_split_digest(dataset: SegmentSource, split: SubjectSplit) -> str:
    """Return a digest of the training and validation subjects in `split` of `dataset`."""
    subject_ids = dataset.subjects["subject"]
    return compute_digest(
        subject_ids.iloc[split.training].tolist(), subject_ids.iloc[split.validation].tolist()
    )
