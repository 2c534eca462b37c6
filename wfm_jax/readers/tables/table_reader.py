"""Loads CSV, Parquet and Excel files. Sensor data, labels, splits and run tables all use it."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from wfm_jax.core.errors import InputError
from wfm_jax.core.imports import import_extra
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import Path, to_path
from wfm_jax.readers import limits
from wfm_jax.readers.tables.headers import TableHeader, strip_cells
from wfm_jax.readers.tables.table import Table

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")
CHUNK_CELLS = 2**19
"""The approximate number of cells in each chunk that `read_chunks` yields."""

_MIN_TEXT_CHUNK_ROWS = 100
_SNIFF_BYTES = 2**20
_SNIFF_LINES = 1000
_MAX_COLUMNS = 20_000
_MAX_SINGLE_ROW_COLUMNS = 64  # A file with one longer line of numbers is a signal, not a row.
_MAX_CAUSE_LINES = 3
_MAX_CAUSE_CHARACTERS = 300
_DEFAULT_SOURCE = "the table"
# The separator is the first whose pattern occurs in most lines. The comma follows the other
# punctuation because it may be a decimal separator. The pattern of the semicolon does not match
# the WISDM dataset, whose comma-separated lines end with one.
_SEPARATOR_PATTERNS = {
    "\t": b"\t",
    ";": b";.|^[^,]*,?[^,]*;$",
    "|": rb"\|",
    ",": b",",
    " ": rb"^\s*[-+.\deE]+( +[-+.\deE]+)+\s*$",
}


def read_table(source: Any, decimal: str | None = None, names: Sequence[str] = ()) -> Table:
    """Load a whole table, without its empty rows.

    Args:
        source: The path of a file, or a data frame.
        decimal: The decimal separator, or None to infer it.
        names: The column names of a file that has no header.

    Returns:
        The table.

    Raises:
        InputError: If the table is missing, unreadable or empty, or has duplicate column names.
    """
    if isinstance(source, pd.DataFrame):
        table = Table(_DEFAULT_SOURCE, _normalize_frame(source).dropna(how="all"), decimal)
        _validate_table(table)
        return table
    chunks = list(read_chunks(source, decimal, names))
    if len(chunks) == 1:
        return chunks[0]
    return replace(chunks[0], frame=pd.concat([chunk.frame for chunk in chunks]))


def make_table(frame: pd.DataFrame, source: str = _DEFAULT_SOURCE) -> Table:
    """Return `frame` as a table named `source`. Unlike `read_table`, this keeps empty rows."""
    table = Table(source, _normalize_frame(frame))
    _validate_table(table)
    return table


def read_chunks(
    source: str | os.PathLike[str],
    decimal: str | None = None,
    names: Sequence[str] = (),
    keep_empty_rows: bool = False,
) -> Iterator[Table]:
    """Load a table in chunks of bounded size. A sheet of a workbook is always one chunk.

    Args:
        source: The path of the file.
        decimal: The decimal separator, or None to infer it.
        names: The column names of a file that has no header.
        keep_empty_rows: Whether to keep rows whose cells are all empty. In a table sampled at a
            fixed rate, such a row is a missing sample.

    Yields:
        At least one chunk. No chunk is empty.

    Raises:
        InputError: If the file is missing, unreadable or empty, or has duplicate column names.
    """
    path = to_path(source)
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file. Check the path.")
    table = Table(os.fspath(source), pd.DataFrame())
    had_decimal_commas = False
    try:
        for frame in _read_frames(path, names, keep_empty_rows):
            if frame.empty:
                continue
            table = Table(str(path), frame, decimal, had_decimal_commas)
            _validate_table(table)
            yield table
            had_decimal_commas = table.uses_decimal_commas
    except InputError:
        raise
    except (ValueError, pa.ArrowException, OSError, EOFError, zlib.error) as error:
        cause = " ".join(str(error).splitlines()[:_MAX_CAUSE_LINES])[:_MAX_CAUSE_CHARACTERS]
        raise InputError(
            f"{path} cannot be read as a table. Save it as UTF-8 CSV or as Parquet. ({cause})"
        ) from None
    _validate_table(table)  # Raises if no chunk replaced the initial, empty table.


def _read_frames(path: Path, names: Sequence[str], keep_empty_rows: bool) -> Iterator[pd.DataFrame]:
    """Yield the data rows of `path` in chunks, with named columns and 1-based row numbers."""
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        for frame in _read_parquet_frames(path):
            yield frame if keep_empty_rows else frame.dropna(how="all")
        return
    if suffix in WORKBOOK_SUFFIXES:
        text_frames = _read_sheets(path)
    else:
        text_frames = _read_delimited_frames(path, keep_empty_rows)
    header = None
    for text_frame in text_frames:
        rows = text_frame.apply(strip_cells).set_axis(text_frame.index + 1)
        if header is None and rows.notna().any(axis=None):
            header = TableHeader.from_rows(str(path), rows.dropna(how="all"), names)
        if header:
            yield header.extract_body(rows if keep_empty_rows else rows.dropna(how="all"))


def _read_parquet_frames(path: Path) -> Iterator[pd.DataFrame]:
    row_offset = 0
    with path.open("rb") as stream, pq.ParquetFile(stream, pre_buffer=False) as file:
        rows_per_chunk = max(1, CHUNK_CELLS // max(1, len(file.schema_arrow)))
        for batch in file.iter_batches(rows_per_chunk):
            yield _normalize_frame(batch.to_pandas(), row_offset)
            row_offset += len(batch)


def _read_delimited_frames(path: Path, keep_empty_rows: bool) -> Iterator[pd.DataFrame]:
    """Yield all rows of a text file in chunks, with every cell as text."""
    with path.open("rb") as file:
        dialect = _detect_dialect(limits.open_decompressed(file, path).read(_SNIFF_BYTES), path)
    column_count = len(dialect["names"])
    with (
        path.open("rb") as file,
        pd.read_csv(
            limits.open_decompressed(file, path),
            dtype="str",
            na_filter=False,
            # A blank line is a missing sample only in a table with a single column.
            skip_blank_lines=keep_empty_rows and column_count > 1,
            skipinitialspace=True,
            chunksize=max(_MIN_TEXT_CHUNK_ROWS, CHUNK_CELLS // column_count),
            **dialect,
        ) as chunks,
    ):
        yield from chunks


def _detect_dialect(head: bytes, path: Path) -> dict[str, Any]:
    """Return the `pd.read_csv` arguments for the separator and the column count of `head`.

    Library sniffers are not used, because they mistake a title for the header.
    """
    unquoted_lines = re.sub(rb'"[^"]*"', b"", head).splitlines()[:_SNIFF_LINES]
    lines = [line for line in unquoted_lines if line.strip()]
    separator = _detect_separator(lines)
    column_count = 1 + max((line.count(separator.encode()) for line in lines), default=0)
    is_one_long_line = len(lines) == 1 and column_count > _MAX_SINGLE_ROW_COLUMNS
    if is_one_long_line and re.fullmatch(rb"[-+.\deEnNaA\s,;|]+", lines[0]):
        # Read the signal as one column: the separator ends a row, and an unused byte separates.
        return {"sep": "\x1f", "lineterminator": separator, "names": [0]}
    if column_count > _MAX_COLUMNS or (len(head) == _SNIFF_BYTES and len(lines) < 2):
        raise InputError(
            f"{path} has more than {_MAX_COLUMNS:,} columns, or a line of over 1 MB. "
            "Save it with a row for each time, or as NumPy arrays."
        )
    return {"sep": separator, "names": range(column_count)}


def _detect_separator(lines: list[bytes]) -> str:
    for separator, pattern in _SEPARATOR_PATTERNS.items():
        match_count = sum(bool(re.search(pattern, line)) for line in lines)
        if 2 * match_count > len(lines):
            return separator
    return ","


def _read_sheets(path: Path) -> Iterator[pd.DataFrame]:
    """Yield as text the first sheet that holds a table, and later sheets with the same top row."""
    calamine = import_extra("python_calamine", "excel")
    with path.open("rb") as file:
        limits.open_zip(file, path).close()  # A workbook is a zip archive, so those limits apply.
        try:
            sheets = pd.read_excel(
                file, sheet_name=None, header=None, dtype=object, engine="calamine", na_filter=False
            )
        except calamine.CalamineError as error:
            raise ValueError(error) from None
    tables = {name: sheet for name, sheet in sheets.items() if min(sheet.shape) > 1} or sheets
    top_row = next(iter(tables.values())).head(1)
    row_offset = 0
    for name, sheet in tables.items():
        if sheet.head(1).equals(top_row):
            yield sheet.map(str).astype("str").set_axis(sheet.index + row_offset)
            row_offset += len(sheet)
        else:
            logger.info(f"{path}: the sheet '{name}' has different columns, and is skipped.")


def _normalize_frame(frame: pd.DataFrame, row_offset: int = 0) -> pd.DataFrame:
    """Return a typed `frame` in the form of `Table.frame`, with rows from `row_offset + 1`.

    A named index becomes columns, durations become seconds, and any column that holds neither
    numbers nor datetimes becomes stripped text.
    """
    has_named_index = any(name is not None for name in frame.index.names)
    frame = frame.reset_index(drop=not has_named_index).rename(columns=str)
    frame = frame.set_axis(frame.index + row_offset + 1)
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind == "m":
            frame.isetitem(position, column.dt.total_seconds())
        elif column.dtype.kind not in "biufM":
            frame.isetitem(position, strip_cells(column.astype("str")))
    return frame


def _validate_table(table: Table) -> None:
    if not len(table.frame):
        raise InputError(f"{table.source} is empty: it has no rows of data. Remove or replace it.")
    columns = table.frame.columns
    if columns.has_duplicates:
        name = columns[columns.duplicated()][0]
        raise InputError(f"{table.source}: two columns are named '{name}'. Rename one.")
