"""The input of a probe or a risk study: runs with a dataset, or tables of features and labels."""

from dataclasses import dataclass

import pandas as pd

from wfm_jax.data.dataset import Dataset
from wfm_jax.data.labels.subject_labels import parse_subject_labels, report_subject_matches
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.feature_table import FeatureTable, TableInput
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.readers.tables.table_reader import read_table


@dataclass(frozen=True)
class FeatureSource:
    """Labels and features with one row for each subject, segment or patch.

    Attributes:
        labels: The labels of each row, indexed by subject id.
        cohort: The subject, fold and eligibility of each row, before anything is embedded.
        warnings: Messages for the result's `warnings`.
        features: The runs that compute the features on demand, or the table that holds them.
    """

    labels: pd.DataFrame
    cohort: Cohort
    warnings: list[str]
    features: RunFeatures | FeatureTable

    @classmethod
    def from_runs(cls, features: RunFeatures, labels: pd.DataFrame) -> FeatureSource:
        """Return the source of runs' `features`, whose dataset has `labels` for the same rows."""
        return cls(labels, features.planned_cohort, features.warning_messages, features)

    @classmethod
    def from_table(
        cls,
        features: FeatureTable,
        labels: TableInput | None,
        subject_column: str | None = None,
        decimal: str | None = None,
    ) -> FeatureSource:
        """Return the source that joins a table of `labels` to the rows of `features`.

        Args:
            features: The parsed feature table.
            labels: A file or data frame with one row for each subject, or None for no labels.
            subject_column: The column of subject ids in `labels`.
            decimal: The decimal separator in `labels`, where it is ambiguous.
        """
        subject_ids = features.values.index
        subject_labels = pd.DataFrame()
        if labels is not None:
            subject_labels = parse_subject_labels(read_table(labels, decimal), subject_column)
            report_subject_matches(subject_labels.index, subject_ids.unique().to_series())
        row_labels = subject_labels.reindex(subject_ids)
        return cls(row_labels, features.cohort, features.warnings, features)

    @property
    def source_dataset(self) -> Dataset | None:
        """The dataset that the runs embed, or None for a table."""
        return self.features.dataset if isinstance(self.features, RunFeatures) else None

    @property
    def is_simulated(self) -> bool:
        """Whether the features come from a simulated dataset."""
        dataset = self.source_dataset
        return dataset is not None and dataset.simulated
