"""The reader for Empatica E4 sessions: a directory or zip archive with a CSV for each sensor."""

import contextlib
import datetime
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from jaxtyping import Float

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.containers import (
    READ_ERRORS,
    FileOpener,
    infer_subject_id,
    open_container,
    read_head,
)
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES, Channel, Recording

_SENSOR_UNITS = {"ACC": "g", "BVP": "", "EDA": "uS", "TEMP": "degC", "HR": "bpm", "IBI": "s"}
_FILE_NAMES = [f"{sensor}.csv" for sensor in _SENSOR_UNITS]
_COUNTS_PER_G = 64
_MAX_LINE_BYTES = 256
_TYPICAL_LINE_BYTES = 4
_MAX_RATE_HZ = 1000
_MAX_ABSOLUTE_VALUE = 1e9
_START_TIME = rb"\d{9,10}(\.\d*)?|\d[.,]\d+E\+09|\d+[-/.]\d+[-/.]\d+[ T][\d:.]+( ?[AP]M)?"
# A line with the start time and a line with the rate, each repeated for every column.
_FILE_HEADER = re.compile(
    rb'(\xef\xbb\xbf)?"?(?P<start>%b)"?([,;\t] *("?(?P=start)"?)?)*\r?\n'
    rb"(?P<rate>\d{1,3}(\.\d*)?)([,;\t] *(?P=rate)?)*\r?\n" % _START_TIME
)


def can_read(path: Path) -> bool:
    """Return whether `path` is an E4 sensor file, or a directory or zip archive that has one."""
    with contextlib.suppress(InputError, *READ_ERRORS):
        if path.name in _FILE_NAMES or path.suffix.lower() == ".zip" or path.is_dir():
            with open_container(path, _list_sensor_files) as files:
                return any(
                    _FILE_HEADER.match(read_head(open_file))
                    for name, open_file in files.items()
                    if PurePosixPath(name).name in _FILE_NAMES
                )
    return False


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the sensors of each session in `path`, on a UTC clock.

    Unless `options` says otherwise, a session's subject ID is the name of its directory or archive.

    Raises:
        InputError: If `path` has no sensor file, or a session has no readable sample.
    """
    with open_container(path, _list_sensor_files) as files:
        sessions: dict[PurePosixPath, dict[str, FileOpener]] = defaultdict(dict)
        for name, open_file in files.items():
            member = PurePosixPath(name)
            if member.name in _FILE_NAMES:
                sessions[member.parent][member.stem] = open_file
        if not sessions:
            raise InputError(f"{path} holds none of an E4's files: {', '.join(_FILE_NAMES)}.")
        for directory, sensor_files in sorted(sessions.items()):
            if len(sessions) == 1:
                source = path
                default_id = infer_subject_id(path, "|".join(_SENSOR_UNITS))
            else:
                source = path / directory
                default_id = "_".join(directory.parts) or path.stem
            yield from _read_session(source, options.subject_of(source, default_id), sensor_files)


def _list_sensor_files(directory: Path) -> list[Path]:
    return [directory / name for name in _FILE_NAMES]


def _read_session(
    source: Path, subject_id: str, sensor_files: dict[str, FileOpener]
) -> Iterator[Recording]:
    lost_counts: Counter[str] = Counter()
    origin_s = None
    start = None
    last_error = "it has no samples"
    for sensor in _SENSOR_UNITS:
        if sensor not in sensor_files:
            continue
        try:
            with sensor_files[sensor]() as file:
                first_line = file.readline(_MAX_LINE_BYTES)
                if not first_line and sensor == "IBI":
                    continue  # The device detected no beat.
                start_s = _parse_start_time(first_line)
                if origin_s is None:
                    origin_s = start_s
                if sensor == "IBI":
                    chunks = _read_beat_intervals(file, start_s - origin_s, lost_counts)
                else:
                    chunks = _read_samples(file, sensor, start_s - origin_s, lost_counts)
                for channels in chunks:
                    start = np.datetime64(round(origin_s * 1e6), "us")
                    yield Recording(subject_id, str(source), channels, start, "utc")
        except READ_ERRORS as error:
            # The text of the error is part of a key of the result's `lost`.
            lost_counts[f"damaged {sensor}.csv ({error})"] += 1
            last_error = f"{sensor}.csv: {error}"
    if start is None:
        raise InputError(
            f"{source} cannot be read ({last_error}). Use the files as E4 exported them."
        )
    if lost := +lost_counts:
        yield Recording(subject_id, str(source), (), start, "utc", lost=lost)


def _parse_start_time(line: bytes) -> float:
    """Return the Unix time in the first `line` of a sensor file, or raise ValueError."""
    if b";" in line or b"\t" in line:
        raise ValueError("its columns are not separated by commas")
    text = line.decode("utf-8-sig", "replace").split(",")[0].strip('" \r\n')
    if re.fullmatch(r"\d{9,10}(\.\d*)?", text):
        return float(text)
    if re.fullmatch(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?", text):
        return datetime.datetime.fromisoformat(text + "Z").timestamp()
    # A spreadsheet rounds the start to 1.64E+09, or drops its seconds and reorders the date.
    raise ValueError(f"its start {text[:30]!r} is neither Unix seconds nor YYYY-MM-DD hh:mm:ss")


def _read_beat_intervals(
    file: IO[bytes], offset_s: float, lost_counts: Counter[str]
) -> Iterator[tuple[Channel, ...]]:
    """Yield chunks of `IBI.csv`, whose rows hold a beat's time and its interbeat interval."""
    for rows in _read_rows(file, 2, lost_counts):
        rows = rows[~np.isnan(rows).any(axis=1)]
        if len(rows):
            times_s, intervals_s = rows[np.argsort(rows[:, 0], kind="stable")].T
            values = intervals_s.astype(np.float32)
            yield (Channel("IBI", _SENSOR_UNITS["IBI"], values, 0.0, times_s + offset_s),)


def _read_samples(
    file: IO[bytes], sensor: str, offset_s: float, lost_counts: Counter[str]
) -> Iterator[tuple[Channel, ...]]:
    """Yield chunks of a regularly sampled sensor. The next line of `file` holds the rate."""
    rate_hz = _parse_number(file.readline(_MAX_LINE_BYTES).split(b",")[0])
    if not 0 < rate_hz < _MAX_RATE_HZ:
        raise ValueError("its second row is not a rate")
    names = AXES if sensor == "ACC" else (sensor,)
    divisor = _COUNTS_PER_G if sensor == "ACC" else 1
    unit = _SENSOR_UNITS[sensor]
    sample_count = 0
    for rows in _read_rows(file, len(names), lost_counts):
        start_s = offset_s + sample_count / rate_hz
        sample_count += len(rows)
        yield tuple(
            Channel(name, unit, (column / divisor).astype(np.float32), rate_hz, offset_s=start_s)
            for name, column in zip(names, rows.T, strict=True)
        )


def _read_rows(
    file: IO[bytes], column_count: int, lost_counts: Counter[str]
) -> Iterator[Float[np.ndarray, "N C"]]:
    """Yield chunks of rows. A corrupt row becomes NaN, since a row's index determines its time."""
    while content := file.read(_TYPICAL_LINE_BYTES * limits.CHUNK_SAMPLES):
        *lines, partial_line = (content + file.readline(_MAX_LINE_BYTES)).split(b"\n")
        lost_counts["rows cut short"] += bool(partial_line.strip())
        if lines:
            rows = _parse_lines(lines, column_count)
            is_corrupt = ~(np.abs(rows) < _MAX_ABSOLUTE_VALUE).all(axis=1)
            rows[is_corrupt] = np.nan
            lost_counts["damaged rows"] += int(is_corrupt.sum())
            yield rows


def _parse_lines(lines: list[bytes], column_count: int) -> Float[np.ndarray, "N C"]:
    """Parse `lines` with NumPy, or one at a time if any of them is malformed."""
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        rows = np.loadtxt(lines, delimiter=",", comments=None, ndmin=2)
        if rows.shape == (len(lines), column_count):
            return rows
    rows = np.full((len(lines), column_count), np.nan)
    for row, line in zip(rows, lines, strict=True):
        cells = line.rstrip(b",\r").split(b",")
        if len(cells) == column_count:
            row[:] = [_parse_number(cell) for cell in cells]
    return rows


def _parse_number(cell: bytes) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan
