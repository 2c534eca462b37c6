"""The registry of file formats: finds the input files and selects the reader of each."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from wfm_jax.core.errors import InputError
from wfm_jax.core.imports import import_object
from wfm_jax.readers import arrays, limits
from wfm_jax.readers.clinical import edf, wfdb_records
from wfm_jax.readers.consumer import apple_health, fitbit
from wfm_jax.readers.devices import actigraph, actilife, axivity, empatica, geneactiv
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Recording
from wfm_jax.readers.tables import sensor_table
from wfm_jax.readers.tfds import reader as tfds_reader

FORMATS = (
    wfdb_records,
    edf,
    axivity,
    geneactiv,
    actigraph,
    actilife,
    empatica,
    apple_health,
    fitbit,
    tfds_reader,
    arrays,
    sensor_table,
)
"""The format modules in detection order. Each defines `can_read` and `read_recordings`.

`sensor_table` is last, because several of the other formats are also CSV files.
"""

_FORMAT_NAMES = (
    "CSV, TSV, Parquet, xlsx, NumPy, WFDB, EDF, BDF, .cwa, .bin, .gt3x, or an Empatica E4, "
    "Apple Health or Fitbit export"
)
_IGNORED_NAMES = re.compile(r"(?i)[.~].*|__MACOSX|(readme|licen[cs]e|sha\d*sums|md5sums)\b.*")
_OUTPUT_MANIFESTS = ("dataset.json", "run.json")
_TFDS_PREFIX = "tfds:"


def detect_format(path: Path) -> ModuleType | None:
    """Return the first module in `FORMATS` that can read `path`, or None."""
    return next((module for module in FORMATS if module.can_read(path)), None)


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Return the recordings in `path`, read with `options.reader` or the detected format.

    A file of unknown format is read as a table.
    """
    if options.reader:
        return iter(import_object(options.reader)(path, options))
    format_module = detect_format(path) or sensor_table
    return format_module.read_recordings(path, options)


def find_files(
    sources: Sequence[str | os.PathLike[str]],
    exclude: Sequence[str | os.PathLike[str]] = (),
    any_format: bool = False,
) -> list[Path]:
    """List the input files of an ingest.

    Args:
        sources: Files, directories to search recursively, or `tfds:NAME` references.
        exclude: Paths to omit from the result.
        any_format: Whether to accept a source that contains no file of a known format.

    Returns:
        One path for each input, without duplicates. The directory of an export or of a TFDS
        dataset is one input. A WFDB record is represented by its top-level header.

    Raises:
        InputError: If a source does not exist, is nested too deeply, or has no readable file.
    """
    paths_by_real_path: dict[Path, Path] = {}
    for source in map(str, sources):
        source_paths = list(_walk_inputs(_resolve_source(source), ancestors=()))
        if not any(any_format or detect_format(path) for path in source_paths):
            raise InputError(f"{source} has no file in a supported format. Pass {_FORMAT_NAMES}.")
        paths_by_real_path |= {path.resolve(): path for path in source_paths}

    excluded = list(exclude)
    for path in paths_by_real_path.values():
        if wfdb_records.can_read(path):
            excluded += wfdb_records.list_record_files(path)
    excluded_real_paths = {Path(path).expanduser().resolve() for path in excluded}
    return [
        path
        for real_path, path in paths_by_real_path.items()
        if real_path not in excluded_real_paths
    ]


def _resolve_source(source: str) -> Path:
    if source.startswith(_TFDS_PREFIX):
        path = tfds_reader.locate_dataset(source.removeprefix(_TFDS_PREFIX))
    else:
        path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{source} does not exist. Check the path.")
    return path


def _walk_inputs(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the inputs at or under `path`, skipping datasets and runs that wfm_jax wrote."""
    if path.is_file() or detect_format(path):
        yield path
        return
    if not path.is_dir():
        return
    real_path = path.resolve()
    if real_path in ancestors:  # A symbolic link forms a cycle.
        return
    if len(ancestors) > limits.MAX_NESTING_DEPTH:
        raise InputError(
            f"{path} is nested more than {limits.MAX_NESTING_DEPTH} directories deep. "
            "Pass its path directly."
        )
    if any((path / name).is_file() for name in _OUTPUT_MANIFESTS):
        return
    for child in sorted(path.iterdir()):
        if not _IGNORED_NAMES.fullmatch(child.name):
            yield from _walk_inputs(child, (*ancestors, real_path))
