"""The subjects that one run may be scored on, in evaluations that fit no head."""

import numpy as np
from jaxtyping import Bool

from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.leakage import find_training_subjects
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.data.splits import split_subjects
from wfm_jax.training.data_selection import compute_split_digest
from wfm_jax.training.run import Run

VALIDATION_SUBJECTS_WARNING = (
    "These are the run's validation subjects. Tune settings on them, and report scores on others."
)
_SUBJECT_SETS = ("unseen", "validation")


def is_validation_requested(people: str | None) -> bool:
    """Return whether `people`, the value of `--people`, selects the validation subjects."""
    if people is not None and people not in _SUBJECT_SETS:
        raise make_unknown_name_error("--people", str(people), _SUBJECT_SETS)
    return people == "validation"


def find_eligible_subjects(
    run: Run, dataset: SegmentSource, duplicates: DuplicateSubjects, use_validation: bool
) -> Bool[np.ndarray, " S"]:
    """Return whether `run` may be scored on each subject of `dataset`.

    Eligible subjects are those whom the run never saw, themselves or through their `duplicates`.
    With `use_validation`, they are the run's validation subjects instead.

    Raises:
        InputError: If `use_validation` is set and `run` was trained on another dataset.
    """
    if not use_validation:
        return ~duplicates.propagate_flags(find_training_subjects(run.path, dataset))
    if run.manifest.dataset.fingerprint != dataset.fingerprint:
        raise InputError(
            f"{run.path} was not trained on {dataset.path}, so it has no validation subjects "
            "there. Drop --people."
        )
    data_config = run.config.data
    split = split_subjects(
        dataset.subjects, data_config.holdout, data_config.validation_share, dataset.path
    )
    # Fine-tuning splits only the labeled subjects, so this split could include its training ones.
    if compute_split_digest(dataset, split) != run.manifest.metadata.split:
        raise InputError(
            f"{run.path} was trained on another split of {dataset.path} than its config gives, so "
            "its validation subjects are unknown. Drop --people."
        )
    return np.isin(np.arange(len(dataset.subjects)), split.validation)
