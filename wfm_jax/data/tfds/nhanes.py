"""The TFDS builder of NHANES 2005-2006, from the files of CDC and NCHS."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar, override

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from wfm_jax.core.errors import InputError
from wfm_jax.data.tfds.builder import Builder, Example
from wfm_jax.data.tfds.xport import read_xport

_MINUTES_PER_DAY = 1440
_MINUTES_PER_WEEK = 7 * _MINUTES_PER_DAY
_NON_WEAR_MINUTES = 90
_MAX_SPIKE_MINUTES = 2
_MAX_SPIKE_COUNTS = 99
_MIN_VALID_DAY_MINUTES = 600

_PAXRAW_COLUMNS = ("SEQN", "PAXSTAT", "PAXCAL", "PAXDAY", "PAXN", "PAXINTEN", "PAXSTEP")
_MORTALITY_COLUMN_RANGES = {
    "SEQN": (0, 6),
    "eligstat": (14, 15),
    "mortstat": (15, 16),
    "ucod_leading": (16, 19),
    "diabetes_mcod": (19, 20),
    "hyperten_mcod": (20, 21),
    "permth_int": (42, 45),
    "permth_exm": (45, 48),
}
_OPTIONAL_FILE_LABELS = {
    "DEMO_D.xpt": {"RIDAGEYR": "RIDAGEYR", "RIAGENDR": "Gender"},
    "BMX_D.xpt": {"BMXBMI": "BMI"},
    "DIQ_D.xpt": {"DIQ010": "Diabetes"},
}
_CATEGORY_NAMES = {
    "Gender": {1: "Male", 2: "Female"},
    "Diabetes": {1: "Yes", 2: "No", 3: "Borderline"},
}
_NUMERIC_LABELS = (
    "PAXSTAT",
    "PAXCAL",
    "first_weekday",
    "valid_days",
    "TAC",
    *(name for name in _MORTALITY_COLUMN_RANGES if name != "SEQN"),
    "RIDAGEYR",
    "BMI",
)


class Nhanes(Builder):
    """NHANES 2005-2006 (CDC/NCHS): a week of minutes from a hip ActiGraph, with mortality."""

    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "Put CDC's PAXRAW_D.zip or PAXRAW_D.xpt there, and NCHS's "
        "NHANES_2005_2006_MORT_2019_PUBLIC.dat or its 2015 release."
    )
    RATE_HZ = 1 / 60
    UNITS: ClassVar = {"counts": "", "steps": ""}
    MASK = "wear"
    LABELS: ClassVar = dict.fromkeys(_NUMERIC_LABELS, float) | dict.fromkeys(_CATEGORY_NAMES, str)

    @override
    def read_examples(self, directory: Path) -> tuple[int, Iterator[Example]]:
        paxraw_path = self.find_files(directory, "PAXRAW_D.xpt", "PAXRAW_D.zip")[0]
        labels = self._read_labels(directory).to_dict("index")
        row_count, chunks = read_xport(paxraw_path, _PAXRAW_COLUMNS)
        weeks = (_make_example(paxraw_path, rows) for rows in _group_subjects(paxraw_path, chunks))
        examples = (week | labels.get(int(week["subject"]), {}) for week in weeks)
        return math.ceil(row_count / _MINUTES_PER_WEEK), examples

    def _read_labels(self, directory: Path) -> pd.DataFrame:
        releases = self.find_files(directory, "NHANES_2005_2006_MORT_201[59]_PUBLIC.dat")
        tables = [read_mortality(max(releases, key=lambda path: path.name.upper()))]
        for file_name, label_names in _OPTIONAL_FILE_LABELS.items():
            if paths := self.find_files(directory, file_name, required=False):
                _, chunks = read_xport(paths[0], ["SEQN", *label_names])
                table = pd.concat(chunks).rename(columns=label_names)
                tables.append(_index_by_subject(paths[0], table))
        labels = pd.concat(tables, axis=1)
        for name, category_names in _CATEGORY_NAMES.items():
            if name in labels:
                labels[name] = labels[name].map(category_names)
        return labels


def detect_wear(counts: Float[np.ndarray, " N"]) -> Bool[np.ndarray, " N"]:
    """Return whether the device was worn in each minute of the activity `counts`.

    Non-wear is any 90 minutes of zeros, of which up to 2 may have counts of 1 to 99. A missing
    minute is non-wear, and counts as a zero for its neighbors.
    """
    penalties = np.select([counts > _MAX_SPIKE_COUNTS, counts > 0], [_MAX_SPIKE_MINUTES + 1, 1], 0)
    window = np.ones(_NON_WEAR_MINUTES)
    starts_non_wear = np.convolve(penalties, window, "valid") <= _MAX_SPIKE_MINUTES
    return (np.convolve(starts_non_wear, window) == 0) & ~np.isnan(counts)


def read_mortality(path: Path) -> pd.DataFrame:
    """Return NCHS's fixed-width linked mortality file at `path`, indexed by SEQN."""
    try:
        table = pd.read_fwf(
            path,
            colspecs=list(_MORTALITY_COLUMN_RANGES.values()),
            names=list(_MORTALITY_COLUMN_RANGES),
            na_values=".",
            dtype=float,
        )
    except ValueError as error:
        raise InputError(f"{path} is not NCHS's file ({error}). Download it again.") from None
    eligible = table[table["eligstat"] == 1]
    if eligible.empty or eligible[["mortstat", "permth_int"]].isna().any(axis=None):
        raise InputError(f"{path} is truncated or is not NCHS's file. Download it again.")
    return _index_by_subject(path, table)


def _index_by_subject(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    if table["SEQN"].isna().any() or table["SEQN"].duplicated().any():
        raise InputError(f"{path} has a missing or repeated SEQN. Download it again.")
    return table.set_index("SEQN")


def _group_subjects(path: Path, chunks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Yield the rows of one subject at a time. A subject may span several `chunks`."""
    incomplete = None
    for chunk in chunks:
        rows = chunk if incomplete is None else pd.concat([incomplete, chunk])
        subject_ids = rows["SEQN"]
        if not subject_ids.is_monotonic_increasing or not (subject_ids % 1 == 0).all():
            raise InputError(f"{path} is corrupt or not in order of SEQN. Download it again.")
        *complete, incomplete = (subject_rows for _, subject_rows in rows.groupby("SEQN"))
        if len(incomplete) > _MINUTES_PER_WEEK:
            raise _make_minute_number_error(path, incomplete)
        yield from complete
    if incomplete is not None:
        yield incomplete


def _make_minute_number_error(path: Path, rows: pd.DataFrame) -> InputError:
    return InputError(
        f"{path}, SEQN {rows['SEQN'].iloc[0]:.0f}: PAXN must number distinct minutes from 1 to "
        f"{_MINUTES_PER_WEEK}. Download the file again."
    )


def _make_example(path: Path, rows: pd.DataFrame) -> Example:
    """Return one subject's week. PAXN 1 is the minute after midnight on the first day."""
    minute_numbers = rows["PAXN"]
    is_valid_number = minute_numbers.between(1, _MINUTES_PER_WEEK) & (minute_numbers % 1 == 0)
    if not is_valid_number.all() or not minute_numbers.is_unique:
        raise _make_minute_number_error(path, rows)
    week = np.full((2, _MINUTES_PER_WEEK), np.nan, np.float32)
    week[:, minute_numbers.to_numpy(int) - 1] = rows[["PAXINTEN", "PAXSTEP"]].to_numpy().T
    counts, steps = week
    is_worn = detect_wear(counts)
    first_row = rows.iloc[0]
    is_reliable = first_row["PAXSTAT"] == 1 and first_row["PAXCAL"] == 1
    wear_minutes = is_worn.reshape(-1, _MINUTES_PER_DAY).sum(1)
    is_valid_day = is_reliable & (wear_minutes >= _MIN_VALID_DAY_MINUTES)
    daily_counts = np.where(is_worn, counts, 0).reshape(-1, _MINUTES_PER_DAY).sum(1, dtype=float)
    return {
        "subject": f"{first_row['SEQN']:.0f}",
        "counts": counts,
        "steps": steps,
        "wear": is_worn,
        "PAXSTAT": first_row["PAXSTAT"],
        "PAXCAL": first_row["PAXCAL"],
        "first_weekday": first_row["PAXDAY"],
        "valid_days": is_valid_day.sum(),
        "TAC": daily_counts[is_valid_day].mean() if is_valid_day.any() else math.nan,
    }
