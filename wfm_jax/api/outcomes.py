"""`wfm outcomes`: build time-to-event outcomes from diagnosis records."""

from typing import Any

import pandas as pd

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.outcomes.columns import ColumnNames
from wfm_jax.data.outcomes.run import build_outcome_table


def outcomes(
    diagnoses: PathLike | pd.DataFrame,
    mapping: PathLike | pd.DataFrame,
    people: PathLike | pd.DataFrame,
    out: PathLike,
    data: PathLike | None = None,
    censor: str | None = None,
    min_prevalence: float = 0.003,
    lag: int = 0,
    date_order: str | None = None,
    subject: str | None = None,
    code: str | None = None,
    date: str | None = None,
    outcome: str | None = None,
    wear_column: str | None = None,
    death_column: str | None = None,
    censor_column: str | None = None,
) -> dict[str, Any]:
    """Write the outcome table that `risk` takes, with times in years from the end of wear.

    Args:
        diagnoses: Path or data frame with a subject, a diagnosis code and a date in each row.
        mapping: Path or data frame with a code and an outcome in each row. A code without a row
            takes the outcomes of its longest listed prefix.
        people: Path or data frame with each subject's wear, death and censoring dates.
        out: CSV or Parquet file to write.
        data: Dataset that selects the subjects. The end of a subject's recording replaces a wear
            date that is missing or earlier.
        censor: A date at which all subjects are censored, such as `2022-10-31`.
        min_prevalence: An outcome is dropped if a smaller fraction of its at-risk subjects have
            an event.
        lag: Days after wear in which a diagnosis still counts as prevalent.
        date_order: `day-first` or `month-first`, for ambiguous dates.
        subject: Name of the subject column, or comma-separated names if the tables differ.
        code: Name of the code column, or comma-separated names if the tables differ.
        date: Name of the date column in `diagnoses`.
        outcome: Name of the outcome column in `mapping`.
        wear_column: Name of the column in `people` with the date on which wear ended.
        death_column: Name of the column in `people` with the date of death.
        censor_column: Name of the column in `people` with the censoring date.

    Returns:
        The path `out`, the number of `subjects` written and of those `without_follow_up`, counts
        of the `diagnoses` and of the `commonest_unmapped` codes, the counts of each of the
        retained `outcomes` and of the `dropped` ones, and `warnings`.
    """
    return build_outcome_table(
        diagnoses,
        mapping,
        people,
        to_path(out),
        columns=ColumnNames(subject, code, date, outcome, wear_column, death_column, censor_column),
        dataset=None if data is None else Dataset(data),
        censor_date=censor,
        min_prevalence=min_prevalence,
        lag_days=lag,
        date_order=date_order,
    )
