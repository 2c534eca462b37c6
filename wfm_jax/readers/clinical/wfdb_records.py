"""The reader for WFDB records, the format of PhysioNet."""

import datetime
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from wfm_jax.core.errors import InputError
from wfm_jax.core.imports import import_extra
from wfm_jax.readers import limits
from wfm_jax.readers.clinical.signal_headers import (
    SignalHeader,
    compute_frames_per_chunk,
    name_signals,
)
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Channel, Recording

_MAX_HEADER_BYTES = 2**22
_MAX_FRAME_SAMPLES = 2**24
_MAX_FRAME_COUNT = 2**53
_MIN_FRAME_RATE_HZ = 1e-7
_MAX_FRAME_RATE_HZ = 1e9
_GAP_SEGMENT_NAME = "~"
_NULL_SIGNAL_FORMAT = "0"
_SAFE_FILE_NAME = re.compile(r"[-\w][-\w.]{,200}", re.ASCII)


def can_read(path: Path) -> bool:
    """Return whether `path` is a WFDB header (`.hea`) file."""
    return path.suffix == ".hea" and path.is_file()


def list_record_files(path: Path) -> list[Path]:
    """Return the other existing files of the record whose header is `path`.

    These are its signal files and, for a multi-segment record, the headers of its segments.
    """
    files = _list_referenced_files(path)
    for segment_header in [file for file in files if file.suffix == ".hea"]:
        files += _list_referenced_files(segment_header)
    return [file for file in dict.fromkeys(files) if file != path and file.is_file()]


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the signals of the record whose header is `path`. `options` determines the subject ID.

    Raises:
        InputError: If the header is corrupt, or no sample can be read.
    """
    wfdb = import_extra("wfdb", "wfdb")
    # wfdb opens files through fsspec, which treats a protocol prefix or "::" as a URL.
    absolute_path = Path(os.path.abspath(path))
    if "::" in str(absolute_path):
        raise InputError(f"{path}: WFDB cannot be read from a path with '::' in it. Rename it.")
    record = _read_header(wfdb, absolute_path)
    subject_id = options.subject_of(path)
    start = None
    if record.base_date is not None and record.base_time is not None:
        start = np.datetime64(datetime.datetime.combine(record.base_date, record.base_time), "us")

    lost_counts: Counter[str] = Counter()
    has_samples = False
    segments = _iterate_segments(wfdb, absolute_path, record, lost_counts)
    for header_path, segment, offset_s in segments:
        for signals in _group_signals_by_file(segment):
            chunks = _read_signal_file(wfdb, header_path, segment, signals, offset_s, lost_counts)
            for channels in chunks:
                has_samples = True
                yield Recording(subject_id, str(path), channels, start, "device")
    if not has_samples:
        raise InputError(
            f"{path} has no readable samples. Check that its signal files are complete and are "
            "in the same directory."
        )
    if lost := +lost_counts:
        yield Recording(subject_id, str(path), (), start, "device", lost=lost)


def _list_referenced_files(header_path: Path) -> list[Path]:
    """Return the files that a header names, ignoring any name that could leave its directory."""
    try:
        with header_path.open("rb") as file:
            lines = file.read(_MAX_HEADER_BYTES).decode("latin-1").splitlines()
    except OSError:
        return []
    names = [line.split()[0] for line in lines if line.strip()[:1] not in ("", "#")]
    is_multi_segment = names and "/" in names[0]
    suffix = ".hea" if is_multi_segment else ""
    safe_names = filter(_SAFE_FILE_NAME.fullmatch, names[1:])
    return [header_path.with_name(name + suffix) for name in safe_names]


def _read_header(wfdb: Any, path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_HEADER_BYTES:
            raise ValueError(f"it is longer than {_MAX_HEADER_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):
            record = wfdb.rdheader(str(path.with_suffix("")))
        _validate_header(wfdb, record)
    except Exception as error:  # wfdb raises many exception types, including Exception itself.
        raise InputError(
            f"{path} is not a readable WFDB header ({error}). Copy it again."
        ) from None
    return record


def _validate_header(wfdb: Any, record: Any) -> None:
    frame_counts = [record.sig_len or 0, *getattr(record, "seg_len", [])]
    has_valid_rate = _MIN_FRAME_RATE_HZ < record.fs < _MAX_FRAME_RATE_HZ
    if not has_valid_rate or max(frame_counts) > _MAX_FRAME_COUNT:
        raise ValueError("its rate or length is out of range")
    if isinstance(record, wfdb.MultiRecord):
        return
    if not 0 < record.n_sig <= limits.MAX_CHANNELS or len(record.fmt) != record.n_sig:
        raise ValueError(f"it declares {record.n_sig} signals")
    max_skew = max(skew or 0 for skew in record.skew)
    if sum(_get_samples_per_frame(record)) * (1 + max_skew) > _MAX_FRAME_SAMPLES:
        raise ValueError("its frames are too large")


def _get_samples_per_frame(record: Any) -> list[int]:
    return [count or 1 for count in record.samps_per_frame]


def _iterate_segments(
    wfdb: Any, path: Path, record: Any, lost_counts: Counter[str]
) -> Iterator[tuple[Path, Any, float]]:
    """Yield each segment's header path, parsed header and seconds from the start of `record`."""
    if not isinstance(record, wfdb.MultiRecord):
        yield path, record, 0.0
        return
    first_frame = 0
    for name, frame_count in zip(record.seg_name, record.seg_len, strict=True):
        if frame_count and name != _GAP_SEGMENT_NAME:  # The layout segment has no frames.
            header_path = path.with_name(f"{name}.hea")
            try:
                segment = _read_header(wfdb, header_path)
            except InputError:
                segment = None
            if segment is None or isinstance(segment, wfdb.MultiRecord):
                lost_counts["missing or damaged segments"] += 1
            else:
                segment.sig_len = frame_count
                yield header_path, segment, first_frame / record.fs
        first_frame += frame_count


def _group_signals_by_file(record: Any) -> list[list[SignalHeader]]:
    """Group the stored signals by file, so that a corrupt file loses only its own signals."""
    signals_by_file: dict[str, list[SignalHeader]] = {}
    for signal in name_signals(record.sig_name, [unit or "" for unit in record.units]):
        if record.fmt[signal.position] != _NULL_SIGNAL_FORMAT:
            signals_by_file.setdefault(record.file_name[signal.position], []).append(signal)
    return list(signals_by_file.values())


def _read_signal_file(
    wfdb: Any,
    header_path: Path,
    record: Any,
    signals: list[SignalHeader],
    offset_s: float,
    lost_counts: Counter[str],
) -> Iterator[tuple[Channel, ...]]:
    """Yield the channels of `signals`, which share a file, in chunks up to the first bad frame."""
    samples_per_frame = _get_samples_per_frame(record)
    positions = [signal.position for signal in signals]
    rates_hz = [float(record.fs * samples_per_frame[position]) for position in positions]
    chunk_frames = compute_frames_per_chunk([samples_per_frame[position] for position in positions])
    total_frames = record.sig_len or np.inf  # The header may omit the length.
    first_frame = 0
    while first_frame < total_frames:
        stop_frame = int(min(first_frame + chunk_frames, total_frames))
        frame_count, values = _read_valid_frames(
            wfdb, header_path, positions, first_frame, stop_frame
        )
        if frame_count:
            chunk_offset_s = offset_s + first_frame / record.fs
            yield tuple(
                signal.make_channel(samples, rate_hz, chunk_offset_s)
                for signal, samples, rate_hz in zip(signals, values, rates_hz, strict=True)
            )
        first_frame += frame_count
        if first_frame < stop_frame:
            break
    if record.sig_len:
        lost_counts["frames missing from signal files"] += record.sig_len - first_frame
    else:
        lost_counts["unreadable signal files"] += first_frame == 0


def _read_valid_frames(
    wfdb: Any, header_path: Path, positions: list[int], first_frame: int, stop_frame: int
) -> tuple[int, list[Float[np.ndarray, " N"]]]:
    """Return the length of the longest readable prefix of a frame range, and its samples.

    wfdb raises for a range that passes the end of a file, and the size of a FLAC file does not
    determine its length, so the end is found by bisection.
    """
    record_name = str(header_path.with_suffix(""))
    valid_stop = first_frame
    invalid_stop = stop_frame + 1
    trial_stop = stop_frame
    values = []
    while valid_stop < trial_stop:
        try:
            with warnings.catch_warnings(action="ignore"):
                record = wfdb.rdrecord(
                    record_name, first_frame, trial_stop, positions, smooth_frames=False
                )
            values = record.e_p_signal
            valid_stop = trial_stop
        except Exception:
            invalid_stop = trial_stop
        trial_stop = (valid_stop + invalid_stop) // 2
    return valid_stop - first_frame, values
