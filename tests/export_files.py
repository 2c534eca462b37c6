"""Writers of synthetic Apple Health, Empatica E4 and Fitbit exports."""

import datetime
import json
import zipfile
from typing import NamedTuple

import numpy as np

WATCH = (
    "&lt;&lt;HKDevice: 0x3012772a0&gt;, name:Apple Watch, manufacturer:Apple Inc., model:Watch, "
    "hardware:Watch6,7, software:10.2&gt;"
)
PHONE = WATCH.replace("Apple Watch", "iPhone").replace("Watch", "iPhone")
# The DTD is malformed, as it is in some real exports.
APPLE_PROLOG = """<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE HealthData [
<!ELEMENT HealthData (ExportDate,Me,(Record|Correlation|Workout)*)>
<!ATTLIST Record type CDATA #REQUIRED
<!ELEMENT Me EMPTY>
>
]>
<HealthData locale="en_GB">
 <ExportDate value="2024-06-01 08:10:05 +0200"/>
"""


class _SyntheticSeries(NamedTuple):
    record_fraction: float
    record_type: str
    unit: str
    device: str
    duration_s: int
    typical_value: float
    children: str = ""


_MOTION_CONTEXT = '<MetadataEntry key="HKMetadataKeyHeartRateMotionContext" value="0"/>'
# Grouped by type and source, as in a real export. The phone's counts overlap the watch's.
_SYNTHETIC_SERIES = [
    _SyntheticSeries(0.35, "HeartRate", "count/min", WATCH, 0, 75, _MOTION_CONTEXT),
    _SyntheticSeries(0.08, "StepCount", "count", WATCH, 300, 200),
    _SyntheticSeries(0.04, "StepCount", "count", PHONE, 500, 300),
    _SyntheticSeries(0.08, "DistanceWalkingRunning", "km", WATCH, 300, 0.15),
    _SyntheticSeries(0.04, "DistanceWalkingRunning", "km", PHONE, 500, 0.2),
    _SyntheticSeries(0.11, "BasalEnergyBurned", "kcal", WATCH, 400, 8),
    _SyntheticSeries(0.30, "ActiveEnergyBurned", "kcal", WATCH, 60, 0.5),
]
_SECONDS_PER_SYNTHETIC_RECORD = 50
_E4_RATES_HZ = {"ACC": 32, "BVP": 64, "EDA": 4, "TEMP": 4, "HR": 1}


def _format_apple_time(time, offset):
    if isinstance(time, str):
        return time
    return f"{datetime.datetime(2020, 1, 1) + datetime.timedelta(seconds=int(time))} {offset}"


def make_apple_record(
    record_type, start, end, value, unit="count", device=WATCH, children="", offset="+0200"
):
    """Return the XML of one record, with the elements `children` inside it.

    `start` and `end` are text, or wall-clock seconds since the start of 2020 at the UTC `offset`.
    """
    start = _format_apple_time(start, offset)
    end = _format_apple_time(end, offset)
    if not record_type.startswith("HK"):
        record_type = f"HKQuantityTypeIdentifier{record_type}"
    source = {WATCH: "Wrist", PHONE: "Pocket"}.get(device, "An app")
    ending = f">\n  {children}\n </Record>\n" if children else "/>\n"
    return (
        f' <Record type="{record_type}" sourceName="{source}" sourceVersion="10.2" '
        f'device="{device}" unit="{unit}" creationDate="{end}" startDate="{start}" '
        f'endDate="{end}" value="{value}"{ending}'
    )


def write_apple_export(path, records):
    """Write an export's XML, and return `path`.

    `records` is a list of elements, or the number of records to generate. 2.5 million fill 1 GB.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.write(APPLE_PROLOG)
        file.writelines(_generate_apple_records(records) if isinstance(records, int) else records)
        file.write("</HealthData>\n")
    return path


def _format_wall_clock_times(times):
    return [text.replace("T", " ") for text in times.astype(str).tolist()]


def _generate_apple_records(total_count):
    rng = np.random.default_rng(0)
    fractions = [series.record_fraction for series in _SYNTHETIC_SERIES]
    boundaries = np.round(np.cumsum([0, *fractions]) * total_count).astype(int)
    for count, series in zip(np.diff(boundaries), _SYNTHETIC_SERIES, strict=True):
        period_s = total_count * _SECONDS_PER_SYNTHETIC_RECORD // max(count, 1)
        starts = np.datetime64("2020-01-01", "s") + np.arange(count) * np.timedelta64(period_s, "s")
        ends = starts + np.timedelta64(series.duration_s, "s")
        values = np.round(series.typical_value * rng.uniform(0.6, 1.4, count), 3)
        template = make_apple_record(
            series.record_type,
            start="{0} +0200",
            end="{1} +0200",
            value="{2}",
            unit=series.unit,
            device=series.device,
            children=series.children,
        )
        columns = _format_wall_clock_times(starts), _format_wall_clock_times(ends), values.tolist()
        yield from map(template.format, *columns, strict=True)


def write_e4_session(directory, start_s=1644226061, duration_s=4):
    """Write an E4 session in `directory`, and return the expected values of each channel."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    expected = {}
    for sensor, rate_hz in _E4_RATES_HZ.items():
        is_acceleration = sensor == "ACC"
        names = ["x", "y", "z"] if is_acceleration else [sensor]
        resolution = 1.0 if is_acceleration else 0.25
        rows = rng.integers(-128, 128, (rate_hz * duration_s, len(names))) * resolution
        sensor_start_s = start_s + 10 if sensor == "HR" else start_s
        header_rows = [[f"{value:.6f}"] * len(names) for value in (sensor_start_s, rate_hz)]
        header = "\n".join(", ".join(cells) for cells in header_rows)
        np.savetxt(directory / f"{sensor}.csv", rows, "%g", ",", header=header, comments="")
        values = rows / 64 if is_acceleration else rows
        expected.update(zip(names, values.T, strict=True))
    (directory / "IBI.csv").write_text(f"{start_s:.6f}, IBI\n1.5,0.75\n2.375,0.875\n")
    return expected | {"IBI": np.array([0.75, 0.875])}


def write_fitbit_file(path, entries):
    """Write one JSON file of a Fitbit export.

    Each of `entries` is a sleep log, or a pair of a time such as `01/31/20 23:59:00` and a value.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    objects = [
        entry if isinstance(entry, dict) else {"dateTime": entry[0], "value": entry[1]}
        for entry in entries
    ]
    path.write_text(json.dumps(objects, indent=2))


def zip_directory(directory, path, prefix=""):
    """Archive the files under `directory` with `prefix` before their names, and return `path`."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(file for file in directory.rglob("*") if file.is_file()):
            member = zipfile.ZipInfo(prefix + file.relative_to(directory).as_posix())
            archive.writestr(member, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return path
