"""Conversion of dated diagnoses to times and events. Only retained outcomes become a matrix."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.paths import PathLike
from wfm_jax.data.outcomes.columns import (
    ColumnNames,
    parse_day_column,
    resolve_code_column,
    resolve_column,
    resolve_subject_column,
    to_epoch_day,
)
from wfm_jax.data.outcomes.diagnosis_codes import CodeMapping, parse_code_column
from wfm_jax.data.outcomes.follow_up import FollowUpDates
from wfm_jax.data.outcomes.outcome_table import Outcomes, iterate_table_chunks
from wfm_jax.readers.tables.table import Table

DEATH_OUTCOME = "death"
DAYS_PER_YEAR = 365.25
_DATE_COLUMNS = ("date", "diagnosis_date", "date_of_diagnosis", "event_date", "event_dt")
# Registries write an unknown date as 1900-01-01, 1902-02-02 and so on.
_MIN_DIAGNOSIS_DAY = to_epoch_day("1910")
_MAX_REPORTED_CODES = 10


class Onsets(NamedTuple):
    """The first diagnosis of each subject for each outcome.

    Attributes:
        first_diagnoses: The columns `subject` and `outcome`, which are indices, and `day`, which
            is -inf if any of the diagnoses has no valid date.
        counts: The entries `diagnoses` and `commonest_unmapped` of the command's result.
        warnings: Problems found in the table.
    """

    first_diagnoses: pd.DataFrame
    counts: dict[str, Any]
    warnings: list[str]


def read_onsets(
    source: PathLike | pd.DataFrame,
    mapping: CodeMapping,
    follow_up: FollowUpDates,
    columns: ColumnNames,
    date_order: str | None = None,
) -> Onsets:
    """Read a table of diagnoses, and find each subject's first one of each outcome.

    Args:
        source: Path or data frame with a subject, a code and a date in each row.
        mapping: Outcomes of each code.
        follow_up: The subjects to keep.
        columns: The user's column names.
        date_order: `day-first` or `month-first`, for ambiguous dates.

    Raises:
        InputError: If a cell is invalid, or no row has both a known subject and a mapped code.
    """
    table = _read_required_columns(source, columns)
    subject_column, code_column, date_column = table.column_names
    subjects = _find_subject_indices(table, subject_column, follow_up)
    code_indices, codes = parse_code_column(table, code_column)
    days = parse_day_column(table, date_column, date_order)
    outcomes_by_code = pd.Series([mapping.find_outcomes(code) for code in codes]).explode().dropna()
    is_in_cohort = subjects >= 0
    is_mapped = np.isin(code_indices, outcomes_by_code.index)
    is_used = is_in_cohort & is_mapped
    if not is_used.any():
        raise InputError(
            f"{table.source}: none of these subjects' codes ({format_list(codes, 3)}) is in the "
            f"mapping ({format_list(mapping.outcomes_by_code, 3)}). Check that both use one coding "
            "system, and --code."
        )
    max_day = np.fmax.reduce(follow_up.end_day, initial=to_epoch_day("today"))
    is_undated = is_used & ~((days >= _MIN_DIAGNOSIS_DAY) & (days <= max_day))
    is_after_death = is_used & ~is_undated & follow_up.died[subjects]
    is_after_death &= days > follow_up.end_day[subjects]

    rows = pd.DataFrame(
        {"subject": subjects, "code": code_indices, "day": np.where(is_undated, -np.inf, days)}
    )
    rows = rows[is_used].join(outcomes_by_code.astype(np.int32).rename("outcome"), on="code")
    first_days = rows.groupby(["subject", "outcome"], sort=False, as_index=False)[["day"]].min()

    is_unmapped = is_in_cohort & ~is_mapped
    counts = {
        "diagnoses": {
            "rows": len(days),
            "mapped": int(is_used.sum()),
            "unmapped": int(is_unmapped.sum()),
            "of_other_people": int((~is_in_cohort).sum()),
            "undated": int(is_undated.sum()),
            "after_death": int(is_after_death.sum()),
        },
        "commonest_unmapped": _count_most_frequent(code_indices[is_unmapped], codes),
    }
    problems = {
        "have no date or an impossible one. Their subjects are excluded from those outcomes": (
            is_undated
        ),
        "are dated after death, and are ignored": is_after_death,
    }
    warnings = [
        f"{table.source}: {mask.sum():,} diagnoses (first in row "
        f"{table.frame.index[mask.argmax()]}) {problem}."
        for problem, mask in problems.items()
        if mask.any()
    ]
    return Onsets(first_days, counts, warnings)


def build_outcomes(
    first_diagnoses: pd.DataFrame,
    outcome_names: list[str],
    follow_up: FollowUpDates,
    lag_days: int,
    min_prevalence: float,
) -> tuple[Outcomes, pd.DataFrame]:
    """Compute the years from the end of wear to each outcome or to censoring.

    Args:
        first_diagnoses: The table of that name in `Onsets`.
        outcome_names: The names that its `outcome` column indexes.
        follow_up: Follow-up of the subjects. If it records deaths, `death` is an outcome too.
        lag_days: A diagnosis up to this long after wear is prevalent, and excludes its subject.
        min_prevalence: Smallest fraction of at-risk subjects with an event, for an outcome to
            be retained.

    Returns:
        The retained outcomes, and the counts of all outcomes with the Boolean column `kept`.
    """
    if follow_up.has_death_column:
        first_diagnoses = pd.concat([first_diagnoses, _list_deaths(follow_up, outcome_names)])
        outcome_names = [*outcome_names, DEATH_OUTCOME]
    is_followed = follow_up.has_follow_up(lag_days)
    first_diagnoses = first_diagnoses[is_followed[first_diagnoses["subject"]]]
    subjects = first_diagnoses["subject"].to_numpy()
    outcomes = first_diagnoses["outcome"].to_numpy()
    days = first_diagnoses["day"].to_numpy()
    is_prevalent = days <= follow_up.wear_day[subjects] + lag_days
    is_incident = ~is_prevalent & (days <= follow_up.end_day[subjects])

    def count_by_outcome(mask: Bool[np.ndarray, " rows"]) -> Int[np.ndarray, " K"]:
        return np.bincount(outcomes[mask], minlength=len(outcome_names))

    counts = pd.DataFrame(
        {
            "outcome": outcome_names,
            "events": count_by_outcome(is_incident),
            "at_risk": is_followed.sum() - count_by_outcome(is_prevalent),
            "prevalent": count_by_outcome(is_prevalent & np.isfinite(days)),
            "undated": count_by_outcome(np.isinf(days)),
        }
    )
    incidence = counts["events"] / counts["at_risk"]
    is_kept = ((counts["events"] > 0) & (incidence >= min_prevalence)).to_numpy()

    # Every cell starts as censored at the end of follow-up, and diagnoses overwrite theirs.
    follow_up_years = (follow_up.end_day - follow_up.wear_day)[is_followed] / DAYS_PER_YEAR
    time = np.repeat(follow_up_years.astype(np.float32)[:, None], is_kept.sum(), 1)
    event = np.zeros(time.shape, bool)
    applies = is_kept[outcomes] & (is_prevalent | is_incident)
    rows = (np.cumsum(is_followed) - 1)[subjects[applies]]
    columns = (np.cumsum(is_kept) - 1)[outcomes[applies]]
    onset_years = (days - follow_up.wear_day[subjects]) / DAYS_PER_YEAR
    time[rows, columns] = np.where(is_prevalent, np.nan, onset_years)[applies]
    event[rows, columns] = is_incident[applies]
    subject_ids = follow_up.subject_ids[is_followed].tolist()
    kept_names = list(counts["outcome"][is_kept])
    return Outcomes(subject_ids, kept_names, time, event), counts.assign(kept=is_kept)


def _list_deaths(follow_up: FollowUpDates, outcome_names: list[str]) -> pd.DataFrame:
    """Return deaths as first diagnoses of a new outcome that follows `outcome_names`."""
    if DEATH_OUTCOME in map(str.casefold, outcome_names):
        raise InputError(
            f"The mapping has an outcome '{DEATH_OUTCOME}', and so does --people. Rename it."
        )
    subjects = np.flatnonzero(follow_up.died)
    return pd.DataFrame(
        {"subject": subjects, "outcome": len(outcome_names), "day": follow_up.end_day[subjects]}
    )


def _count_most_frequent(code_indices: Int[np.ndarray, " rows"], codes: pd.Series) -> dict:
    counts = pd.Series(np.bincount(code_indices, minlength=len(codes)))
    counts = counts.groupby(codes.replace("", "(empty)")).sum().nlargest(_MAX_REPORTED_CODES)
    return counts[counts > 0].to_dict()


def _read_required_columns(source: PathLike | pd.DataFrame, columns: ColumnNames) -> Table:
    """Read only the subject, code and date, since hospital records have dozens of other columns."""
    frames = []
    for table in iterate_table_chunks(source):
        date_column = resolve_column(table, columns.date, _DATE_COLUMNS, "Name it with --date")
        names = [
            resolve_subject_column(table, columns),
            resolve_code_column(table, columns),
            date_column,
        ]
        if len(set(names)) < len(names):
            raise InputError(
                f"{table.source}: --subject, --code and --date must be three different columns, "
                f"got {format_list(names)}."
            )
        frames.append(table.frame[names])
    return Table(table.source, pd.concat(frames))


def _find_subject_indices(
    table: Table, name: str, follow_up: FollowUpDates
) -> Int[np.ndarray, " rows"]:
    """Return the index in `follow_up` of each row's subject, or -1 for other subjects."""
    id_indices, unique_ids = table.get_ids(name).factorize()
    subject_ids = follow_up.subject_ids
    # A subject whose ID is formatted differently in the two tables would appear healthy.
    is_near_match = _normalize_ids(unique_ids).isin(_normalize_ids(subject_ids))
    is_reformatted = is_near_match & ~unique_ids.isin(follow_up.listed_ids)
    table.reject_invalid_rows(
        name,
        is_reformatted[id_indices],
        "differs only in zeros or case from a subject in --people. Use one format in both",
    )
    subject_indices = subject_ids.get_indexer(unique_ids)
    if (subject_indices < 0).all():
        raise InputError(
            f"{table.source}: no subject ({format_list(unique_ids, 3)}) is in --people "
            f"({format_list(subject_ids, 3)}). Check --subject."
        )
    return subject_indices[id_indices]


def _normalize_ids(subject_ids: pd.Index) -> pd.Index:
    return subject_ids.str.casefold().str.replace(r"^0+|[.,]0+$", "", regex=True)
