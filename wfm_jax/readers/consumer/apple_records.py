"""Loads the records of an Apple Health export into compact arrays, grouped by channel."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from wfm_jax.core.errors import InputError
from wfm_jax.core.names import split_words
from wfm_jax.readers import limits
from wfm_jax.readers.consumer.apple_xml import XmlRecord, scan_xml_records
from wfm_jax.readers.containers import FileOpener
from wfm_jax.readers.intervals import SECONDS_PER_DAY, Seconds

RecordArray = Shaped[np.ndarray, " N"]
"""A structured array with the fields of `_RECORD_DTYPE`."""

INVALID_RECORD_REASON = "records with an unreadable or absurd date or value"
"""The key in `Recording.lost` for records with an invalid time or value."""
MAX_RECORD_DAYS = 31
"""The longest valid duration of a record."""
SLEEP_CHANNEL = "asleep"

_RECORD_DTYPE = np.dtype(
    [
        ("start", "f8"),  # Unix seconds.
        ("end", "f8"),
        ("value", "f4"),
        ("offset", "i2"),  # Minutes ahead of UTC.
        ("source", "i2"),  # A value of `AppleExport.source_ids`.
        ("unit", "i2"),  # A value of `AppleExport.unit_ids`.
    ]
)
_QUANTITY_TYPE_PREFIX = "HKQuantityTypeIdentifier"
_SLEEP_TYPE = "HKCategoryTypeIdentifierSleepAnalysis"
_SLEEP_STAGE_PREFIX = "HKCategoryValueSleepAnalysis"
_SLEEP_STAGE_VALUES = {
    "Awake": 0.0,
    "Asleep": 1.0,
    "AsleepUnspecified": 1.0,
    "AsleepCore": 1.0,
    "AsleepDeep": 1.0,
    "AsleepREM": 1.0,
}
_CHANNEL_NAMES = {
    "StepCount": "steps",
    "DistanceWalkingRunning": "distance",
    "ActiveEnergyBurned": "active_energy",
    "BasalEnergyBurned": "basal_energy",
    "FlightsClimbed": "floors",
    "HeartRateVariabilitySDNN": "hrv",
    "OxygenSaturation": "spo2",
    "VO2Max": "vo2_max",
}
_SUMMED_CHANNELS = re.compile(
    r"steps|floors|(active|basal)_energy|(distance|dietary|number_of)(_.*)?"
    r"|(exercise|stand|move)_time|(push|swimming_stroke)_count"
    r"|time_in_daylight|nike_fuel|inhaler_usage|insulin_delivery"
)
_DEVICES_BY_PRIORITY = ("Watch", "iPhone")
_WALL_CLOCK_FORMAT = "%Y-%m-%d %H:%M:%S"
_WALL_CLOCK_LENGTH = 19
_UTC_OFFSET = re.compile(r" ([+-])(0\d|1[0-4])([0-5]\d)")
_MAX_ABSOLUTE_VALUE = 1e9
_BATCH_RECORDS = 2**15


@dataclass
class AppleExport:
    """All valid records of an export.

    The XML is ordered by type and source instead of time, so the records are held in memory, at
    26 bytes each.

    Attributes:
        path: The path of the export, for messages.
        records: The batches of records of each channel.
        source_ids: The ID of each source, keyed by its priority and name. Priority 0 is highest.
        unit_ids: The ID of each unit. The IDs count from 0 in insertion order.
        zone_counts: How often the metadata names each time zone.
        lost_counts: Counts of skipped data by reason.
    """

    path: Path
    records: dict[str, list[RecordArray]] = field(default_factory=lambda: defaultdict(list))
    source_ids: dict[tuple[int, str], int] = field(default_factory=dict)
    unit_ids: dict[str, int] = field(default_factory=dict)
    zone_counts: Counter[str] = field(default_factory=Counter)
    lost_counts: Counter[str] = field(default_factory=Counter)


def load_export(open_file: FileOpener, path: Path) -> AppleExport:
    """Return the export in the XML file that `open_file` opens. `path` is used in messages."""
    export = AppleExport(path)
    xml_records = scan_xml_records(open_file, path, export.zone_counts, export.lost_counts)
    for batch in batched(xml_records, _BATCH_RECORDS):
        _add_records(export, batch)
    return export


def is_summed(channel_name: str) -> bool:
    """Return whether `channel_name` is a cumulative HealthKit quantity, such as steps."""
    return bool(_SUMMED_CHANNELS.fullmatch(channel_name))


def _add_records(export: AppleExport, batch: Sequence[XmlRecord]) -> None:
    table = pd.DataFrame(list(batch), columns=list(XmlRecord._fields), dtype="str")
    starts_s, offsets_minutes = _parse_timestamps(table["start"])
    ends_s, _ = _parse_timestamps(table["end"])
    numbers = pd.to_numeric(table["value"], errors="coerce").to_numpy(float, na_value=np.nan)
    groups = table.groupby(["type", "unit", "source_name", "device_model"]).indices
    for rows in groups.values():
        record_type, unit, source_name, device_model, *_ = batch[rows[0]]
        name = _get_channel_name(record_type)
        if record_type == _SLEEP_TYPE:
            stages = table["value"].iloc[rows].str.removeprefix(_SLEEP_STAGE_PREFIX)
            has_stage = (stages != "InBed").to_numpy()
            reason = "in-bed records, which do not say asleep or awake"
            export.lost_counts[reason] += int((~has_stage).sum())
            rows = rows[has_stage]
            values = stages[has_stage].map(_SLEEP_STAGE_VALUES).to_numpy(float)
        elif record_type.startswith(_QUANTITY_TYPE_PREFIX) and name:
            values = numbers[rows]
        else:
            export.lost_counts["records that are not measurements"] += len(rows)
            continue

        min_value = 0 if is_summed(name) else -_MAX_ABSOLUTE_VALUE
        durations_s = ends_s[rows] - starts_s[rows]
        is_valid = (values >= min_value) & (values < _MAX_ABSOLUTE_VALUE)
        is_valid &= (durations_s >= 0) & (durations_s <= MAX_RECORD_DAYS * SECONDS_PER_DAY)
        export.lost_counts[INVALID_RECORD_REASON] += int((~is_valid).sum())
        rows = rows[is_valid]

        # Older records name no device, but the default name of a source includes its model.
        source_key = (_get_priority(device_model or source_name), source_name)
        records = np.empty(len(rows), _RECORD_DTYPE)
        records["start"] = starts_s[rows]
        records["end"] = ends_s[rows]
        records["offset"] = offsets_minutes[rows]
        records["value"] = values[is_valid] * (100 if unit == "%" else 1)  # 97% is stored as 0.97.
        records["source"] = export.source_ids.setdefault(source_key, len(export.source_ids))
        records["unit"] = export.unit_ids.setdefault(unit, len(export.unit_ids))
        export.records[name].append(records)
        _check_export_size(export)


def _check_export_size(export: AppleExport) -> None:
    if max(len(export.records), len(export.source_ids), len(export.unit_ids)) > limits.MAX_CHANNELS:
        raise InputError(
            f"{export.path} has too many types or sources (over {limits.MAX_CHANNELS}). "
            "Export it again."
        )


def _parse_timestamps(text: pd.Series) -> tuple[Seconds, Float[np.ndarray, " N"]]:
    """Return the Unix seconds and UTC offset in minutes of each `2024-01-01 01:01:36 +0200`."""
    wall_clock_text = text.str[:_WALL_CLOCK_LENGTH]
    wall_clock = pd.to_datetime(wall_clock_text, format=_WALL_CLOCK_FORMAT, errors="coerce")
    since_epoch = wall_clock.to_numpy("datetime64[s]") - np.datetime64(0, "s")
    codes, unique_offsets = pd.factorize(text.str[_WALL_CLOCK_LENGTH:])
    offsets_minutes = np.array([_parse_utc_offset(offset) for offset in unique_offsets])[codes]
    return since_epoch / np.timedelta64(1, "s") - 60 * offsets_minutes, offsets_minutes


def _parse_utc_offset(text: str) -> float:
    """Return the minutes of an offset such as ` +0200`, or NaN if `text` is invalid."""
    match = _UTC_OFFSET.fullmatch(text)
    if not match:
        return np.nan
    sign, hours, minutes = match.groups()
    return int(sign + hours) * 60 + int(sign + minutes)


def _get_channel_name(record_type: str) -> str:
    if record_type == _SLEEP_TYPE:
        return SLEEP_CHANNEL
    short_type = record_type.removeprefix(_QUANTITY_TYPE_PREFIX).removeprefix("Apple")
    return _CHANNEL_NAMES.get(short_type) or "_".join(split_words(short_type))


def _get_priority(device_description: str) -> int:
    """Return 0 for a watch, 1 for a phone and 2 for any other source."""
    for priority, device in enumerate(_DEVICES_BY_PRIORITY):
        if device in device_description:
            return priority
    return len(_DEVICES_BY_PRIORITY)
