"""The start and end of each subject's follow-up, from a table of dates."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.labels.subject_labels import report_subject_matches
from wfm_jax.data.outcomes.columns import (
    ColumnNames,
    find_column,
    parse_day_column,
    resolve_column,
    resolve_subject_column,
    to_epoch_day,
)
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.readers.limits import YEAR_RANGE
from wfm_jax.readers.tables.cell_parsing import AmbiguousCellError, parse_times
from wfm_jax.readers.tables.table import Table

_WEAR_COLUMNS = ("wear_date", "wear_end", "wear_end_date", "end_of_wear", "wear")
_DEATH_COLUMNS = ("death_date", "date_of_death", "dod", "death", "died")
_CENSOR_COLUMNS = ("censor_date", "censoring_date", "censor", "follow_up_end", "end_of_follow_up")
_MIN_WEAR_DAY = to_epoch_day("1970")  # Earlier dates, such as 1900-01-01, are placeholders.
_SUBJECTS_PER_BATCH = 4096
_SAMPLES_PER_BATCH = 2**22


class FollowUpDates(NamedTuple):
    """The follow-up of N subjects. Dates are days from the Unix epoch, and NaN if unknown.

    Attributes:
        subject_ids: ID of each subject.
        wear_day: End of wear, at which follow-up starts.
        end_day: Death or censoring, whichever is first.
        died: Whether the subject died on `end_day`.
        has_death_column: Whether the table records deaths.
        listed_ids: All IDs in the table, including those with no recording.
        warnings: Problems found in the table.
    """

    subject_ids: pd.Index
    wear_day: Float[np.ndarray, " N"]
    end_day: Float[np.ndarray, " N"]
    died: Bool[np.ndarray, " N"]
    has_death_column: bool
    listed_ids: pd.Index
    warnings: list[str]

    def has_follow_up(self, lag_days: int) -> Bool[np.ndarray, " N"]:
        """Return whether each subject is followed for more than `lag_days` after wear."""
        return self.end_day > self.wear_day + lag_days


def read_follow_up(
    table: Table,
    columns: ColumnNames,
    censor_date: str | None = None,
    dataset: Dataset | None = None,
    date_order: str | None = None,
) -> FollowUpDates:
    """Parse a table with each subject's wear, death and censoring dates.

    Args:
        table: The table, with one row per subject.
        columns: The user's column names.
        censor_date: A date at which all subjects are censored.
        dataset: If given, only its subjects are kept, and no wear date is earlier than the end
            of the subject's recording.
        date_order: `day-first` or `month-first`, for ambiguous dates.

    Raises:
        InputError: If a required column or date is missing, or a subject's rows conflict.
    """
    column_names = {
        "wear": find_column(table, columns.wear, _WEAR_COLUMNS),
        "death": find_column(table, columns.death, _DEATH_COLUMNS),
        "censor": find_column(table, columns.censor, _CENSOR_COLUMNS),
    }
    if dataset is None:
        resolve_column(table, columns.wear, _WEAR_COLUMNS, "Pass --wear-column, or --data")
    if censor_date is None:
        remedy = "Pass --censor-column, or --censor DATE"
        resolve_column(table, columns.censor, _CENSOR_COLUMNS, remedy)
    dates = _read_subject_dates(table, columns, column_names, date_order)
    listed_ids = dates.index
    is_recorded_later = np.zeros(len(dates), bool)
    if dataset is not None:
        report_subject_matches(dates.index, dataset.subjects["subject"])
        dates = dates[dates.index.isin(dataset.subjects["subject"])]
        # Signals that were recorded after a diagnosis must not count as predicting it.
        recording_ends = _find_recording_end_days(dataset).reindex(dates.index)
        is_recorded_later = (recording_ends > dates["wear"]).to_numpy()
        dates = dates.assign(wear=np.fmax(dates["wear"], recording_ends))

    wear_day = dates["wear"].to_numpy()
    death_day = dates["death"].to_numpy()
    censor_day = dates["censor"].to_numpy()
    if censor_date is not None:
        censor_day = np.fmin(censor_day, _parse_censor_date(censor_date, date_order))
    end_day = np.fmin(death_day, censor_day)
    has_no_end = ~(end_day < to_epoch_day(str(YEAR_RANGE[1]))) & ~np.isnan(wear_day)
    if has_no_end.any():
        raise InputError(
            f"{table.source}: no possible date of death or censoring for "
            f"{format_list(dates.index[has_no_end])}. Fill them in, or pass --censor DATE."
        )
    wear_day = np.where(wear_day < _MIN_WEAR_DAY, np.nan, wear_day)

    problems = {
        "have no wear date, and are excluded": np.isnan(wear_day),
        "were recorded after their wear date, which is moved to the recording's end": (
            is_recorded_later
        ),
        "died before their wear date, and are excluded": death_day < wear_day,
        "are followed into the future. Check their censoring dates": (
            end_day > to_epoch_day("today")
        ),
    }
    warnings = [
        f"{table.source}: {mask.sum():,} subjects ({format_list(dates.index[mask], 3)}) {problem}."
        for problem, mask in problems.items()
        if mask.any()
    ]
    if not column_names["death"]:
        warnings.append(
            f"{table.source}: no column 'death_date' among {format_list(table.column_names, 12)}, "
            "so no subject is assumed to have died. Name it with --death-column."
        )
    return FollowUpDates(
        subject_ids=dates.index,
        wear_day=wear_day,
        end_day=end_day,
        died=death_day == end_day,
        has_death_column=bool(column_names["death"]),
        listed_ids=listed_ids,
        warnings=warnings,
    )


def _read_subject_dates(
    table: Table, columns: ColumnNames, column_names: dict[str, str | None], date_order: str | None
) -> pd.DataFrame:
    """Return one row per subject, with a column of days for each key of `column_names`."""
    days = {
        key: parse_day_column(table, name, date_order) if name else np.nan
        for key, name in column_names.items()
    }
    subject_ids = table.get_ids(resolve_subject_column(table, columns))
    by_subject = pd.DataFrame(days, table.frame.index).groupby(subject_ids)
    conflicts = (by_subject.nunique() > 1).stack()
    if conflicts.any():
        subject_id, key = conflicts.idxmax()
        raise InputError(
            f"{table.source}: subject '{subject_id}' has conflicting values of "
            f"'{column_names[key]}'. Keep one row for each subject."
        )
    return by_subject.first()


def _parse_censor_date(text: str, date_order: str | None) -> int:
    cells = pd.Series([str(text).strip()], dtype="str")
    try:
        date = parse_times(cells, date_order)[0][0]
    except AmbiguousCellError:
        date = np.datetime64("NaT")
    if np.isnat(date):
        raise InputError(
            f"--censor must be a date such as 2022-10-31, got '{text}'. For a column, pass "
            "--censor-column."
        )
    return to_epoch_day(str(date.astype("M8[D]")))


def _find_recording_end_days(dataset: Dataset) -> pd.Series:
    """Return the day of each subject's last observed sample, or NaN if it is undated."""
    subjects = dataset.subjects
    segment_seconds = dataset.preprocessing.seconds
    channel_count, sample_count = dataset.shape
    last_segments = (subjects["first_row"] + subjects["rows"] - 1).to_numpy()
    batches = np.array_split(last_segments, 1 + len(last_segments) // _SUBJECTS_PER_BATCH)
    starts = np.concatenate([dataset.get_start_times(batch, dated=True) for batch in batches])

    # The position of the last observed sample matters only in a segment that crosses midnight.
    last_samples = np.full(len(last_segments), sample_count - 1)
    crossing = np.flatnonzero(starts % SECONDS_PER_DAY + segment_seconds > SECONDS_PER_DAY)
    batch_size = max(1, _SAMPLES_PER_BATCH // (channel_count * sample_count))
    for offset in range(0, len(crossing), batch_size):
        batch = crossing[offset : offset + batch_size]
        is_observed = dataset.count_observed_samples(last_segments[batch], 1).max(1)
        last_samples[batch] -= is_observed[:, ::-1].argmax(1)
    end_seconds = starts + last_samples * segment_seconds / sample_count
    return pd.Series(end_seconds // SECONDS_PER_DAY, subjects["subject"])
