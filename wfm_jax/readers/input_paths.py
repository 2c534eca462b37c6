"""Conversion of the data arguments of the Python API, including in-memory data, to paths."""

import os
import tempfile
import zipfile
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import find_name
from wfm_jax.core.paths import PathLike, check_path_type

type Paths = PathLike | Sequence[PathLike]
"""One path or several."""
type Sources = Paths | Mapping[str, Any] | pd.DataFrame
"""Paths, a dictionary of arrays with a row for each recording, or a data frame."""


def to_path_list(paths: Paths) -> list[PathLike]:
    """Return `paths` as a list, or raise InputError if it is empty or holds something else."""
    is_single = isinstance(paths, str | bytes | os.PathLike | Mapping)
    is_sequence = isinstance(paths, Iterable) and getattr(paths, "ndim", 1) == 1 and not is_single
    items: Any = paths if is_sequence else [paths]
    path_list = list(items)
    if not path_list:
        raise InputError("The list of paths is empty. Name at least one.")
    for path in path_list:
        check_path_type(path)
    return path_list


def is_in_memory(sources: Sources) -> bool:
    """Return whether `sources` is a dictionary of arrays or a data frame, rather than paths."""
    return isinstance(sources, Mapping | pd.DataFrame)


@contextmanager
def open_as_paths(sources: Any, subject_column: str | None = None) -> Generator[list[PathLike]]:
    """Provide `sources` as files, writing in-memory data to a temporary file.

    Args:
        sources: Paths, a dictionary of arrays (written as `.npz`) or a data frame (as Parquet).
        subject_column: The column or key of in-memory data that holds the subject ids. Defaults to
            `subject`.

    Yields:
        The paths.

    Raises:
        InputError: If in-memory data have no subject ids.
    """
    if not is_in_memory(sources):
        yield to_path_list(sources)
        return
    content = _flatten_frame(sources) if isinstance(sources, pd.DataFrame) else sources
    names = [str(name) for name in content]
    requested_column = subject_column or "subject"
    id_name = find_name(requested_column, names)
    if not id_name:
        # There is no file name to fall back on, and one subject must not land in two folds.
        raise InputError(
            f"The data have no '{requested_column}' among {format_list(names)}. Add it, or name "
            "the one that holds the subject ids with subject=."
        )
    with tempfile.TemporaryDirectory() as scratch_directory:
        if isinstance(content, pd.DataFrame):
            path = Path(scratch_directory, "table.parquet")
            content.to_parquet(path)
        else:
            path = Path(scratch_directory, "arrays.npz")
            _write_npz(path, content, id_name)
        yield [os.fspath(path)]


def _flatten_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn named and time-valued index levels into columns, and give each column one type."""
    index_columns: dict[Any, pd.Index] = {}
    for level_number in range(frame.index.nlevels):
        level = frame.index.get_level_values(level_number)
        name = level.name or ("time" if level.dtype.kind in "mM" else None)
        if name and name not in frame:
            index_columns[name] = level
    flat = frame.reset_index(drop=True).assign(**index_columns).rename(columns=str).infer_objects()
    return flat.astype({name: "str" for name, dtype in flat.dtypes.items() if dtype == np.object_})


def _write_npz(path: Path, arrays: Mapping[Any, Any], id_name: str) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would reject a key named `file`
        for key, values in arrays.items():
            name = str(key)
            array = _to_id_array(values) if name == id_name else _to_plain_array(name, values)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _to_id_array(ids: Any) -> np.ndarray:
    """Return `ids` as strings, with the empty string for a missing one."""
    if not np.ndim(ids):
        return np.array(str(ids))
    return pd.Series(np.ravel(np.asarray(ids, object))).astype("str").fillna("").to_numpy(str)


def _to_plain_array(name: str, values: Any) -> np.ndarray:
    """Remove what an `.npz` cannot hold: masks, and Python objects such as pandas text."""
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values.tolist() if isinstance(values, pd.Series) else values)
    except ValueError:
        raise InputError(f"The rows of '{name}' differ in length. Pad them with NaN.") from None
    if array.dtype != object:
        return array
    cells = pd.Series(array.ravel()).convert_dtypes()
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(float, na_value=np.nan).reshape(array.shape)
    return cells.astype("str").fillna("").to_numpy(str).reshape(array.shape)
