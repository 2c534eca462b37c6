"""The reader for the raw CSV export of ActiGraph's ActiLife.

A header gives the rate and the start time, and every sample from then on has a row.
"""

import contextlib
import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from jaxtyping import Float

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.devices.blocks import IDLE_SLEEP_REASON
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES, Channel, Recording

_FIRST_LINE = re.compile(
    rb"Data File Created By ActiGraph.* date format (?P<date_format>.+?) at (?P<rate>\d{1,4}) Hz"
)
_HEADER_LINE_COUNT = 10
_MAX_LINE_BYTES = 1024
_TYPICAL_LINE_BYTES = 16
_READ_BYTES = 2**16
_STREAM_ERRORS = OSError, EOFError, zlib.error

Samples = Float[np.ndarray, "N 3"]


def can_read(path: Path) -> bool:
    """Return whether `path` is a `.csv` or `.csv.gz` file that begins with ActiLife's header."""
    name = path.name.lower()
    try:
        if not name.endswith((".csv", ".csv.gz")) or not path.is_file():
            return False
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            return bool(_FIRST_LINE.search(file.readline(_MAX_LINE_BYTES)))
    except _STREAM_ERRORS:
        return False


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the acceleration in `path`.

    Corrupt rows and idle sleep become NaN, and are counted. `options` determines the subject ID.

    Raises:
        InputError: If the header is invalid, or the export has no raw samples.
    """
    subject_id = options.subject_of(path)
    lost_counts: Counter[str] = Counter()
    sample_count = 0
    with path.open("rb") as raw_file, limits.open_decompressed(raw_file, path) as file:
        try:
            header = b"".join(file.readline(_MAX_LINE_BYTES) for _ in range(_HEADER_LINE_COUNT))
            first_row = file.readline(_MAX_LINE_BYTES)
        except _STREAM_ERRORS as error:
            raise InputError(f"{path} is corrupt ({error}). Export it again.") from None
        rate_hz, start = _parse_header(path, header)
        chunks = _read_samples(path, file, first_row, lost_counts)
        for samples in _mask_idle_sleep(chunks, rate_hz, lost_counts):
            channels = tuple(
                Channel(axis, "g", values, rate_hz, offset_s=sample_count / rate_hz)
                for axis, values in zip(AXES, samples.T.copy(), strict=True)
            )
            yield Recording(subject_id, str(path), channels, start, "device")
            sample_count += len(samples)
    if not sample_count:
        raise InputError(f"{path} holds no samples. Export it again.")
    if lost := dict(+lost_counts):
        yield Recording(subject_id, str(path), (), start, "device", lost=lost)


def _parse_header(path: Path, header: bytes) -> tuple[int, np.datetime64]:
    """Return the sample rate in hertz and the start time."""
    if re.search(rb"Epoch Period \(hh:mm:ss\) [0:]*[1-9]", header):
        raise InputError(f"{path} holds counts for each epoch. Export the raw data instead.")
    first_line = _FIRST_LINE.search(header)
    time = re.search(rb"Start Time (\d\d?)[:.](\d\d)[:.](\d\d)", header)
    date = re.search(rb"Start Date (\d{1,4})\D{1,2}(\d{1,4})\D{1,2}(\d{1,4})", header)
    if first_line and time and date and int(first_line["rate"]):
        with contextlib.suppress(ValueError, KeyError):
            field_order = re.findall(rb"([dMy])\1*", first_line["date_format"])
            fields = dict(zip(field_order, map(int, date.groups()), strict=True))
            year = fields[b"y"] + 2000 if fields[b"y"] < 100 else fields[b"y"]
            hour, minute, second = map(int, time.groups())
            start = datetime(year, fields[b"M"], fields[b"d"], hour, minute, second)
            return int(first_line["rate"]), np.datetime64(start, "us")
    raise InputError(f"{path}: the header gives no valid rate and start time. Export it again.")


def _read_samples(
    path: Path, file: io.BufferedIOBase, first_row: bytes, lost_counts: Counter[str]
) -> Iterator[Samples]:
    """Yield chunks of samples, with NaN for corrupt rows.

    The row of column names is optional. So is a first column of timestamps, which is redundant.
    """
    cells = [cell.strip().lower() for cell in _split_cells(first_row)]
    axis_names = [f"accelerometer {axis}" for axis in AXES]
    first_axis_column = 1 if b":" in first_row else 0
    if set(axis_names) <= set(cells):
        axis_columns = [cells.index(name) for name in axis_names]
        first_row = b""
    elif len(cells) == first_axis_column + len(AXES):
        axis_columns = list(range(first_axis_column, len(cells)))
    else:
        raise InputError(f"{path} has no columns Accelerometer X, Y and Z. Export it again.")
    for text in _read_complete_lines(file, first_row, lost_counts):
        samples = _parse_lines(text, axis_columns, column_count=len(cells))
        is_corrupt = ~np.isfinite(samples[:, 0] + samples[:, 1] + samples[:, 2])
        samples[is_corrupt] = np.nan
        lost_counts["damaged rows"] += int(is_corrupt.sum())
        yield samples


def _read_complete_lines(
    file: io.BufferedIOBase, prefix: bytes, lost_counts: Counter[str]
) -> Iterator[bytes]:
    """Yield `prefix` and then `file` in chunks that end with a newline, up to any stream error."""
    buffer = bytearray(prefix)
    has_more = True
    while has_more:
        try:
            content = file.read1(_READ_BYTES)
        except _STREAM_ERRORS:
            lost_counts["damaged or cut-short gzip streams"] += 1
            content = b""
        buffer += content
        has_more = bool(content)
        if len(buffer) >= _TYPICAL_LINE_BYTES * limits.CHUNK_SAMPLES or not has_more:
            end = buffer.rfind(b"\n") + 1
            if end:
                yield bytes(buffer[:end])
            buffer = buffer[end : end + _MAX_LINE_BYTES]
    lost_counts["cut-short rows"] += bool(buffer.strip())


def _split_cells(line: bytes) -> list[str]:
    # The csv module raises for a carriage return inside an unquoted cell.
    text = line[:_MAX_LINE_BYTES].decode("latin-1").strip().replace("\r", "?")
    return next(csv.reader([text]))


def _parse_lines(text: bytes, axis_columns: list[int], column_count: int) -> Samples:
    """Parse the lines of `text` with Arrow, or one at a time if any of them is malformed.

    A malformed line becomes NaN instead of being dropped, since a row's index determines its time.
    """
    line_count = text.count(b"\n")
    column_names = [str(index) for index in range(column_count)]
    axis_names = [column_names[index] for index in axis_columns]
    has_decimal_commas = re.search(rb'"-?\d+,\d+"', text[:_MAX_LINE_BYTES])
    with contextlib.suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            io.BytesIO(text),
            pyarrow.csv.ReadOptions(column_names=column_names),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(axis_names, pa.float32()),
                include_columns=axis_names,
                decimal_point="," if has_decimal_commas else ".",
            ),
        )
        if len(table) == line_count:
            return np.stack([column.to_numpy() for column in table.columns], axis=1)
    samples = np.full((line_count, 3), np.nan, np.float32)
    for sample, line in zip(samples, io.BytesIO(text), strict=True):
        cells = _split_cells(line)
        if len(cells) == column_count:
            with contextlib.suppress(ValueError), np.errstate(over="ignore"):
                sample[:] = [float(cells[index].replace(",", ".")) for index in axis_columns]
    return samples


def _align_to_seconds(chunks: Iterator[Samples], rate_hz: int) -> Iterator[Samples]:
    """Yield nonempty chunks of whole seconds, and then the remaining samples, if any."""
    remainder = np.empty((0, 3), np.float32)
    for chunk in chunks:
        samples = np.concatenate([remainder, chunk])
        samples, remainder = np.split(samples, [len(samples) - len(samples) % rate_hz])
        if len(samples):
            yield samples
    if len(remainder):
        yield remainder


def _mask_idle_sleep(
    chunks: Iterator[Samples], rate_hz: int, lost_counts: Counter[str]
) -> Iterator[Samples]:
    """Yield the samples of `chunks` with NaN for idle sleep.

    ActiLife fills each whole second of idle sleep with zeros, or with the preceding sample.
    """
    previous_sample = np.full((1, 3), np.nan, np.float32)
    for samples in _align_to_seconds(chunks, rate_hz):
        is_repeated = (samples == np.concatenate([previous_sample, samples[:-1]])).all(axis=1)
        is_filler = is_repeated | ~samples.any(axis=1)
        is_idle_second = np.logical_and.reduceat(is_filler, np.arange(0, len(samples), rate_hz))
        previous_sample = samples[-1:].copy()
        samples[np.repeat(is_idle_second, rate_hz)[: len(samples)]] = np.nan
        lost_counts[IDLE_SLEEP_REASON] += int(is_idle_second.sum())
        yield samples
