"""The rows of an evaluation: their subjects and folds, and which may be fitted on or scored."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.splits import FOLD_COUNT
from wfm_jax.evaluation.bootstrap import draw_poisson_weights


@dataclass(frozen=True)
class Cohort:
    """One row for each subject, segment or patch.

    Attributes:
        subject_index: The subject of each row. Duplicate subjects share an index, and rows with
            the same index are resampled together.
        fold: The cross-validation fold of each row.
        usable: Whether the row has features. A head is fitted on every usable row of other folds.
        scorable: Whether the row may be scored, usually because no encoder saw its subject.
    """

    subject_index: Int[np.ndarray, " N"]
    fold: Int[np.ndarray, " N"]
    usable: Bool[np.ndarray, " N"]
    scorable: Bool[np.ndarray, " N"]

    @classmethod
    def from_folds(cls, fold: Int[np.ndarray, " N"]) -> Cohort:
        """Return a cohort with one usable, scorable subject for each entry of `fold`."""
        row_count = len(fold)
        return cls(np.arange(row_count), fold, np.ones(row_count, bool), np.ones(row_count, bool))

    @classmethod
    def from_duplicates(cls, duplicates: DuplicateSubjects) -> Cohort:
        """Return a cohort of all subjects, in which each group of `duplicates` is one subject."""
        return replace(cls.from_folds(duplicates.fold), subject_index=duplicates.group_id)

    def select_rows(self, rows: np.ndarray) -> Cohort:
        """Return the cohort of `rows`, which are indices or a mask."""
        return Cohort(
            self.subject_index[rows], self.fold[rows], self.usable[rows], self.scorable[rows]
        )

    def count_subjects(self, row_mask: Bool[np.ndarray, " N"]) -> int:
        """Return the number of distinct subjects that have a row in `row_mask`."""
        return len(np.unique(self.subject_index[row_mask]))

    def reshuffle_folds(self, seed: int) -> Cohort:
        """Return the cohort with new folds drawn from `seed`, stratified by who can be scored."""
        random_keys = np.random.default_rng(seed).random(self.subject_index.max() + 1)
        random_keys[np.unique(self.subject_index[self.usable & self.scorable])] -= 1
        subject_ranks = random_keys.argsort().argsort()
        return replace(self, fold=subject_ranks[self.subject_index] % FOLD_COUNT)

    def draw_bootstrap_weights(self, bootstrap_count: int) -> Float[np.ndarray, "N W"]:
        """Return each row's weight in the original sample and in `bootstrap_count` resamples.

        The weights are the same for every feature set and run, so that differences are paired.
        """
        weights = draw_poisson_weights(self.subject_index.max() + 1, bootstrap_count)
        return weights[self.subject_index]
