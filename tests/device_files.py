"""Writers of synthetic accelerometer files.

Each takes `acceleration` in g: an `[N, 3]` array, an iterable of such chunks, or a function that
returns either. Chunks may have any length, and only one is held in memory at a time. `rate` is the
nominal sample rate in hertz, and `true_rate` the rate that the timestamps imply.
"""

import gzip
import struct
import zipfile
from functools import reduce
from operator import xor

import numpy as np
import pandas as pd

START = "2024-02-28T23:59:50"
GENEACTIV_CALIBRATION = {"x": (25875, 439), "y": (25734, -662), "z": (25538, -3056)}
"""The gain and the offset of each axis."""

# The layout byte, the samples in a block and the scale bits of each layout.
_CWA_LAYOUTS = {
    "packed": (0x30, 120, 0),
    "unpacked": (0x32, 80, 0),
    "ax6": (0x62, 40, 4 << 13 | 2 << 10),
}
_CWA_TICKS_PER_SECOND = 32768
_GENEACTIV_PAGE_SAMPLES = 300
_GENEACTIV_PAGE_DIGITS = 3600
_DOTNET_UNIX_EPOCH_S = 62_135_596_800


def _rechunk(acceleration, size):
    """Yield chunks whose lengths are multiples of `size`, and then the remainder."""
    chunks = acceleration() if callable(acceleration) else acceleration
    if isinstance(chunks, np.ndarray):
        chunks = [chunks]
    remainder = None
    for chunk in chunks:
        if remainder is not None:
            chunk = np.concatenate([remainder, chunk])
        aligned, remainder = np.split(chunk, [len(chunk) - len(chunk) % size])
        if len(aligned):
            yield aligned
    if remainder is not None and len(remainder):
        yield remainder


def _to_unix_seconds(time):
    return int(pd.Timestamp(time).timestamp())


def _pack_cwa_timestamps(unix_seconds):
    times = pd.to_datetime(np.atleast_1d(unix_seconds), unit="s")
    fields = times.year - 2000, times.month, times.day, times.hour, times.minute, times.second
    shifts = 26, 22, 17, 12, 6, 0
    return sum(
        np.asarray(field, np.int64) << shift for field, shift in zip(fields, shifts, strict=True)
    )


def _pack_cwa_samples(values):
    """Return each sample as three 10-bit axes and a shared exponent."""
    counts = np.rint(values * 256).astype(np.int32).clip(-4096, 4095)
    x, y, z = np.where(counts < 0, ~counts, counts).T
    magnitude_bits = x | y | z
    exponent = (magnitude_bits > 511).astype(np.int32)
    exponent += magnitude_bits > 1023
    exponent += magnitude_bits > 2047
    x, y, z = counts.T >> exponent & 0x3FF
    return (x | y << 10 | z << 20 | exponent << 30).astype("<i4")


def _encode_cwa_samples(values, layout):
    if layout == "packed":
        return _pack_cwa_samples(values)
    if layout == "unpacked":
        return np.rint(values * 256).astype("<i2")
    return np.rint(np.c_[values[:, 3:] * 32768 / 2000, values[:, :3] * 4096]).astype("<i2")


def _make_cwa_header(start_s, rate_code, layout):
    start_time = int(_pack_cwa_timestamps(start_s)[0])
    hardware_type, sensor_config = (0x64, 2) if layout == "ax6" else (0x17, 0xFF)
    header = bytearray(b"\xff" * 64 + b" " * 960)
    fields = b"MD", 1020, hardware_type, 1234, 1, 0, start_time, 2**32 - 1, 0, 0, 0
    struct.pack_into("<2sHBHIHIIIBB", header, 0, *fields)
    struct.pack_into("<BBIB", header, 35, sensor_config, rate_code, start_time, 44)
    return header


def write_cwa(path, acceleration, start=START, rate=100, *, true_rate=None, layout="packed"):
    """Write an Axivity file, and return `path`.

    `layout` is `packed`, `unpacked` or `ax6`. For `ax6`, three more columns hold deg/s.
    """
    layout_code, block_samples, scale_bits = _CWA_LAYOUTS[layout]
    rate_code = 0x40 | 15 - round(np.log2(3200 / rate))
    start_s = _to_unix_seconds(start)
    sample_count = 0
    with open(path, "wb") as file:
        file.write(_make_cwa_header(start_s, rate_code, layout))
        for chunk in _rechunk(acceleration, block_samples):
            first_samples = sample_count + np.arange(0, len(chunk), block_samples)
            sample_count += len(chunk)
            padded = np.pad(chunk, [(0, -len(chunk) % block_samples), (0, 0)])
            data = _encode_cwa_samples(padded, layout)
            total_ticks = np.rint(first_samples / (true_rate or rate) * _CWA_TICKS_PER_SECOND)
            seconds, ticks = np.divmod(total_ticks, _CWA_TICKS_PER_SECOND)
            timestamps = _pack_cwa_timestamps(start_s + seconds.astype(int))
            sequence = first_samples // block_samples
            header_words = {
                "magic": 0x5841,
                "length": 508,
                "fraction": 0x8000 + ticks,
                "session_low": 1,
                "session_high": 0,
                "sequence_low": sequence,
                "sequence_high": sequence >> 16,
                "time_low": timestamps,
                "time_high": timestamps >> 16,
                "scales_and_light": scale_bits | 300,
                "temperature": 256,
                "events_and_battery": 190 << 8,
                "rate_and_layout": rate_code | layout_code << 8,
                "offset": -np.floor(ticks / _CWA_TICKS_PER_SECOND * rate),
                "count": np.minimum(sample_count - first_samples, block_samples),
            }
            blocks = np.zeros((len(first_samples), 256), "<u2")
            for index, word in enumerate(header_words.values()):
                blocks[:, index] = np.asarray(word).astype(np.int64) & 0xFFFF
            blocks[:, len(header_words) : -1] = data.reshape(len(blocks), -1).view("<u2")
            blocks[:, -1] = -blocks.sum(axis=1, dtype=np.uint16)  # The checksum.
            file.write(blocks)
    return path


def _pack_int12(values):
    """Return `values` as big-endian 12-bit integers."""
    padded = np.append(values.ravel(), [0] * (values.size % 2)).astype(np.int32) & 0xFFF
    even, odd = padded.reshape(-1, 2).T
    packed = np.stack([even >> 4, even << 4 | odd >> 8, odd], axis=1).astype(np.uint8)
    return packed.tobytes()[: (3 * values.size + 1) // 2]


def write_geneactiv(path, acceleration, start=START, rate=100, *, true_rate=None):
    """Write a GENEActiv file, and return `path`. A last page of under 300 samples is truncated."""
    header = [
        "Device Identity",
        "Device Type:GENEActiv",
        f"Measurement Frequency:{rate} Hz",
        "Calibration Data",
    ]
    for axis, (gain, offset) in GENEACTIV_CALIBRATION.items():
        header += [f"{axis} gain:{gain}", f"{axis} offset:{offset}"]
    header += ["Volts:300", "Lux:800", "", ""]
    gains, offsets = np.array(list(GENEACTIV_CALIBRATION.values())).T
    start = pd.Timestamp(start)
    page = 0
    with open(path, "w", newline="") as file:
        file.write("\r\n".join(header))
        for chunk in _rechunk(acceleration, _GENEACTIV_PAGE_SAMPLES):
            counts = np.rint((chunk * gains + offsets) / 100).clip(-2048, 2047)
            light = np.full(len(counts), 600 << 2)
            digits = _pack_int12(np.c_[counts, light]).hex().upper()
            for first_digit in range(0, len(digits), _GENEACTIV_PAGE_DIGITS):
                elapsed_ms = round(page * _GENEACTIV_PAGE_SAMPLES * 1000 / (true_rate or rate))
                time = start + pd.Timedelta(milliseconds=elapsed_ms)
                file.write(
                    f"Recorded Data\r\nDevice Unique Serial Code:012345\r\nSequence Number:{page}"
                    f"\r\nPage Time:{time:%Y-%m-%d %H:%M:%S}:{time.microsecond // 1000:03}\r\n"
                    "Unassigned:\r\nTemperature:21.5\r\nBattery voltage:4.1\r\n"
                    f"Device Status:Recording\r\nMeasurement Frequency:{rate}\r\n"
                    f"{digits[first_digit : first_digit + _GENEACTIV_PAGE_DIGITS]}\r\n"
                )
                page += 1
    return path


def make_gt3x_record(record_type, time_s, payload):
    """Return one record of `log.bin`, with its checksum."""
    record = struct.pack("<BBIH", 0x1E, record_type, time_s, len(payload)) + payload
    return record + bytes([0xFF ^ reduce(xor, record)])


def write_gt3x_members(path, members, start=START, rate=30, info=(), compression=0):
    """Write a `.gt3x` archive with an `info.txt`, and return `path`.

    `members` maps each other name to an iterable of bytes. `info` overrides fields of `info.txt`,
    and a value of None removes one.
    """
    fields = {
        "Serial Number": "TAS1E00000001",
        "Firmware": "1.7.2",
        "Sample Rate": rate,
        "Start Date": (_to_unix_seconds(start) + _DOTNET_UNIX_EPOCH_S) * 10**7,
        "Acceleration Scale": 256.0,
    }
    fields.update(info)
    text = "".join(f"{key}: {value}\r\n" for key, value in fields.items() if value is not None)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, chunks in (members | {"info.txt": [text.encode()]}).items():
            with archive.open(name, "w") as file:
                file.writelines(chunks)
    return path


def _generate_gt3x_log(acceleration, start, rate, layout):
    time_s = _to_unix_seconds(start)
    is_idle = False
    for chunk in _rechunk(acceleration, rate):
        for samples in chunk[: len(chunk) // rate * rate].reshape(-1, rate, 3):
            if np.isnan(samples[0, 0]) != is_idle:
                is_idle = not is_idle
                yield make_gt3x_record(0x03, time_s, b"\x08" if is_idle else b"\x09")
            if not is_idle:
                counts = np.rint(samples * 256).astype("<i2")
                if layout == "packed":
                    yield make_gt3x_record(0x00, time_s, _pack_int12(counts[:, [1, 0, 2]]))
                else:
                    yield make_gt3x_record(0x1A, time_s, counts.tobytes())
            time_s += 1


def write_gt3x(path, acceleration, start=START, rate=30, *, layout="unpacked", **archive_options):
    """Write an ActiGraph file, and return `path`.

    `layout` is `unpacked`, `packed` or `legacy`. The first two drop a final partial second, and
    write each second of NaN as idle sleep. `archive_options` go to `write_gt3x_members`.
    """
    if layout == "legacy":
        counts = (np.rint(chunk[:, [1, 0, 2]] * 341) for chunk in _rechunk(acceleration, 2))
        members = {"activity.bin": map(_pack_int12, counts)}
    else:
        members = {"log.bin": _generate_gt3x_log(acceleration, start, rate, layout)}
    return write_gt3x_members(path, members, start, rate, **archive_options)


def write_actilife(
    path,
    acceleration,
    start=START,
    rate=30,
    *,
    date_formats=("M/d/yyyy", "%m/%d/%Y"),
    column_names=True,
):
    """Write ActiLife's raw CSV, compressed if `path` ends with `.gz`, and return `path`.

    `date_formats` is one date format in the syntax of ActiLife and of strftime. `column_names`
    selects whether the row of column names is written.
    """
    actilife_format, strftime_format = date_formats
    start = pd.Timestamp(start)
    header = [
        "------------ Data File Created By ActiGraph GT3X+ ActiLife v6.13.4 Firmware v1.7.2 "
        f"date format {actilife_format} at {rate} Hz  Filter Normal -----------",
        "Serial Number: TAS1E00000001",
        f"Start Time {start:%H:%M:%S}",
        f"Start Date {start:{strftime_format}}",
        "Epoch Period (hh:mm:ss) 00:00:00",
        "Download Time 12:00:00",
        f"Download Date {start:{strftime_format}}",
        "Current Memory Address: 0",
        "Current Battery Voltage: 4.26     Mode = 12",
        "-" * 50,
    ]
    if column_names:
        header.append("Accelerometer X,Accelerometer Y,Accelerometer Z")
    open_file = gzip.open if str(path).endswith(".gz") else open
    with open_file(path, "wt", newline="") as file:
        file.write("\r\n".join(header) + "\r\n")
        for chunk in _rechunk(acceleration, 1):
            file.write("%.3f,%.3f,%.3f\r\n" * len(chunk) % tuple(chunk.ravel().tolist()))
    return path
