"""The reader for EDF, EDF+ and BDF files."""

import datetime
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import compress, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from wfm_jax.core.errors import InputError
from wfm_jax.core.imports import import_extra
from wfm_jax.readers import limits
from wfm_jax.readers.clinical.signal_headers import compute_frames_per_chunk, name_signals
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Recording

# The header has one block for the file and one for each signal. These fields are in the first.
_HEADER_BLOCK_BYTES = 256
_HEADER_SIZE_FIELD = slice(184, 192)
_CONTINUITY_FIELD = slice(195, 197)  # The end of "EDF+C" or "EDF+D".
_RECORD_COUNT_FIELD = slice(236, 244)
_RECORD_DURATION_FIELD = slice(244, 252)
_SIGNAL_COUNT_FIELD = slice(252, 256)
# The signal fields are stored field by field. Each is given as (offset, width) for one signal.
_LABEL_FIELD = (0, 16)
_SAMPLE_COUNT_FIELD = (216, 8)

_BDF_FIRST_BYTE = 0xFF
_MIN_RECORD_DURATION_S = 1e-7
_MAX_RECORD_DURATION_S = 1e8
_ANONYMIZED_DATE = datetime.date(1985, 1, 1)
_ANNOTATION_LABEL = re.compile(b"[EB]DF Annotations")
_ONSET = re.compile(rb"[+-]\d{1,9}(\.\d*)?(?=\x14\x14)")


class _EdfHeader(NamedTuple):
    """The header fields that are needed to split a file into data records."""

    content: bytes
    is_bdf: bool
    samples_per_record: list[int]
    record_bytes: int
    record_duration_s: float
    declared_record_count: int
    onset_offset: int | None
    """The byte offset of the onset time in each data record, if the file is discontinuous."""


def can_read(path: Path) -> bool:
    """Return whether `path` is an `.edf` or `.bdf` file."""
    return path.suffix.lower() in (".edf", ".bdf") and path.is_file()


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the signals in `path`, each at its own rate. `options` determines the subject ID.

    Raises:
        InputError: If the file is corrupt or contains only annotations.
    """
    edfio = import_extra("edfio", "edf")
    try:
        with path.open("rb") as file:
            yield from _read_chunks(edfio, file, path, options.subject_of(path))
    except InputError:
        raise
    except (ValueError, ArithmeticError, LookupError) as error:
        raise InputError(f"{path} is not a readable EDF or BDF ({error}). Copy it again.") from None


def _read_header(file: IO[bytes], path: Path) -> _EdfHeader:
    content = file.read(_HEADER_BLOCK_BYTES)
    signal_count = int(content[_SIGNAL_COUNT_FIELD])
    if not 0 < signal_count <= limits.MAX_CHANNELS:
        raise ValueError(f"its header declares {signal_count} signals")
    content += file.read(_HEADER_BLOCK_BYTES * signal_count)

    def get_signal_fields(offset: int, width: int) -> list[bytes]:
        first = _HEADER_BLOCK_BYTES + offset * signal_count
        starts = range(first, first + width * signal_count, width)
        return [content[start : start + width] for start in starts]

    labels = [label.strip() for label in get_signal_fields(*_LABEL_FIELD)]
    samples_per_record = [int(count) for count in get_signal_fields(*_SAMPLE_COUNT_FIELD)]
    annotation_indices = [
        index for index, label in enumerate(labels) if _ANNOTATION_LABEL.fullmatch(label)
    ]
    if len(annotation_indices) == signal_count:
        raise InputError(f"{path} holds annotations only. Pass the file that holds the signals.")
    duration_s = float(content[_RECORD_DURATION_FIELD])
    has_valid_duration = _MIN_RECORD_DURATION_S < duration_s < _MAX_RECORD_DURATION_S
    if min(samples_per_record) < 1 or not has_valid_duration:
        raise ValueError("its data records have no length")

    is_bdf = content[0] == _BDF_FIRST_BYTE
    sample_bytes = 3 if is_bdf else 2
    onset_offset = None
    if annotation_indices and content[_CONTINUITY_FIELD] == b"+D":
        onset_offset = sample_bytes * sum(samples_per_record[: annotation_indices[0]])
    return _EdfHeader(
        content=content,
        is_bdf=is_bdf,
        samples_per_record=samples_per_record,
        record_bytes=sample_bytes * sum(samples_per_record),
        record_duration_s=duration_s,
        declared_record_count=int(content[_RECORD_COUNT_FIELD]),
        onset_offset=onset_offset,
    )


def _read_chunks(edfio: Any, file: IO[bytes], path: Path, subject_id: str) -> Iterator[Recording]:
    header = _read_header(file, path)
    # A recorder that lost power leaves a stale count in the header, so the file size is used.
    data_bytes = path.stat().st_size - len(header.content)
    record_count, trailing_bytes = divmod(data_bytes, header.record_bytes)
    if record_count < 1:
        raise ValueError("it ends before its first data record")
    truncated_count = max(header.declared_record_count - record_count, int(trailing_bytes > 0))
    lost_counts = Counter({"data records cut off": truncated_count})

    records_per_chunk = compute_frames_per_chunk(header.samples_per_record)
    half_sample_s = header.record_duration_s / max(header.samples_per_record) / 2
    clock_epoch = 0
    previous_end_s = -np.inf
    for first_record in range(0, record_count, records_per_chunk):
        chunk_record_count = min(records_per_chunk, record_count - first_record)
        data = file.read(chunk_record_count * header.record_bytes)
        onsets_s = _read_onsets(header, data, first_record)
        with warnings.catch_warnings(action="ignore"):
            edf = _decode_records(edfio, header, data, chunk_record_count)
            if first_record == 0:
                start = _get_start_time(edfio, edf, lost_counts)
                origin_s = np.nan_to_num(onsets_s[0])
                is_calibrated = [_is_calibrated(signal) for signal in edf.signals]
                lost_counts["signals without a calibration"] = is_calibrated.count(False)
            signals = list(compress(edf.signals, is_calibrated))
            values = [signal.data.reshape(chunk_record_count, -1) for signal in signals]
        signal_headers = name_signals(
            [signal.label for signal in signals], [signal.physical_dimension for signal in signals]
        )

        for first, stop in _find_contiguous_runs(onsets_s, header.record_duration_s, half_sample_s):
            if np.isnan(onsets_s[first]):
                lost_counts["data records without a time"] += stop - first
                continue
            if onsets_s[first] < previous_end_s - half_sample_s:
                clock_epoch += 1
            previous_end_s = onsets_s[stop - 1] + header.record_duration_s
            channels = tuple(
                signal_header.make_channel(
                    values[signal_header.position][first:stop].ravel(),
                    rate_hz=signals[signal_header.position].sampling_frequency,
                    offset_s=float(onsets_s[first] - origin_s),
                )
                for signal_header in signal_headers
            )
            yield Recording(subject_id, str(path), channels, start, "device", stretch=clock_epoch)
    if lost := +lost_counts:
        yield Recording(subject_id, str(path), (), start, "device", stretch=clock_epoch, lost=lost)


def _decode_records(edfio: Any, header: _EdfHeader, data: bytes, record_count: int) -> Any:
    """Decode the data records in `data` as a file of their own, since edfio loads a BDF whole."""
    content = bytearray(header.content)
    content[_HEADER_SIZE_FIELD] = b"%-8d" % len(header.content)
    content[_RECORD_COUNT_FIELD] = b"%-8d" % record_count
    read_file = edfio.read_bdf if header.is_bdf else edfio.read_edf
    return read_file(bytes(content) + data, header_encoding="latin-1")


def _get_start_time(edfio: Any, edf: Any, lost_counts: Counter[str]) -> np.datetime64 | None:
    try:
        start = edf.startdatetime
    except edfio.AnonymizedDateError:
        return None
    except ValueError, LookupError, OverflowError:
        lost_counts["unreadable start times"] += 1
        return None
    return None if start.date() == _ANONYMIZED_DATE else np.datetime64(start, "us")


def _is_calibrated(signal: Any) -> bool:
    """Return whether `signal` has a valid gain. Without one, edfio returns raw digital values."""
    try:
        physical_range = signal.physical_max - signal.physical_min
        gain = physical_range / (signal.digital_max - signal.digital_min)
    except ValueError, ZeroDivisionError:
        return False
    return 0 < abs(gain) < np.inf


def _read_onsets(header: _EdfHeader, data: bytes, first_record: int) -> Float[np.ndarray, " R"]:
    """Return the onset in seconds of each data record in `data`, or NaN if it is unreadable."""
    if header.onset_offset is None:
        record_indices = first_record + np.arange(len(data) // header.record_bytes)
        return record_indices * header.record_duration_s
    offsets = range(header.onset_offset, len(data), header.record_bytes)
    matches = (_ONSET.match(data, offset) for offset in offsets)
    return np.array([float(match[0]) if match else np.nan for match in matches])


def _find_contiguous_runs(
    onsets_s: Float[np.ndarray, " R"], record_duration_s: float, tolerance_s: float
) -> Iterator[tuple[int, int]]:
    """Return the start and stop index of each run of data records that has no gap."""
    lags_s = onsets_s - np.arange(len(onsets_s)) * record_duration_s
    quantized_lags = np.round((lags_s - np.nan_to_num(lags_s[0])) / tolerance_s)
    boundaries = np.flatnonzero(np.diff(quantized_lags) != 0) + 1
    return pairwise([0, *boundaries.tolist(), len(onsets_s)])
