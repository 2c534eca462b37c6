"""The subjects of a risk study, and what is known of them besides their day vectors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from wfm_jax.core.errors import InputError
from wfm_jax.evaluation.feature_source import FeatureSource
from wfm_jax.evaluation.risk.activity_summaries import compute_activity_summaries
from wfm_jax.evaluation.risk.covariate_coding import (
    CovariateCoding,
    apply_coding,
    list_coded_columns,
)
from wfm_jax.evaluation.risk.day_readers import DayReader


@dataclass(frozen=True, kw_only=True)
class Population:
    """A row for each subject of a source.

    Attributes:
        source: The subjects, with their labels as they were read.
        day_reader: The reader of their day vectors.
        labels: Their labels, with the codes for missing values masked.
        coding: The covariates among `labels`, with their classes.
        usable: Whether the subject passes the filters, and so may be fitted on.
        seen: Whether an encoder or the saved risk model was trained on the subject.
        score_seen: Whether `seen` subjects are scored too.
    """

    source: FeatureSource
    day_reader: DayReader
    labels: pd.DataFrame
    coding: CovariateCoding
    usable: Bool[np.ndarray, " N"]
    seen: Bool[np.ndarray, " N"]
    score_seen: bool

    @cached_property
    def scorable_mask(self) -> Bool[np.ndarray, " N"]:
        """Whether each subject may enter the analyses."""
        return self.usable & (~self.seen | self.score_seen)

    @cached_property
    def coded_covariates(self) -> Float[np.ndarray, "N V"]:
        """The covariates under `coding`."""
        return apply_coding(self.labels, self.coding)

    @cached_property
    def activity_summaries(self) -> pd.DataFrame:
        """The activity summaries. There are no columns unless a channel measures movement."""
        summaries = None
        if dataset := self.source.source_dataset:
            summaries = compute_activity_summaries(dataset, self.day_reader.day_counts)
        return pd.DataFrame(index=range(len(self.labels))) if summaries is None else summaries

    def check_not_empty(self, require_scorable: bool) -> None:
        """Raise InputError if no subject is usable or, with `require_scorable`, scorable."""
        if not (self.scorable_mask if require_scorable else self.usable).any():
            raise InputError(
                f"No subject can be scored: {self.usable.sum()} have enough days, and "
                f"{(self.usable & self.seen).sum()} of them were seen in training. Check --where "
                "and --min-days, or pretrain with --holdout each. If two cohorts only share ids, "
                "pass --score-seen."
            )

    def make_covariate_table(self) -> pd.DataFrame:
        """Return `coded_covariates` with column names."""
        return pd.DataFrame(self.coded_covariates, columns=list_coded_columns(self.coding))

    def make_correlate_table(self) -> pd.DataFrame:
        """Return the activity summaries and numeric labels, to correlate with the shared axis."""
        numeric_labels = self.labels.select_dtypes("number").reset_index(drop=True)
        return pd.DataFrame({**self.activity_summaries, **numeric_labels})
