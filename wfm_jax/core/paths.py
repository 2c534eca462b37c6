"""Local and remote paths, atomic writes, and the check that protects existing files."""

import os
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from typing import IO, Any

from etils import epath

from wfm_jax.core.errors import InputError

Path = epath.Path
type PathLike = str | os.PathLike[str]

REMOTE_PATH_MARKER = "://"
PARTIAL_SUFFIX = ".wfm-partial"
"""Suffix of the temporary file that `open_atomic` writes before it renames it."""

# A file marker is in the header of an image or page, and in the footer of a Parquet file.
_HEADER_BYTES = 2**12
_FOOTER_BYTES = 2**20


def is_remote(path: PathLike) -> bool:
    """Return whether `path` is a URL, such as `gs://bucket/name`."""
    return REMOTE_PATH_MARKER in os.fspath(path)


def check_path_type(path: object) -> None:
    """Raise InputError unless `path` is a string or an `os.PathLike`."""
    if isinstance(path, str | os.PathLike):
        return
    remedy = "Pass the path of the directory or file that contains it."
    if hasattr(path, "__array__") or isinstance(path, dict | list | float):
        remedy = (
            'Pass signals to `ingest` as {"ppg": array, "subject": ids}. Pass labels and features '
            "as data frames with a `subject` column."
        )
    raise InputError(f"Expected a path, got {type(path).__name__}. {remedy}")


def to_path(path: PathLike) -> Path:
    """Return `path` as a `Path`. A local path is made absolute, with `~` expanded."""
    check_path_type(path)
    if is_remote(path):
        return Path(path)
    return Path(os.path.abspath(os.path.expanduser(path)))


def get_cache_directory() -> Path:
    """Return the `wfm_jax` directory under `$XDG_CACHE_HOME`, or under `~/.cache` if unset."""
    return to_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "wfm_jax"


@contextmanager
def open_atomic(path: Path, concurrent: bool = False) -> Generator[IO[Any]]:
    """Yield a binary file that replaces `path` when the block exits without an exception.

    A reader sees the old file or the new one, never a partial write. Missing parent
    directories are created. Set `concurrent` if other processes may write `path` at the same time:
    the temporary file then has a unique name, but is left behind if the process is killed.
    """
    unique_suffix = f".{uuid.uuid4().hex}" if concurrent else ""
    partial_path = path.with_name(path.name + unique_suffix + PARTIAL_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial_path.open("wb") as file:
            yield file
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace `path` atomically with `content`. A string is encoded as UTF-8."""
    with open_atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def check_overwrite_allowed(path: Path, file_marker: str) -> None:
    """Raise InputError if `path` exists and lacks `file_marker`, which shows wfm_jax wrote it."""
    if not path.exists():
        return
    if not path.is_dir():
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            file.seek(max(0, path.stat().length - _FOOTER_BYTES))
            footer = file.read()
        if file_marker.encode() in header + footer:
            return
    raise InputError(f"{path} already exists and would be overwritten. Pass another output path.")
