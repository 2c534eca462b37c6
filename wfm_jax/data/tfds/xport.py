"""Reading of SAS transport (XPORT) files, as CDC publishes them."""

import struct
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.containers import READ_ERRORS

CHUNK_ROWS = 2**16
_ZERO_THRESHOLD = 1e-78  # pandas reads a zero as 5.4e-79, the format's smallest number.
_DECODING_ERRORS = (*READ_ERRORS, TypeError, KeyError, ArithmeticError, UserWarning, struct.error)


def read_xport(path: Path, columns: Sequence[str]) -> tuple[int, Iterator[pd.DataFrame]]:
    """Return the row count of the file `path`, and an iterator over chunks of numeric `columns`.

    `path` may also be a zip archive with one such file.

    Raises:
        InputError: If the file is corrupt or empty, or lacks one of `columns`.
    """
    with ExitStack() as stack, _translate_errors(path), warnings.catch_warnings():
        warnings.filterwarnings("error", "xport file may be corrupted")
        reader: Any = pd.read_sas(
            _open_stream(path, stack), format="xport", encoding="latin-1", chunksize=CHUNK_ROWS
        )
        numeric_names = [
            field["name"].decode() for field in reader.fields if field["ntype"] == "numeric"
        ]
        for name in columns:
            if name not in numeric_names:
                raise InputError(f"{path} has no variable {name}. Use CDC's file unchanged.")
        if reader.nobs <= 0:
            raise InputError(f"{path} has no rows. Download it again.")
        return reader.nobs, _iterate_chunks(path, reader, list(columns), stack.pop_all())


def _open_stream(path: Path, stack: ExitStack) -> Any:
    if path.suffix.lower() != ".zip":
        return stack.enter_context(path.open("rb"))
    archive = stack.enter_context(limits.open_zip(path))
    members = [name for name in archive.namelist() if name.lower().endswith(".xpt")]
    if len(members) != 1:
        raise InputError(f"{path} contains {len(members)} .xpt files, not one. Unpack it first.")
    return stack.enter_context(archive.open(members[0]))


def _iterate_chunks(
    path: Path, reader: Any, columns: list[str], stack: ExitStack
) -> Iterator[pd.DataFrame]:
    with stack, _translate_errors(path):
        for chunk in reader:
            values = chunk[columns]
            yield values.mask(values.abs() < _ZERO_THRESHOLD, 0.0)


@contextmanager
def _translate_errors(path: Path) -> Generator[None]:
    """Convert the exceptions that a corrupt file causes in pandas or zipfile to InputError."""
    try:
        yield
    except InputError:
        raise
    except _DECODING_ERRORS as error:
        remedy = "Unpack it, or download" if path.suffix.lower() == ".zip" else "Download"
        raise InputError(
            f"{path} is not a complete SAS transport file ({error}). {remedy} it again."
        ) from None
