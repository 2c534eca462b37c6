"""Uniform access to the files in a directory, the members of a zip archive, or a single file."""

import contextlib
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable
from functools import partial
from pathlib import Path
from typing import IO

from wfm_jax.readers import limits

type FileOpener = Callable[[], IO[bytes]]

READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)
"""The exceptions that opening or reading a corrupt file or zip member can raise."""


def make_opener(path: Path) -> FileOpener:
    """Return a function that opens `path` for binary reading."""
    return lambda: path.open("rb")


@contextlib.contextmanager
def open_container(
    path: Path, list_files: Callable[[Path], Iterable[Path]]
) -> Generator[dict[str, FileOpener]]:
    """Open a directory, a zip archive or a single file as a collection of files.

    Args:
        path: The directory, archive or file.
        list_files: Returns the candidate files of a directory. It is not called for an archive.

    Yields:
        An opener for each file, keyed by its relative POSIX path. The openers of an archive are
        valid only inside the context.
    """
    if path.is_dir():
        files = [file for file in list_files(path) if file.is_file()]
        yield {file.relative_to(path).as_posix(): make_opener(file) for file in files}
    elif path.suffix.lower() == ".zip":
        with limits.open_zip(path) as archive:
            names = [name for name in archive.namelist() if "__MACOSX/" not in name]
            yield {name: partial(archive.open, name) for name in names}
    else:
        yield {path.name: make_opener(path)}


def read_head(open_file: FileOpener, byte_count: int = 1024) -> bytes:
    """Return the first `byte_count` bytes of the file that `open_file` opens, or none on error."""
    with contextlib.suppress(*READ_ERRORS), open_file() as file:
        return file.read(byte_count)
    return b""


def infer_subject_id(path: Path, generic_pattern: str) -> str:
    """Return the last component of `path` that the regex `generic_pattern` does not match.

    The pattern describes the names that every export of a format has. Matching ignores case and
    the suffixes of exports. If every component matches, the result is the stem of `path`.
    """
    for component in reversed(Path(os.path.abspath(path)).parts[1:]):
        name = re.sub(r"(?i)\.(zip|xml|json|csv)$", "", component)
        if not re.fullmatch(generic_pattern, name, re.IGNORECASE):
            return name
    return path.stem
