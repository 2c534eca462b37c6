"""The reader for GENEActiv `.bin` files: a text header, then timestamped pages of hex samples.

scikit-digital-health 0.17 is unsuitable: it loads the whole file as float64, and rejects a file
whose last page is truncated.
"""

import binascii
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.containers import make_opener, read_head
from wfm_jax.readers.devices.blocks import (
    ACCELERATION_KEYS,
    MAX_RATE_DRIFT,
    TEMPERATURE_KEY,
    BlockBatch,
    convert_blocks,
    unpack_int12,
)
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES, Recording

_PAGE_SAMPLES = 300
_SAMPLE_BYTES = 6  # Four 12-bit values: x, y, z, and light in the top 10 bits of the last.
_PAGE_BYTES = _PAGE_SAMPLES * _SAMPLE_BYTES
_PAGE_DELIMITER = b"Recorded Data"
_MAX_SECTION_BYTES = 2**16  # Far more than the text of the header or of a page.
_READ_BYTES = 2**20
_NUMBER = rb"(-?\d{1,9}(?:[.,]\d{1,9})?)"  # The decimal separator follows the computer's locale.
_PAGE_HEADER = re.compile(
    rb"\s+Device Unique.*\nSequence Number:(\d{1,9})\s+"
    rb"Page Time:(\d{4})-(\d\d?)-(\d\d?) (\d\d?):(\d\d):(\d\d)[:.](\d{3})\s+.*\n"
    rb"Temperature:" + _NUMBER + rb"?.*\n.*\n.*\nMeasurement Frequency:.*\n"
)
_UNIX_EPOCH = datetime(1970, 1, 1)


class _DeviceSettings(NamedTuple):
    rate_hz: float
    lux_per_count: float
    gains_and_offsets: list[tuple[float, float]]


class _DataPage(NamedTuple):
    sequence: int
    start_s: float
    temperature: float
    data: bytes


def can_read(path: Path) -> bool:
    """Return whether `path` is a `.bin` file that begins with a GENEActiv header."""
    if path.suffix.lower() != ".bin" or not path.is_file():
        return False
    return b"Device Identity" in read_head(make_opener(path), 32)


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the calibrated acceleration, temperature and light in `path`.

    Corrupt pages become gaps, and are counted. `options` determines the subject ID.

    Raises:
        InputError: If the header is invalid or the file has no valid page.
    """
    lost_counts: Counter[str] = Counter()
    yield from convert_blocks(path, options, _read_batches(path, lost_counts), lost_counts)


def _read_batches(path: Path, lost_counts: Counter[str]) -> Iterator[BlockBatch]:
    settings = _read_settings(path)
    timed_pages = _assign_periods(_read_pages(path, lost_counts), settings.rate_hz, lost_counts)
    pages_per_batch = max(limits.CHUNK_SAMPLES // _PAGE_SAMPLES, 1)
    for batch in batched(timed_pages, pages_per_batch):
        pages, periods_s = zip(*batch, strict=True)
        yield _decode_pages(pages, periods_s, settings)


def _read_settings(path: Path) -> _DeviceSettings:
    header = read_head(make_opener(path), _MAX_SECTION_BYTES).partition(_PAGE_DELIMITER)[0]

    def parse_setting(name: str, must_be_positive: bool = True) -> float:
        match = re.search(rb"\n%b: *%b[ \r\nH]" % (name.encode(), _NUMBER), header)
        if not match or (must_be_positive and _parse_number(match[1]) <= 0):
            raise InputError(f"{path}: the header gives no valid '{name}'. Download it again.")
        return _parse_number(match[1])

    return _DeviceSettings(
        rate_hz=parse_setting("Measurement Frequency"),
        lux_per_count=parse_setting("Lux", must_be_positive=False) / parse_setting("Volts"),
        gains_and_offsets=[
            (parse_setting(f"{axis} gain"), parse_setting(f"{axis} offset", must_be_positive=False))
            for axis in AXES
        ],
    )


def _parse_number(text: bytes) -> float:
    return float(text.replace(b",", b"."))


def _decode_pages(
    pages: Sequence[_DataPage], periods_s: Sequence[float], settings: _DeviceSettings
) -> BlockBatch:
    data = b"".join(page.data.ljust(_PAGE_BYTES, b"\0") for page in pages)
    samples = unpack_int12(np.frombuffer(data, np.uint8)).reshape(len(pages), _PAGE_SAMPLES, 4)
    per_sample = {
        ACCELERATION_KEYS[index]: (samples[..., index] * np.float32(100) - offset) / gain
        for index, (gain, offset) in enumerate(settings.gains_and_offsets)
    }
    sample_counts = np.array([len(page.data) // _SAMPLE_BYTES for page in pages])
    mean_light = (samples[..., 3] >> 2 & 0x3FF).sum(axis=1) / sample_counts
    per_block = {
        TEMPERATURE_KEY: np.array([page.temperature for page in pages]),
        ("light", "lux"): mean_light * settings.lux_per_count,
    }
    starts_s = np.array([page.start_s for page in pages])
    return BlockBatch(
        settings.rate_hz, starts_s, np.array(periods_s), sample_counts, per_sample, per_block
    )


def _read_pages(path: Path, lost_counts: Counter[str]) -> Iterator[_DataPage]:
    """Yield the pages that parse. Only the last may have fewer than `_PAGE_SAMPLES` samples."""
    with path.open("rb") as file:
        header = file.read(_MAX_SECTION_BYTES).partition(_PAGE_DELIMITER)[0]
        file.seek(len(header) + len(_PAGE_DELIMITER))
        remainder = b""
        while content := file.read(_READ_BYTES):
            text = remainder[-_MAX_SECTION_BYTES:] + content
            *page_texts, remainder = text.split(_PAGE_DELIMITER)
            for page in map(_parse_page, page_texts):
                if page and len(page.data) == _PAGE_BYTES:
                    yield page
                else:
                    lost_counts["damaged pages"] += 1
    last_page = _parse_page(remainder)
    lost_counts["cut-short pages"] += not last_page or len(last_page.data) < _PAGE_BYTES
    if last_page and last_page.data:
        yield last_page


def _parse_page(text: bytes) -> _DataPage | None:
    """Return the page with its complete samples, or None if `text` is malformed."""
    match = _PAGE_HEADER.match(text)
    if not match:
        return None
    *integer_fields, temperature_field = match.groups()
    sequence, year, month, day, hour, minute, second, millisecond = map(int, integer_fields)
    hex_digits = text[match.end() :].rstrip()
    if len(hex_digits) > 2 * _PAGE_BYTES:
        return None
    partial_sample_digits = len(hex_digits) % (2 * _SAMPLE_BYTES)
    try:
        start = datetime(year, month, day, hour, minute, second, 1000 * millisecond)
        data = binascii.unhexlify(hex_digits[: len(hex_digits) - partial_sample_digits])
    except ValueError:
        return None
    temperature = _parse_number(temperature_field) if temperature_field else np.nan
    return _DataPage(sequence, (start - _UNIX_EPOCH).total_seconds(), temperature, data)


def _assign_periods(
    pages: Iterable[_DataPage], rate_hz: float, lost_counts: Counter[str]
) -> Iterator[tuple[_DataPage, float]]:
    """Yield each page with its sample period in seconds.

    Pages have no checksum, so a page whose timestamp agrees with neither neighbor's is corrupt.
    """
    previous = None
    page = None
    for following in chain(pages, [None]):
        if page:
            distance_to_following = _measure_page_distance(page, following, rate_hz)
            is_only_page = not previous and not following
            if following and distance_to_following == 1:
                yield page, (following.start_s - page.start_s) / _PAGE_SAMPLES
            elif (
                distance_to_following
                or _measure_page_distance(previous, page, rate_hz)
                or is_only_page
            ):
                yield page, 1 / rate_hz
            else:
                lost_counts["damaged pages"] += 1
        previous = page
        page = following


def _measure_page_distance(
    earlier: _DataPage | None, later: _DataPage | None, rate_hz: float
) -> int:
    """Return the difference in sequence number, or 0 if the timestamps contradict it."""
    if not earlier or not later:
        return 0
    distance = later.sequence - earlier.sequence
    nominal_interval_s = distance * _PAGE_SAMPLES / rate_hz
    drift_s = abs(later.start_s - earlier.start_s - nominal_interval_s)
    return distance if drift_s <= MAX_RATE_DRIFT * nominal_interval_s else 0
