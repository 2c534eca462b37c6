"""Subject-level training, validation and held-out splits, determined by hashes of subject IDs."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Int

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.hashing import hash_to_unit_interval

FOLD_COUNT = 5
MIN_VALIDATION_SUBJECTS = 2
MIN_TRAINING_SUBJECTS = 2


def assign_folds(
    subject_ids: pd.Series, user_folds: pd.Series | None = None
) -> Int[np.ndarray, " S"]:
    """Return the fold of each of `subject_ids`, from `user_folds` or else from its hash.

    Raises:
        InputError: If `user_folds`, which is indexed by ID, lacks a subject or has a fold that is
            not a non-negative integer.
    """
    if user_folds is None:
        return (hash_to_unit_interval(subject_ids, "fold") * FOLD_COUNT).astype(np.int64)
    folds = user_folds.reindex(subject_ids)
    if folds.isna().any():
        missing_ids = format_list(folds.index[folds.isna()])
        raise InputError(f"--split has no fold for the subjects {missing_ids}. Add them.")
    if folds.dtype.kind not in "iuf" or (folds % 1).any() or (folds < 0).any():
        raise InputError(
            f"The folds of --split must be non-negative integers, got "
            f"{format_list(folds.unique())}. Renumber them."
        )
    return folds.to_numpy(np.int64)


@dataclass(frozen=True)
class SubjectSplit:
    """Three disjoint sets of row indices into the subject table.

    Attributes:
        training: In a fixed pseudorandom order, so that its prefixes are nested random subsets.
        validation: In ascending order.
        held_out: In ascending order.
    """

    training: Int[np.ndarray, " training"]
    validation: Int[np.ndarray, " validation"]
    held_out: Int[np.ndarray, " held_out"]


def split_subjects(
    subjects: pd.DataFrame, holdout: int, validation_fraction: float, source: object
) -> SubjectSplit:
    """Hold out one fold, and divide the other subjects between training and validation.

    Args:
        subjects: Subject table with the columns `subject` and `fold`.
        holdout: The fold to hold out, or -1 for none.
        validation_fraction: Expected fraction of the remaining subjects used for validation.
        source: Name of the dataset, for error messages.

    Raises:
        InputError: If the held-out fold is empty, or too few subjects remain.
    """
    check_range("data.validation_share", validation_fraction, 0, 0.5)
    is_held_out = subjects["fold"].to_numpy() == holdout
    remaining = np.flatnonzero(~is_held_out)
    min_count = MIN_VALIDATION_SUBJECTS + MIN_TRAINING_SUBJECTS
    if len(remaining) < min_count:
        raise InputError(
            f"{source}: too few subjects for a split. {len(remaining)} of {len(subjects)} are "
            f"outside the held-out fold, but training with validation requires {min_count}. Add "
            "subjects, or check --subject and --subject-from."
        )
    if holdout != -1 and not is_held_out.any():
        folds = format_list(sorted(set(subjects["fold"])), 10)
        raise InputError(
            f"{source}: too few subjects for a split: no subject is in fold {holdout}. Pass "
            f"--holdout with one of {folds}, or -1 to hold out no fold."
        )
    subject_ids = subjects["subject"].to_numpy()
    scores = hash_to_unit_interval(subject_ids[remaining], "validation")
    validation_count = np.clip(
        (scores < validation_fraction).sum(),
        MIN_VALIDATION_SUBJECTS,
        len(remaining) - MIN_TRAINING_SUBJECTS,
    )
    validation, training = np.split(remaining[np.argsort(scores)], [validation_count])
    order = np.argsort(hash_to_unit_interval(subject_ids[training], "subset"))
    return SubjectSplit(training[order], np.sort(validation), np.flatnonzero(is_held_out))
