"""Column lookup and date parsing for the tables of diagnoses, codes and follow-up dates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import normalize_name, parse_name_list
from wfm_jax.data.labels.subject_labels import find_subject_column
from wfm_jax.readers.tables.cell_parsing import is_blank
from wfm_jax.readers.tables.table import Table

_CODE_COLUMNS = (
    "code",
    "icd10",
    "icd_10",
    "icd",
    "icd_code",
    "diagnosis_code",
    "diag_icd10",
    "diagnosis",
)
# Any number but one of 8 digits, such as 20150331. Spreadsheets, SAS, Stata and R each count days
# from a different epoch.
_DAY_COUNT_PATTERN = r"-?(\d{1,7}|\d{9,})([.,]\d+)?"


class ColumnNames(NamedTuple):
    """The user's column names. None selects a conventional name.

    `subject` and `code` occur in several tables, so each may be a list of alternatives: `A,B`.
    """

    subject: str | None = None
    code: str | None = None
    date: str | None = None
    outcome: str | None = None
    wear: str | None = None
    death: str | None = None
    censor: str | None = None


def find_column(table: Table, requested: str | None, candidates: Sequence[str]) -> str | None:
    """Return the column `requested` of `table`, or else the first of `candidates` that it has."""
    if requested:
        return str(table.get_column(requested).name)
    # Underscores are optional, so that DeathDate matches death_date.
    by_joined_name = {normalize_name(name).replace("_", ""): name for name in table.column_names}
    for candidate in candidates:
        if name := table.find_column(candidate) or by_joined_name.get(candidate.replace("_", "")):
            return name
    return None


def resolve_column(
    table: Table, requested: str | None, candidates: Sequence[str], remedy: str
) -> str:
    """Return the result of `find_column`, or raise an InputError that ends with `remedy`."""
    name = find_column(table, requested, candidates)
    if name is None:
        raise InputError(
            f"{table.source}: no column '{candidates[0]}' among "
            f"{format_list(table.column_names, 12)}. {remedy}."
        )
    return name


def resolve_subject_column(table: Table, columns: ColumnNames) -> str:
    """Return the column of `table` with subject IDs, preferring one of `columns.subject`."""
    return find_subject_column(table, table.find_column(*parse_name_list(columns.subject)))


def resolve_code_column(table: Table, columns: ColumnNames) -> str:
    """Return the column of `table` with diagnosis codes, preferring one of `columns.code`."""
    candidates = [*parse_name_list(columns.code), *_CODE_COLUMNS]
    return resolve_column(table, None, candidates, "Name it with --code")


def parse_day_column(table: Table, name: str, date_order: str | None) -> Float[np.ndarray, " rows"]:
    """Return column `name` of `table` as days from the Unix epoch, with NaN for blank cells.

    Raises:
        InputError: If a cell is not a date, or is ambiguous and `date_order` is None.
    """
    # Each distinct value is parsed once, at its first row, which error messages then name.
    codes, _ = pd.factorize(table.get_column(name), use_na_sentinel=False)
    is_first = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
    distinct = Table(table.source, table.frame.loc[is_first, [name]])
    is_filled = ~is_blank(distinct.get_text(name)).to_numpy()
    days = np.full(len(is_filled), np.nan)
    if is_filled.any():
        filled = distinct.select_rows(is_filled)
        is_number = filled.get_text(name).str.fullmatch(_DAY_COUNT_PATTERN).to_numpy()
        filled.reject_invalid_rows(
            name, is_number, "is a number, not a date. Write dates as 2015-03-31"
        )
        times = filled.parse_times(name, date_order)[0]
        days[is_filled] = times.astype("M8[D]").astype(np.int64)
    return days[codes]


def to_epoch_day(date: str) -> int:
    """Return the days from the Unix epoch to `date`: an ISO 8601 date, a year or `today`."""
    return int(np.datetime64(date, "D").astype(np.int64))
