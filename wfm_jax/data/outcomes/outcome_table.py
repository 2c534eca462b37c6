"""The outcome table `subject, outcome, time, event`, and its conversion to and from matrices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from jaxtyping import Bool, Float32, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import Path, PathLike, open_atomic
from wfm_jax.core.table_io import escape_csv_formula, resolve_table_path
from wfm_jax.data.labels.subject_labels import find_subject_column
from wfm_jax.readers.tables.cell_parsing import is_blank, parse_flags
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.table_reader import read_chunks, read_table

_FILE_MARKER = "wfm_jax.outcomes"
_SCHEMA = pa.schema(
    {"subject": pa.string(), "outcome": pa.string(), "time": pa.float32(), "event": pa.int8()}
)
_CELLS_PER_WRITE = 2**20
# A matrix above both limits is too sparse to come from a table that lists censored subjects.
_MAX_SPARSE_CELLS = 2**26
_MAX_CELLS_PER_ROW = 50


class Outcomes(NamedTuple):
    """Right-censored outcomes of N subjects.

    Attributes:
        subjects: Subject IDs.
        names: Names of the K outcomes.
        time: Time to the event or to censoring. NaN where a subject is excluded from an outcome.
        event: Whether the event was observed. False where `time` is NaN.
    """

    subjects: list[str]
    names: list[str]
    time: Float32[np.ndarray, "N K"]
    event: Bool[np.ndarray, "N K"]

    def select_subjects(self, subject_ids: Sequence[str] | pd.Series | pd.Index) -> Outcomes:
        """Return the rows of `subject_ids` in order. An unknown ID is excluded throughout."""
        selected_ids = list(subject_ids)
        indices = pd.Index(self.subjects).get_indexer(pd.Index(selected_ids))
        time = self.time[indices]
        event = self.event[indices]
        time[indices < 0] = np.nan
        event[indices < 0] = False
        return Outcomes(selected_ids, self.names, time, event)


class _OutcomeRows(NamedTuple):
    """One chunk of the table, with subjects and outcomes dictionary-encoded."""

    subject_codes: Int[np.ndarray, " rows"]
    outcome_codes: Int[np.ndarray, " rows"]
    time: Float32[np.ndarray, " rows"]
    event: Bool[np.ndarray, " rows"]


class _DictionaryEncoder:
    """Encodes a column consistently across chunks, so each value is stored and formatted once."""

    def __init__(self) -> None:
        self._dictionary: pa.Array | None = None

    def encode_column(self, table: Table, name: str) -> Int[np.ndarray, " rows"]:
        column = table.get_column(name)
        table.reject_invalid_rows(
            name, column.isna().to_numpy(), "is empty. Fill it in or remove the row"
        )
        arrays = pa.table({"values": column})["values"].chunks
        if self._dictionary is not None:
            arrays = [self._dictionary, *arrays]
        encoded = pa.concat_arrays(arrays).dictionary_encode()
        self._dictionary = encoded.dictionary
        return encoded.indices.to_numpy()[-len(column) :].copy()

    def format_values(self) -> pd.Series:
        frame = pa.table({"value": self._dictionary}).to_pandas()
        return Table("", frame).get_text("value")


def read_outcomes(
    source: PathLike | pd.DataFrame,
    subject: str | None = None,
    decimal: str | None = None,
    keep_zero: bool = False,
) -> Outcomes:
    """Read an outcome table into matrices, with subjects and outcomes sorted.

    Times keep their unit. A row with a time of 0 or less is excluded: with an event, it marks a
    prevalent case.

    Args:
        source: Path or data frame with the columns `subject, outcome, time, event`.
        subject: Name of the subject column, if it is not `subject`.
        decimal: Decimal separator of a text file.
        keep_zero: Whether to keep a time of 0. Use it for times that were rounded down, such as
            whole months, where 0 is the first month of follow-up.

    Raises:
        InputError: If a cell is invalid, two rows conflict, or the table is implausibly sparse.
    """
    subject_encoder = _DictionaryEncoder()
    outcome_encoder = _DictionaryEncoder()
    chunks = []
    for table in iterate_table_chunks(source, decimal):
        # `subject` may be meant for another table of the same command.
        use_default = not table.find_column(subject or "") and table.find_column("subject")
        subject_column = find_subject_column(table, None if use_default else subject)
        subject_codes = subject_encoder.encode_column(table, subject_column)
        outcome_codes = outcome_encoder.encode_column(table, "outcome")
        chunks.append(_OutcomeRows(subject_codes, outcome_codes, *_parse_time_and_event(table)))
    row_of_code, subject_ids = pd.factorize(subject_encoder.format_values(), sort=True)
    column_of_code, names = pd.factorize(
        unify_spellings(outcome_encoder.format_values()), sort=True
    )
    shape = len(subject_ids), len(names)
    row_count = sum(len(chunk.time) for chunk in chunks)
    if shape[0] * shape[1] > max(_MAX_SPARSE_CELLS, _MAX_CELLS_PER_ROW * row_count):
        raise InputError(
            f"{table.source} has {shape[0]:,} subjects and {shape[1]:,} outcomes in only "
            f"{row_count:,} rows. Give a row for each subject at risk of each outcome, or run "
            "`wfm outcomes`."
        )

    time = np.full(shape, np.nan, np.float32)
    event = np.zeros(shape, bool)
    for chunk in chunks:
        cells = row_of_code[chunk.subject_codes], column_of_code[chunk.outcome_codes]
        time[cells] = chunk.time
        event[cells] = chunk.event
    # A row that a conflicting one overwrote now differs. Bits are compared, so NaN equals NaN.
    for chunk in chunks:
        cells = row_of_code[chunk.subject_codes], column_of_code[chunk.outcome_codes]
        differs = time[cells].view(np.int32) != chunk.time.view(np.int32)
        differs |= event[cells] != chunk.event
        if differs.any():
            row, column = (indices[differs.argmax()] for indices in cells)
            raise InputError(
                f"{table.source}: subject '{subject_ids[row]}' has conflicting rows for "
                f"'{names[column]}'. Keep one, with the time of the first event."
            )
    _exclude_prevalent_cases(time, event, keep_zero, table.source)
    return Outcomes(subject_ids.tolist(), names.tolist(), time, event)


def iterate_table_chunks(
    source: PathLike | pd.DataFrame, decimal: str | None = None
) -> Iterator[Table]:
    """Yield the file `source` in chunks, parsed with `decimal`. A data frame is one chunk."""
    if isinstance(source, pd.DataFrame):
        yield read_table(source, decimal)
    else:
        yield from read_chunks(source, decimal)


def unify_spellings(names: pd.Series) -> pd.Series:
    """Give `names` that differ only in case or Unicode form one spelling, whatever their order."""
    return names.groupby(names.str.normalize("NFKC").str.casefold()).transform("max")


def check_output_path(path: Path) -> None:
    """Raise InputError unless an outcome table may be written to `path`."""
    resolve_table_path(path, _FILE_MARKER)


def write_outcomes(outcomes: Outcomes, path: Path) -> None:
    """Write `outcomes` atomically to the CSV or Parquet file `path`, without excluded cells."""
    check_output_path(path)
    with open_atomic(path) as file:
        if path.suffix.lower() == ".csv":
            outcomes = outcomes._replace(
                subjects=[escape_csv_formula(subject_id) for subject_id in outcomes.subjects],
                names=[escape_csv_formula(name) for name in outcomes.names],
            )
            writer = pyarrow.csv.CSVWriter(file, _SCHEMA)
        else:
            schema = _SCHEMA.with_metadata({_FILE_MARKER: "1"})
            writer = pq.ParquetWriter(file, schema, compression="zstd")
        with writer:
            for table in _iterate_long_format(outcomes):
                writer.write_table(table)


def _parse_time_and_event(
    table: Table,
) -> tuple[Float32[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    time = table.parse_numbers("time")
    column = table.get_column("event")
    if column.dtype.kind in "biuf":
        flags = column.to_numpy(float, na_value=np.nan)
        has_no_flag = column.isna().to_numpy()
    else:
        codes, unique_texts = pd.factorize(table.get_text("event").fillna(""))
        texts = pd.Series(unique_texts).str.replace(r",(0|00)$", "", regex=True)  # 1,0 is 1
        flags = parse_flags(texts.where(~texts.str.contains(",")))[codes]
        has_no_flag = is_blank(texts).to_numpy()[codes]
    has_no_time = np.isnan(time)
    is_event = flags == 1
    is_invalid = (flags != 0) & ~is_event & ~(has_no_flag & has_no_time)
    table.reject_invalid_rows(
        "event", is_invalid, "is not 1 or 0, true or false, yes or no. Correct it"
    )
    table.reject_invalid_rows(
        "time", has_no_time & is_event, "gives no time for an event. Fill it in or remove the row"
    )
    table.reject_invalid_rows(
        "time", np.abs(time) > np.finfo(np.float32).max, "is too large. Correct it"
    )
    return (time + 0.0).astype(np.float32), is_event  # Adding 0.0 turns -0.0 into 0.0.


def _exclude_prevalent_cases(
    time: Float32[np.ndarray, "N K"], event: Bool[np.ndarray, "N K"], keep_zero: bool, source: str
) -> None:
    """Exclude, in place, the cells whose follow-up ends before it starts."""
    if not keep_zero and (zero_count := np.count_nonzero(event[time == 0])):
        logger.info(
            f"{source}: {zero_count:,} events at time 0 count as prevalent, and are excluded. If 0 "
            "is the first month or year of follow-up, pass --keep-zero."
        )
    is_excluded = time < 0 if keep_zero else time <= 0
    time[is_excluded] = np.nan
    event[is_excluded] = False
    included_count = np.count_nonzero(~np.isnan(time))
    if included_count == 0:
        raise InputError(f"{source} has no time above 0. Count time from the end of wear.")
    if np.count_nonzero(event) == included_count:
        logger.info(
            f"{source}: every row is an event. Subjects with no row are excluded, not censored."
        )


def _iterate_long_format(outcomes: Outcomes) -> Iterator[pa.Table]:
    subject_ids = pa.array(outcomes.subjects)
    names = pa.array(outcomes.names)
    chunk_size = max(1, _CELLS_PER_WRITE // len(names))
    for start in range(0, len(subject_ids), chunk_size):
        time = outcomes.time[start : start + chunk_size]
        event = outcomes.event[start : start + chunk_size]
        rows, columns = np.nonzero(~np.isnan(time))
        arrays = [
            subject_ids.take(start + rows),
            names.take(columns),
            time[rows, columns],
            event[rows, columns].view("i1"),
        ]
        yield pa.table(arrays, schema=_SCHEMA)
