"""The reader for Axivity AX3 and AX6 `.cwa` files, as specified by Open Movement's `cwa.h`.

The available libraries are unsuitable. cwa-reader-rs 0.5.0 ignores checksums, so a corrupt block
silently gives wrong values or times, and one invalid sample count aborts the read.
scikit-digital-health 0.17 loads the whole file as float64: 2.3 GB for a week at 100 Hz, against
0.2 GB here.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.containers import make_opener, read_head
from wfm_jax.readers.devices.blocks import (
    ACCELERATION_KEYS,
    MAX_RATE_DRIFT,
    TEMPERATURE_KEY,
    BlockBatch,
    ChannelKey,
    convert_blocks,
)
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES, Recording

_FILE_MAGIC = b"MD"
_HEADER_BYTES = 1024
_BLOCK_MAGIC = b"AX\xfc\x01"
_BLOCK_DTYPE = np.dtype(
    [
        ("magic", "S4"),
        ("fraction", "<u2"),
        ("session", "<u4"),
        ("sequence", "<u4"),
        ("time", "<u4"),
        ("scales_and_light", "<u2"),
        ("temperature", "<u2"),
        ("events_and_battery", "<u2"),
        ("rate", "u1"),
        ("layout", "u1"),
        ("offset", "<i2"),
        ("count", "<u2"),
        ("data", "u1", 480),
        ("checksum", "<u2"),
    ]
)
_PACKED_LAYOUT = 0x30
_UNPACKED_LAYOUT = 0x32
_GYROSCOPE_LAYOUT = 0x62
_MAX_BLOCK_SAMPLES = 120
# The samples in a full block, indexed by layout byte. It is 0 for an unsupported layout.
_BLOCK_CAPACITY = np.zeros(256, int)
_BLOCK_CAPACITY[[_PACKED_LAYOUT, _UNPACKED_LAYOUT, _GYROSCOPE_LAYOUT]] = _MAX_BLOCK_SAMPLES, 80, 40
# The shift and the mask of the year, month, day, hour, minute and second in a timestamp.
_TIMESTAMP_FIELDS = ((26, 63), (22, 15), (17, 31), (12, 31), (6, 63), (0, 63))
_TEN_BIT_MASK = 0x3FF
# The blocks read on each side of a batch for their timestamps. At any rate they span over 1 s.
_CONTEXT_BLOCKS = 128
# More samples than the 16-bit `offset` field can reach from either side.
_RUN_SEPARATION_SAMPLES = 2**17

RawBlocks = Shaped[np.ndarray, " B"]


def can_read(path: Path) -> bool:
    """Return whether `path` has the suffix `.cwa` and is not a directory."""
    return path.suffix.lower() == ".cwa" and not path.is_dir()


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the acceleration, gyroscope, temperature and light in `path`.

    Corrupt blocks become gaps, and are counted. `options` determines the subject ID.

    Raises:
        InputError: If the file has no Axivity header or no valid block.
    """
    if not path.is_file() or read_head(make_opener(path), len(_FILE_MAGIC)) != _FILE_MAGIC:
        raise InputError(f"{path} lacks the header of an Axivity file. Download it again.")
    lost_counts: Counter[str] = Counter()
    yield from convert_blocks(path, options, _read_batches(path, lost_counts), lost_counts)


def _read_batches(path: Path, lost_counts: Counter[str]) -> Iterator[BlockBatch]:
    data_bytes = max(path.stat().st_size - _HEADER_BYTES, 0)
    block_count, trailing_bytes = divmod(data_bytes, _BLOCK_DTYPE.itemsize)
    lost_counts["cut-short blocks"] += trailing_bytes > 0
    blocks_per_batch = max(limits.CHUNK_SAMPLES // _MAX_BLOCK_SAMPLES, 1)
    for first in range(0, block_count, blocks_per_batch):
        stop = min(first + blocks_per_batch, block_count)
        context_first = max(first - _CONTEXT_BLOCKS, 0)
        context_stop = min(stop + _CONTEXT_BLOCKS, block_count)
        byte_offset = _HEADER_BYTES + context_first * _BLOCK_DTYPE.itemsize
        blocks = np.fromfile(path, _BLOCK_DTYPE, context_stop - context_first, offset=byte_offset)

        is_valid = _find_valid_blocks(blocks)
        file_indices = context_first + np.flatnonzero(is_valid)
        in_batch = slice(*np.searchsorted(file_indices, [first, stop]))
        valid_count = len(file_indices[in_batch])
        lost_counts["damaged blocks"] += stop - first - valid_count
        if not valid_count:
            continue
        if not is_valid.all():
            blocks = blocks[is_valid]
        missing_counts = np.diff(blocks["sequence"].astype(np.int64)) - np.diff(file_indices)
        lost_counts["missing blocks"] += int(np.append(0, missing_counts)[in_batch].clip(0).sum())

        starts_s, periods_s = (array[in_batch] for array in _compute_block_timing(blocks))
        blocks = blocks[in_batch]
        format_changes = np.flatnonzero(~_has_same_format_as_next(blocks)) + 1
        for run_first, run_stop in pairwise([0, *format_changes, len(blocks)]):
            run = slice(run_first, run_stop)
            yield _decode_blocks(blocks[run], starts_s[run], periods_s[run])


def _find_valid_blocks(blocks: RawBlocks) -> Bool[np.ndarray, " B"]:
    checksums = blocks.view("<u2").reshape(len(blocks), -1).sum(axis=1, dtype=np.uint16)
    return (
        (blocks["magic"] == _BLOCK_MAGIC)
        & (checksums == 0)
        & (blocks["count"] > 0)
        & (blocks["count"] <= _BLOCK_CAPACITY[blocks["layout"]])
        & np.isfinite(_decode_timestamps(blocks["time"]))
        & (blocks["rate"] > 0)
    )


def _has_same_format_as_next(blocks: RawBlocks) -> Bool[np.ndarray, " B-1"]:
    return (np.diff(blocks["rate"]) == 0) & (np.diff(blocks["layout"]) == 0)


def _decode_rates_hz(blocks: RawBlocks) -> Float[np.ndarray, " B"]:
    return 3200 / 2.0 ** (15 - (blocks["rate"] & 15))


def _decode_timestamps(packed: Int[np.ndarray, " B"]) -> Float[np.ndarray, " B"]:
    """Return `packed` timestamps in seconds since 1970, or NaN where a field is out of range."""
    packed = packed.astype(np.int64)
    year, month, day, hour, minute, second = (
        packed >> shift & mask for shift, mask in _TIMESTAMP_FIELDS
    )
    months = np.datetime64("2000-01") + (12 * year + month - 1).astype("m8[M]")
    days = months.astype("M8[D]") + (day - 1).astype("m8[D]")
    seconds = days.astype(int) * SECONDS_PER_DAY + hour * 3600 + minute * 60 + second
    is_valid_date = (month >= 1) & (month <= 12) & (day >= 1)
    is_valid_time = (hour < 24) & (minute < 60) & (second < 60)
    return np.where(is_valid_date & is_valid_time, seconds, np.nan)


def _compute_block_timing(
    blocks: RawBlocks,
) -> tuple[Float[np.ndarray, " B"], Float[np.ndarray, " B"]]:
    """Return each block's start time and sample period, in seconds.

    A block's timestamp applies to one sample in or near the block, its anchor. Within a contiguous
    run of blocks, times are interpolated between anchors. Before the first anchor and after the
    last, they are extrapolated at the nominal rate.
    """
    rates_hz = _decode_rates_hz(blocks)
    sample_counts = blocks["count"].astype(np.int64)
    # If its top bit is set, the field holds the fraction of a second, in 15 bits.
    fractions_s = np.where(blocks["fraction"] >> 15, (blocks["fraction"] & 0x7FFF) / 32768, 0)
    anchor_times_s = _decode_timestamps(blocks["time"]) + fractions_s
    first_samples = np.cumsum(sample_counts) - sample_counts
    anchors = first_samples + blocks["offset"] + np.floor(fractions_s * rates_hz)

    nominal_intervals_s = np.diff(anchors) / rates_hz[1:]
    drifts_s = np.abs(np.diff(anchor_times_s) - nominal_intervals_s)
    is_contiguous = (
        (np.diff(blocks["sequence"]) == 1)
        & _has_same_format_as_next(blocks)
        & (drifts_s <= MAX_RATE_DRIFT * nominal_intervals_s)
    )
    run_ids = np.append(0, np.cumsum(~is_contiguous))
    # Separating the runs on the sample axis lets one interpolation serve all of them.
    first_samples = first_samples + run_ids * _RUN_SEPARATION_SAMPLES
    anchors = anchors + run_ids * _RUN_SEPARATION_SAMPLES
    first_anchors = anchors[np.searchsorted(run_ids, run_ids)]
    last_anchors = anchors[np.searchsorted(run_ids, run_ids + 1) - 1]

    def compute_times_s(samples: Int[np.ndarray, " B"]) -> Float[np.ndarray, " B"]:
        clipped = np.clip(samples, first_anchors, last_anchors)
        return np.interp(clipped, anchors, anchor_times_s) + (samples - clipped) / rates_hz

    starts_s = compute_times_s(first_samples)
    ends_s = compute_times_s(first_samples + sample_counts)
    return starts_s, (ends_s - starts_s) / sample_counts


def _decode_blocks(
    blocks: RawBlocks, starts_s: Float[np.ndarray, " B"], periods_s: Float[np.ndarray, " B"]
) -> BlockBatch:
    """Decode `blocks`, which all have the same rate and layout."""
    if blocks["layout"][0] == _PACKED_LAYOUT:
        per_sample = _decode_packed_samples(blocks)
    else:
        per_sample = _decode_unpacked_samples(blocks)
    raw_temperature = blocks["temperature"] & _TEN_BIT_MASK
    raw_light = blocks["scales_and_light"].astype(np.int32) & _TEN_BIT_MASK
    per_block = {
        TEMPERATURE_KEY: np.where(raw_temperature, raw_temperature * (75 / 256) - 50, np.nan),
        ("light", ""): np.where(raw_light, raw_light, np.nan),  # The sensor is not calibrated.
    }
    rate_hz = float(_decode_rates_hz(blocks)[0])
    sample_counts = blocks["count"].astype(int)
    return BlockBatch(rate_hz, starts_s, periods_s, sample_counts, per_sample, per_block)


def _decode_packed_samples(blocks: RawBlocks) -> dict[ChannelKey, Float[np.ndarray, "B W"]]:
    """Decode 32-bit samples: three signed 10-bit axes, below a shared 2-bit exponent."""
    samples = np.ascontiguousarray(blocks["data"]).view("<i4")
    g_per_count = (1 << (samples >> 30 & 3)).astype(np.float32) / 256
    return {
        key: (samples << shift >> 22).astype(np.float32) * g_per_count
        for key, shift in zip(ACCELERATION_KEYS, (22, 12, 2), strict=True)
    }


def _decode_unpacked_samples(blocks: RawBlocks) -> dict[ChannelKey, Float[np.ndarray, "B W"]]:
    """Decode 16-bit axes: those of the gyroscope, if there is one, then of the accelerometer."""
    layout = blocks["layout"][0]
    scales = blocks["scales_and_light"].astype(np.int32)[:, None]
    samples = np.ascontiguousarray(blocks["data"]).view("<i2")
    samples = samples.reshape(len(blocks), _BLOCK_CAPACITY[layout], -1)
    g_per_count = (2.0 ** -(8 + (scales >> 13))).astype(np.float32)
    acceleration = samples[..., -3:]
    channels: dict[ChannelKey, np.ndarray] = {
        key: acceleration[..., index] * g_per_count for index, key in enumerate(ACCELERATION_KEYS)
    }
    if layout == _GYROSCOPE_LAYOUT:
        degrees_per_s_per_count = (8000 / 32768 / 2.0 ** (scales >> 10 & 7)).astype(np.float32)
        for index, axis in enumerate(AXES):
            channels[f"gyro_{axis}", "deg/s"] = samples[..., index] * degrees_per_s_per_count
    return channels
