"""The reader for Fitbit's JSON exports, from Google Takeout or the older account archive."""

import contextlib
import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath

from wfm_jax.core.errors import InputError
from wfm_jax.readers.consumer.fitbit_series import (
    SERIES_TYPES,
    TIME_ORIGIN,
    load_entries,
    parse_series,
    parse_sleep_logs,
)
from wfm_jax.readers.containers import (
    READ_ERRORS,
    FileOpener,
    infer_subject_id,
    make_opener,
    open_container,
    read_head,
)
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Recording
from wfm_jax.readers.time_zones import is_time_zone

_SERIES_STEM = rf"({'|'.join(SERIES_TYPES)})(-\d{{4}}-\d\d-\d\d)?"
_SERIES_FILE_NAME = re.compile(rf"{_SERIES_STEM}\.json")
_SERIES_CONTENT = re.compile(rb'"dateTime"\s*:\s*"\d\d/|"dateOfSleep"')
_MAIN_DIRECTORIES = ("Global Export Data", "Physical Activity", "user-site-export")
_SERIES_DIRECTORIES = (*_MAIN_DIRECTORIES, "Sleep", *SERIES_TYPES)
_TAKEOUT_PRODUCTS = ("Fitbit", "Google Health")
_PROFILE_PATHS = ("Profile.csv", "Your Profile/Profile.csv", "Personal & Account/Profile.csv")
_GENERIC_NAMES = "|".join(
    [_SERIES_STEM, *_SERIES_DIRECTORIES, *_TAKEOUT_PRODUCTS, "Takeout", "MyFitbitData", "export"]
)
_MAX_SCANNED_ENTRIES = 1000
_SERIES_HEAD_BYTES = 256
_MAX_PROFILE_BYTES = 2**16
_MAX_REPORTED_REASONS = 3


def can_read(path: Path) -> bool:
    """Return whether `path` is a Fitbit series file, or a directory or zip archive with one."""
    with contextlib.suppress(InputError, *READ_ERRORS):
        if path.is_dir():
            directories = [path]
            for root in _list_export_roots(path):
                directories += [root / name for name in _MAIN_DIRECTORIES]
            return any(directory.is_dir() and _has_series(directory) for directory in directories)
        if _SERIES_FILE_NAME.fullmatch(path.name) or path.suffix.lower() == ".zip":
            with open_container(path, _list_json_files) as files:
                return any(_is_series(PurePosixPath(name).name, files[name]) for name in files)
    return False


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield a recording for each series file of each export in `path`.

    Unless `options` says otherwise, the subject ID is the last component of the path that is not
    one of Fitbit's default names. UTC series get the time zone in the export's `Profile.csv`.

    Raises:
        InputError: If `path` has no series file, or an export has no valid value.
    """
    with open_container(path, _list_json_files) as files:
        exports: dict[PurePosixPath, dict[str, FileOpener]] = defaultdict(dict)
        for name in sorted(files):
            member = PurePosixPath(name)
            if _SERIES_FILE_NAME.fullmatch(member.name):
                exports[_get_export_root(member.parent)][name] = files[name]
        if not exports:
            raise InputError(f"{path} holds no Fitbit series, such as steps-2024-01-01.json.")
        for root, series_files in exports.items():
            source = path if len(exports) == 1 else path / root
            subject_id = options.subject_of(source, infer_subject_id(source, _GENERIC_NAMES))
            zone = _read_time_zone(_list_profiles(path, root, files))
            yield from _read_export(source, subject_id, series_files, zone)


def _list_export_roots(directory: Path) -> list[Path]:
    """Return `directory` and, if it is a Takeout, its product directories.

    No other parent of an export is searched, since it may also contain other devices' files.
    """
    if Path(os.path.abspath(directory)).name.lower().startswith("takeout"):
        return [directory, *(directory / product for product in _TAKEOUT_PRODUCTS)]
    return [directory]


def _has_series(directory: Path) -> bool:
    with os.scandir(directory) as entries:
        names = [entry.name for entry in islice(entries, _MAX_SCANNED_ENTRIES)]
    return any(_is_series(name, make_opener(directory / name)) for name in names)


def _is_series(file_name: str, open_file: FileOpener) -> bool:
    if not _SERIES_FILE_NAME.fullmatch(file_name):
        return False
    return bool(_SERIES_CONTENT.search(read_head(open_file, _SERIES_HEAD_BYTES)))


def _list_json_files(directory: Path) -> list[Path]:
    candidates = [
        root / name for root in _list_export_roots(directory) for name in ("", *_SERIES_DIRECTORIES)
    ]
    # `Sleep` and `sleep` are the same directory on a case-insensitive file system.
    paths_by_inode = {path.stat().st_ino or path: path for path in candidates if path.is_dir()}
    return [file for path in paths_by_inode.values() for file in path.glob("*.json")]


def _get_export_root[PathType: PurePath](directory: PathType) -> PathType:
    """Return `directory` or its nearest ancestor that is not a series directory."""
    while directory.name in _SERIES_DIRECTORIES:
        directory = directory.parent
    return directory


def _list_profiles(
    path: Path, root: PurePosixPath, files: dict[str, FileOpener]
) -> list[FileOpener]:
    """Return the possible profile files of the export at `root` in the container `path`."""
    if path.suffix.lower() == ".zip" and path.is_file():
        names = (str(root / profile_path) for profile_path in _PROFILE_PATHS)
        return [files[name] for name in names if name in files]
    # On disk, the profile may be outside `path`, in a parent directory.
    directory = path / root if path.is_dir() else path.parent
    export_root = _get_export_root(Path(os.path.abspath(directory)))
    return [make_opener(export_root / profile_path) for profile_path in _PROFILE_PATHS]


def _read_time_zone(profiles: list[FileOpener]) -> str | None:
    for open_file in profiles:
        lines = read_head(open_file, _MAX_PROFILE_BYTES).decode("utf-8-sig", "replace").splitlines()
        with contextlib.suppress(csv.Error):
            zone = next(csv.DictReader(lines), {}).get("timezone")
            if zone and is_time_zone(zone):
                return zone
    return None


def _read_export(
    source: Path, subject_id: str, files: dict[str, FileOpener], zone: str | None
) -> Iterator[Recording]:
    lost_counts: Counter[str] = Counter()
    nonwear_days: set[float] = set()
    seen_sleep_starts: set[str] = set()
    has_values = False
    for series_name, series_type in SERIES_TYPES.items():
        series_zone = zone if series_type.clock == "utc" else None
        for name, open_file in files.items():
            file_name = PurePosixPath(name).name
            if not file_name.startswith((f"{series_name}-", f"{series_name}.")):
                continue
            try:
                entries = load_entries(open_file)
                if series_name == "sleep":
                    channel = parse_sleep_logs(entries, seen_sleep_starts, lost_counts)
                else:
                    channel = parse_series(series_name, entries, nonwear_days, lost_counts)
            except READ_ERRORS:
                lost_counts[f"damaged {file_name}"] += 1
                continue
            if len(channel.values):
                has_values = True
                yield Recording(
                    subject_id, str(source), (channel,), TIME_ORIGIN, series_type.clock, series_zone
                )
    lost = +lost_counts
    if not has_values:
        reasons = ", ".join(islice(lost, _MAX_REPORTED_REASONS)) or "its files are empty"
        raise InputError(f"{source} has no usable values ({reasons}). Export it again.")
    if lost:
        yield Recording(subject_id, str(source), (), TIME_ORIGIN, lost=lost)
