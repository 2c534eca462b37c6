"""Construction of an outcome table from diagnoses, a code mapping and follow-up dates."""

from typing import Any

import pandas as pd

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.paths import Path, PathLike
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.outcomes.columns import ColumnNames
from wfm_jax.data.outcomes.diagnoses import build_outcomes, read_onsets
from wfm_jax.data.outcomes.diagnosis_codes import read_mapping
from wfm_jax.data.outcomes.follow_up import read_follow_up
from wfm_jax.data.outcomes.outcome_table import check_output_path, write_outcomes
from wfm_jax.readers.tables.cell_parsing import DATE_ORDERS
from wfm_jax.readers.tables.table_reader import read_table


def build_outcome_table(
    diagnoses_source: PathLike | pd.DataFrame,
    mapping_source: PathLike | pd.DataFrame,
    follow_up_source: PathLike | pd.DataFrame,
    output_path: Path,
    *,
    columns: ColumnNames,
    dataset: Dataset | None,
    censor_date: str | None,
    min_prevalence: float,
    lag_days: int,
    date_order: str | None,
) -> dict[str, Any]:
    """Write an outcome table.

    Args:
        diagnoses_source: Table with a subject, a code and a date in each row.
        mapping_source: Table with a code and an outcome in each row.
        follow_up_source: Table with each subject's wear, death and censoring dates.
        output_path: CSV or Parquet file to write.
        columns: The user's column names.
        dataset: Dataset that selects the subjects and supplies their wear dates.
        censor_date: A date at which all subjects are censored.
        min_prevalence: Smallest fraction of at-risk subjects with an event.
        lag_days: Days after wear in which a diagnosis still counts as prevalent.
        date_order: `day-first` or `month-first`, for ambiguous dates.

    Returns:
        The result that `wfm_jax.outcomes` documents.
    """
    check_range("--min-prevalence", min_prevalence, 0, 1)
    check_range("--lag", lag_days, 0)
    if date_order not in (None, *DATE_ORDERS):
        raise make_unknown_name_error("--date-order", str(date_order), DATE_ORDERS)
    check_output_path(output_path)

    table = read_table(follow_up_source)
    follow_up = read_follow_up(table, columns, censor_date, dataset, date_order)
    if not follow_up.has_follow_up(lag_days).any():
        sentences = [
            f"{table.source}: no subject is followed after wear.",
            *follow_up.warnings[:1],
            "Check the wear dates, the censoring dates and --lag.",
        ]
        raise InputError(" ".join(sentences))
    mapping = read_mapping(read_table(mapping_source), columns)
    onsets = read_onsets(diagnoses_source, mapping, follow_up, columns, date_order)
    outcomes, counts = build_outcomes(
        onsets.first_diagnoses, mapping.outcome_names, follow_up, lag_days, min_prevalence
    )
    counts = counts.sort_values("events", ascending=False, kind="stable")
    is_kept = counts.pop("kept")
    if not is_kept.any():
        top = counts.iloc[0]
        raise InputError(
            f"No outcome has enough cases after wear. The most frequent, '{top['outcome']}', has "
            f"{top['events']} among {top['at_risk']} subjects. Check the dates, or lower "
            f"--min-prevalence from {min_prevalence:g}."
        )
    write_outcomes(outcomes, output_path)
    return {
        "out": str(output_path),
        "subjects": len(outcomes.subjects),
        "without_follow_up": len(follow_up.subject_ids) - len(outcomes.subjects),
        **onsets.counts,
        "outcomes": counts[is_kept].to_dict("records"),
        "dropped": counts[~is_kept].to_dict("records"),
        "warnings": [*follow_up.warnings, *mapping.warnings, *onsets.warnings],
    }
