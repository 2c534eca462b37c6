"""Reading and writing Parquet and CSV tables."""

from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import Path, PathLike, check_overwrite_allowed, open_atomic, to_path

FORMULA_PREFIXES = tuple("=+-@\t\r")
"""A spreadsheet evaluates a CSV cell that starts with one of these characters."""


def write_parquet(path: Path, table: pa.Table) -> None:
    """Write `table` atomically to `path`, compressed with Zstandard."""
    with open_atomic(path) as file:
        pq.write_table(table, file, compression="zstd")


def write_marked_parquet(path: Path, frame: pd.DataFrame, file_marker: str) -> None:
    """Write `frame` to `path` with the `file_marker` that `check_overwrite_allowed` accepts."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    write_parquet(path, table.replace_schema_metadata({file_marker: "1"}))


def read_parquet(path: Path) -> pa.Table:
    """Return the table in `path`, or raise InputError if the file is missing or corrupt."""
    if not path.exists():
        raise InputError(f"{path} is missing. Check the path, or restore it from a backup.")
    try:
        return pq.read_table(pa.BufferReader(path.read_bytes()))
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{path} is corrupt ({error}). Restore it from a backup.") from None


def read_parquet_column_names(path: Path) -> list[str]:
    """Return the column names of the Parquet file `path`, reading only its schema."""
    try:
        with path.open("rb") as file:
            return pq.read_schema(file).names
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{path} is missing or corrupt ({error}).") from None


def escape_csv_formula(cell: Any) -> Any:
    """Return `cell`, prefixed with `'` if it is text that a spreadsheet would evaluate."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def format_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV text without its index, with formulas escaped in cells and headers."""
    escaped = frame.map(escape_csv_formula).rename(columns=escape_csv_formula)
    # The writer quotes a cell only for characters of the line terminator, so give it both.
    return escaped.to_csv(index=False, lineterminator="\r\n").replace("\r\n", "\n")


def resolve_table_path(output_path: PathLike, file_marker: str) -> Path:
    """Validate the output path of a CSV or Parquet table.

    Args:
        output_path: The value of `--out`.
        file_marker: Marker that allows an existing Parquet file to be replaced. CSV has no
            metadata to store it in, so an existing CSV file is never replaced.

    Returns:
        `output_path` as a `Path`.

    Raises:
        InputError: If the suffix is unsupported, or the file exists without `file_marker`.
    """
    path = to_path(output_path)
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--out must end with .parquet or .csv, got {path}.")
    check_overwrite_allowed(path, file_marker)
    return path
