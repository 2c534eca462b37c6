"""The text arguments and the output tables of `classify`, `retrieve` and `caption`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import Path, PathLike, to_path, write_atomic
from wfm_jax.core.table_io import format_csv, resolve_table_path, write_marked_parquet

_FILE_MARKER = "wfm_jax.language"
_SEGMENT_COLUMNS = ["subject", "start", "offset_s", "seen"]


def collect_texts(texts: str | Sequence[str], text_file: PathLike | None = None) -> list[str]:
    """Return `texts` as a list, followed by the non-blank lines of the UTF-8 `text_file`."""
    collected = [texts] if isinstance(texts, str) else [str(text) for text in texts]
    if text_file is None:
        return collected
    try:
        content = to_path(text_file).read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{text_file} cannot be read as UTF-8 text ({error}). Check its path and encoding."
        ) from None
    lines = [line.strip() for line in content.splitlines() if line.strip()]
    if not lines:
        raise InputError(f"{text_file} is empty. Write one text on each line.")
    return collected + lines


def resolve_output_path(output_path: PathLike | None) -> Path | None:
    """Return `output_path` after checking that a table may be written there, or None for None."""
    return None if output_path is None else resolve_table_path(output_path, _FILE_MARKER)


def make_output_table(segment_rows: pd.DataFrame, columns: dict[str, Any]) -> pd.DataFrame:
    """Return the columns that identify each of `segment_rows`, followed by `columns`."""
    identifiers = segment_rows[_SEGMENT_COLUMNS].reset_index(drop=True)
    return pd.concat([identifiers, pd.DataFrame(columns)], axis=1)


def write_output_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` as CSV or Parquet, according to the suffix of `path`."""
    if path.suffix.lower() == ".csv":
        write_atomic(path, format_csv(table))
    else:
        write_marked_parquet(path, table, _FILE_MARKER)


def to_json_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of an output `table`, with ISO 8601 times and None for missing values."""
    table = table.assign(start=table["start"].map(lambda time: time.isoformat(), "ignore"))
    return table.astype(object).where(table.notna(), None).to_dict("records")
