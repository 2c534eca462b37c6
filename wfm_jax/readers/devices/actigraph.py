"""The reader for ActiGraph `.gt3x` files.

It follows ActiGraph's GT3X-File-Format and NHANES-GT3X-File-Format. No permissively licensed
library reads these files. Unlike ActiLife, this reader does not round values to 3 decimals.
"""

import re
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from numpy.lib.stride_tricks import sliding_window_view

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.containers import READ_ERRORS
from wfm_jax.readers.devices.actigraph_log import LogRecords, scan_log_records
from wfm_jax.readers.devices.blocks import (
    ACCELERATION_KEYS,
    IDLE_SLEEP_REASON,
    BlockBatch,
    convert_blocks,
    unpack_int12,
)
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Recording

_PACKED_ACTIVITY_RECORD = 0x00
_EVENT_RECORD = 0x03
_LUX_RECORD = 0x05
_PARAMETERS_RECORD = 0x15
_UNPACKED_ACTIVITY_RECORD = 0x1A
_IDLE_SLEEP_START_EVENT = 0x08
_IDLE_SLEEP_END_EVENT = 0x09
# A parameter is an address space, an identifier, a 23-bit signed fraction and a binary exponent.
_PARAMETER = struct.Struct("<HH3sb")
_ACCELERATION_SCALE_PARAMETER = (0, 55)

_PACKED_SAMPLE_PAIR_BYTES = 9  # Two samples of three 12-bit axes.
_UNPACKED_SAMPLE_BYTES = 6
_TYPICAL_SAMPLE_BYTES = 5
_LEGACY_COUNTS_PER_G = 341.0
_COUNTS_PER_G_BY_MODEL = {"NEO": 341.0, "CLE": 341.0, "MRA": 341.0, "MOS": 256.0}
_MAX_COUNTS_PER_G = 2**16
_MAX_RATE_HZ = 4096
_MAX_INFO_BYTES = 2**16
_MIN_RAW_LIGHT = 20
_INVALID_RAW_LIGHT = 0xFFFF
_LIGHT_KEY = ("light", "lux")
# .NET counts ticks of 100 ns from the year 1.
_DOTNET_TICKS_PER_SECOND = 10**7
_DOTNET_UNIX_EPOCH_S = 62_135_596_800


class _DeviceInfo(NamedTuple):
    """The fields of `info.txt`, and the sample rate and start time parsed from them."""

    fields: dict[str, str]
    rate_hz: int
    start_s: int

    @property
    def model(self) -> str:
        """The prefix of the serial number, such as `MOS`."""
        return self.fields.get("Serial Number", "")[:3]


def can_read(path: Path) -> bool:
    """Return whether `path` has the suffix `.gt3x` and is not a directory."""
    return path.suffix.lower() == ".gt3x" and not path.is_dir()


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the acceleration and light in `path`.

    Corrupt records and idle sleep become gaps, and are counted. `options` determines the subject.

    Raises:
        InputError: If the archive is corrupt, or lacks the samples or a required field.
    """
    lost_counts: Counter[str] = Counter()
    with limits.open_zip(path) as archive:
        names = set(archive.namelist())
        if "info.txt" not in names or not names & {"log.bin", "activity.bin"}:
            raise InputError(
                f"{path} lacks info.txt, or both log.bin and activity.bin. Download it again."
            )
        try:
            info = _read_info(archive)
            if "log.bin" in names:
                batches = _read_log_batches(archive, info, lost_counts)
            else:
                batches = _read_legacy_batches(archive, info)
            yield from convert_blocks(path, options, batches, lost_counts)
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"{path}: info.txt gives no {error}. Download it again.") from None
        except READ_ERRORS as error:
            raise InputError(f"{path} is corrupt ({error}). Download it again.") from None


def _read_info(archive: zipfile.ZipFile) -> _DeviceInfo:
    with archive.open("info.txt") as file:
        text = file.read(_MAX_INFO_BYTES).decode("utf-8-sig", "replace")
    fields = dict(re.findall(r"^([\w ]+): *(.*\S)", text, re.MULTILINE))
    rate_hz = int(fields["Sample Rate"])
    start_s = _parse_dotnet_ticks(fields["Start Date"])
    if not (0 < rate_hz <= _MAX_RATE_HZ and 0 <= start_s < 2**32):
        raise ValueError("its Sample Rate or Start Date is out of range")
    return _DeviceInfo(fields, rate_hz, start_s)


def _parse_dotnet_ticks(ticks: str) -> int:
    """Return .NET `ticks` as seconds since 1970."""
    return int(ticks) // _DOTNET_TICKS_PER_SECOND - _DOTNET_UNIX_EPOCH_S


def _read_log_batches(
    archive: zipfile.ZipFile, info: _DeviceInfo, lost_counts: Counter[str]
) -> Iterator[BlockBatch]:
    """Read `log.bin`, in which each activity record holds one second of samples."""
    member = archive.getinfo("log.bin")
    # Skip the zip's CRC check. Records have checksums, so a corrupt byte loses only one record.
    del member.CRC
    batch_bytes = _TYPICAL_SAMPLE_BYTES * limits.CHUNK_SAMPLES
    counts_per_g = None
    sleep_start_s = None
    with archive.open(member) as log_file:
        for records in scan_log_records(log_file, batch_bytes, info.start_s, lost_counts):
            counts_per_g = _find_acceleration_scale(records) or counts_per_g
            sleep_start_s = _count_idle_sleep(records, sleep_start_s, lost_counts)
            is_activity = _find_activity_records(records, info.rate_hz, lost_counts)
            if not is_activity.any():
                continue
            samples = _decode_activity_records(records, is_activity, info.rate_hz)
            starts_s = records.times_s[is_activity]
            sample_counts = np.full(len(samples), info.rate_hz)
            light = _look_up_light(records, starts_s)
            yield _make_batch(samples, starts_s, sample_counts, light, info, counts_per_g)
    if sleep_start_s:
        end_s = _parse_dotnet_ticks(info.fields.get("Last Sample Time", "0"))
        lost_counts[IDLE_SLEEP_REASON] += max(end_s - sleep_start_s, 0)


def _find_acceleration_scale(records: LogRecords) -> float | None:
    """Return the last nonzero counts per g that a parameters record states, or None."""
    counts_per_g = None
    is_parameters = records.types == _PARAMETERS_RECORD
    offsets = records.offsets[is_parameters]
    for offset, size in zip(offsets, records.sizes[is_parameters], strict=True):
        payload = records.data[offset : offset + size - size % _PARAMETER.size].tobytes()
        for address_space, identifier, fraction, exponent in _PARAMETER.iter_unpack(payload):
            if (address_space, identifier) == _ACCELERATION_SCALE_PARAMETER:
                value = int.from_bytes(fraction, "little", signed=True) * 2.0 ** (exponent - 23)
                counts_per_g = value or counts_per_g
                break
    return counts_per_g


def _count_idle_sleep(
    records: LogRecords, sleep_start_s: int | None, lost_counts: Counter[str]
) -> int | None:
    """Add finished periods of idle sleep to `lost_counts`, and return the start of an open one."""
    is_event = (records.types == _EVENT_RECORD) & (records.sizes == 1)
    events = records.data[records.offsets[is_event]].tolist()
    for event, time_s in zip(events, records.times_s[is_event].tolist(), strict=True):
        if event == _IDLE_SLEEP_START_EVENT:
            sleep_start_s = time_s
        elif event == _IDLE_SLEEP_END_EVENT and sleep_start_s:
            lost_counts[IDLE_SLEEP_REASON] += max(time_s - sleep_start_s, 0)
            sleep_start_s = None
    return sleep_start_s


def _get_activity_sizes(rate_hz: int) -> dict[int, int]:
    """Return the payload size in bytes of each type of activity record."""
    return {
        _PACKED_ACTIVITY_RECORD: (_PACKED_SAMPLE_PAIR_BYTES * rate_hz + 1) // 2,
        _UNPACKED_ACTIVITY_RECORD: _UNPACKED_SAMPLE_BYTES * rate_hz,
    }


def _find_activity_records(
    records: LogRecords, rate_hz: int, lost_counts: Counter[str]
) -> Bool[np.ndarray, " R"]:
    """Return a mask of the activity records of the right size, and count the others as lost."""
    is_valid = np.zeros(len(records.types), bool)
    for record_type, size in _get_activity_sizes(rate_hz).items():
        # A payload of one byte means that the device was docked.
        has_samples = (records.types == record_type) & (records.sizes > 1)
        is_valid |= has_samples & (records.sizes == size)
        lost_counts["damaged records"] += int((has_samples & (records.sizes != size)).sum())
    return is_valid


def _decode_activity_records(
    records: LogRecords, is_activity: Bool[np.ndarray, " R"], rate_hz: int
) -> Int[np.ndarray, "B rate 3"]:
    types = records.types[is_activity]
    offsets = records.offsets[is_activity]
    samples = np.empty((len(types), rate_hz, 3), np.int16)
    for record_type, size in _get_activity_sizes(rate_hz).items():
        has_type = types == record_type
        if not has_type.any():
            continue
        payloads = sliding_window_view(records.data, size)[offsets[has_type]]
        if record_type == _PACKED_ACTIVITY_RECORD:
            samples[has_type] = _unpack_samples(payloads, rate_hz)
        else:
            samples[has_type] = payloads.view("<i2").reshape(-1, rate_hz, 3)
    return samples


def _look_up_light(records: LogRecords, times_s: Int[np.ndarray, " B"]) -> Float[np.ndarray, " B"]:
    """Return the illuminance in lux at each of `times_s`, or NaN where none was recorded."""
    is_lux = (records.types == _LUX_RECORD) & (records.sizes == 2)
    offsets = records.offsets[is_lux]
    lux = records.data[offsets] + 256.0 * records.data[offsets + 1]
    lux_by_time = dict(zip(records.times_s[is_lux].tolist(), lux.tolist(), strict=True))
    return np.array([lux_by_time.get(time_s, np.nan) for time_s in times_s.tolist()])


def _read_legacy_batches(archive: zipfile.ZipFile, info: _DeviceInfo) -> Iterator[BlockBatch]:
    """Read `activity.bin` of firmware up to 2.5.0: contiguous samples without timestamps."""
    rate_hz = info.rate_hz
    # An even number of seconds ends on a byte boundary.
    batch_seconds = 2 * max(limits.CHUNK_SAMPLES // (2 * rate_hz), 1)
    batch_bytes = _PACKED_SAMPLE_PAIR_BYTES * rate_hz * batch_seconds // 2
    raw_light = np.empty(0, "<u2")
    if "lux.bin" in archive.namelist():
        content = archive.read("lux.bin")
        raw_light = np.frombuffer(content, "<u2", len(content) // 2)

    first_second = 0
    with archive.open("activity.bin") as file:
        while True:
            content = file.read(batch_bytes)
            sample_count = len(content) * 2 // _PACKED_SAMPLE_PAIR_BYTES
            if not sample_count:
                return
            sample_counts = np.diff(np.append(np.arange(0, sample_count, rate_hz), sample_count))
            samples = _unpack_samples(np.frombuffer(content, np.uint8)[None], sample_count)[0]
            samples = np.pad(samples, [(0, -sample_count % rate_hz), (0, 0)])
            samples = samples.reshape(-1, rate_hz, 3)
            light = _decode_legacy_light(raw_light[first_second:], len(samples), info.model)
            starts_s = info.start_s + first_second + np.arange(len(samples))
            yield _make_batch(samples, starts_s, sample_counts, light, info, _LEGACY_COUNTS_PER_G)
            first_second += batch_seconds


def _decode_legacy_light(
    raw_light: Int[np.ndarray, " L"], second_count: int, model: str
) -> Float[np.ndarray, " B"]:
    """Return the first `second_count` values of `raw_light` in lux, padded with NaN."""
    lux_per_count, max_lux = (3.25, 6000) if model == "MRA" else (1.25, 2500)
    raw_light = raw_light[:second_count]
    lux = np.minimum(raw_light * lux_per_count, max_lux)
    lux[(raw_light < _MIN_RAW_LIGHT) | (raw_light == _INVALID_RAW_LIGHT)] = 0
    return np.pad(lux, (0, second_count - len(lux)), constant_values=np.nan)


def _unpack_samples(
    payloads: UInt8[np.ndarray, "B bytes"], sample_count: int
) -> Int[np.ndarray, "B sample_count 3"]:
    """Unpack 12-bit samples, which are stored in the order y, x, z, to the order x, y, z."""
    samples = unpack_int12(payloads)[:, : 3 * sample_count].reshape(-1, sample_count, 3)
    return samples[..., [1, 0, 2]]


def _resolve_counts_per_g(info: _DeviceInfo, stated_counts_per_g: float | None) -> float:
    """Return the scale that the data states, else that of `info.txt`, else the model's default."""
    counts_per_g = stated_counts_per_g
    is_known_model = info.model in _COUNTS_PER_G_BY_MODEL
    if not counts_per_g and ("Acceleration Scale" in info.fields or not is_known_model):
        counts_per_g = float(info.fields["Acceleration Scale"].replace(",", "."))
    counts_per_g = counts_per_g or _COUNTS_PER_G_BY_MODEL.get(info.model, 0)
    if not 1 <= counts_per_g <= _MAX_COUNTS_PER_G:
        raise ValueError(f"its scale is {counts_per_g:g} counts per g")
    return counts_per_g


def _make_batch(
    samples: Int[np.ndarray, "B rate 3"],
    starts_s: Int[np.ndarray, " B"],
    sample_counts: Int[np.ndarray, " B"],
    light: Float[np.ndarray, " B"],
    info: _DeviceInfo,
    stated_counts_per_g: float | None,
) -> BlockBatch:
    counts_per_g = np.float32(_resolve_counts_per_g(info, stated_counts_per_g))
    x, y, z = (samples[..., axis] / counts_per_g for axis in range(3))
    if info.model == "MOS" and info.fields.get("Firmware") == "1.6.0":
        x, y = y, -x  # This firmware rotates the axes by 90 degrees.
    return BlockBatch(
        rate_hz=info.rate_hz,
        starts_s=starts_s.astype(float),
        periods_s=np.full(len(samples), 1 / info.rate_hz),
        sample_counts=sample_counts,
        per_sample=dict(zip(ACCELERATION_KEYS, (x, y, z), strict=True)),
        per_block={_LIGHT_KEY: light} if np.isfinite(light).any() else {},
    )
