"""The reader for Apple Health exports: `export.xml`, its directory or its zip archive."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.consumer.apple_priority import resolve_source_overlaps
from wfm_jax.readers.consumer.apple_records import (
    INVALID_RECORD_REASON,
    MAX_RECORD_DAYS,
    SLEEP_CHANNEL,
    AppleExport,
    RecordArray,
    is_summed,
    load_export,
)
from wfm_jax.readers.containers import (
    READ_ERRORS,
    FileOpener,
    infer_subject_id,
    make_opener,
    open_container,
    read_head,
)
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Channel, Recording
from wfm_jax.readers.time_zones import format_utc_offset, is_time_zone

_EXPORT_DIRECTORY = "apple_health_export"
# These identify the directory of an export that has been renamed.
_COMPANION_ENTRIES = ("export_cda.xml", "workout-routes", "electrocardiograms")
_ROOT_ELEMENT = re.compile(rb"<(!DOCTYPE\s+)?HealthData\b")


def can_read(path: Path) -> bool:
    """Return whether `path` is an export's XML file, or a directory or zip archive with one."""
    with contextlib.suppress(*READ_ERRORS):
        if path.is_dir():
            if not _is_export_directory(path):
                return False
        elif path.suffix.lower() not in (".xml", ".zip"):
            return False
        try:
            with open_container(path, _list_xml_files) as files:
                return any(_find_export_names(files))
        except InputError:  # A truncated archive still begins with the name of its first member.
            return _EXPORT_DIRECTORY.encode() in read_head(make_opener(path), 128)
    return False


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the quantities and the sleep in each export in `path`, on a UTC clock.

    Unless `options` says otherwise, the subject ID is the last component of the path that is not
    one of Apple's default names.

    Raises:
        InputError: If `path` has no export, or an export has no valid measurement.
    """
    with open_container(path, _list_xml_files) as files:
        is_single_file = path.is_file() and path.suffix.lower() != ".zip"
        names = list(files if is_single_file else _find_export_names(files))
        if not names:
            raise InputError(f"{path} holds no readable Apple Health export. Export it again.")
        for name in names:
            source = path if len(names) == 1 else path / PurePosixPath(name)
            # In the default directory, the file's name is localized and never names the subject.
            named_path = source.parent if source.parent.name == _EXPORT_DIRECTORY else source
            default_id = infer_subject_id(named_path, f"export|{_EXPORT_DIRECTORY}")
            subject_id = options.subject_of(source, default_id)
            yield from _convert_export(load_export(files[name], source), subject_id)


def _is_export_directory(directory: Path) -> bool:
    if directory.name.startswith(_EXPORT_DIRECTORY):
        return True
    return any((directory / name).exists() for name in _COMPANION_ENTRIES)


def _list_xml_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.xml"))


def _find_export_names(files: dict[str, FileOpener]) -> Iterator[str]:
    """Identify the exports by their content, since the file name follows the phone's language."""
    for name, open_file in files.items():
        if name.lower().endswith(".xml") and _ROOT_ELEMENT.search(read_head(open_file)):
            yield name


def _convert_export(export: AppleExport, subject_id: str) -> Iterator[Recording]:
    first_s, last_s = _find_plausible_range(export)
    zones_by_offset = _map_offsets_to_zones(export)
    units = list(export.unit_ids)
    source = str(export.path)
    start = np.datetime64(int(first_s), "s")
    for name in list(export.records):
        records = _pop_clean_records(export, name, first_s, last_s)
        has_durations = bool((records["end"] > records["start"]).all())
        groups = pd.DataFrame(records[["offset", "unit"]]).groupby(["offset", "unit"]).indices
        for indices in groups.values():
            unit = units[records["unit"][indices[0]]]
            zone = zones_by_offset[int(records["offset"][indices[0]])]
            for first in range(0, len(indices), limits.CHUNK_SAMPLES):
                chunk = records[indices[first : first + limits.CHUNK_SAMPLES]]
                channel = Channel(
                    name,
                    unit,
                    chunk["value"].copy(),
                    rate_hz=0.0,
                    times=chunk["start"] - first_s,
                    summed=is_summed(name),
                    durations=chunk["end"] - chunk["start"] if has_durations else None,
                )
                yield Recording(subject_id, source, (channel,), start, "utc", zone)
    if lost := +export.lost_counts:
        zone = min(zones_by_offset.values())
        yield Recording(subject_id, source, (), start, "utc", zone, lost=lost)


def _pop_clean_records(
    export: AppleExport, name: str, first_s: float, last_s: float
) -> RecordArray:
    """Remove the channel `name` from `export`, and return its records in time order.

    Duplicates and records that start outside `first_s` to `last_s` are dropped. For counts and
    sleep, overlaps between sources are resolved.
    """
    records = np.concatenate(export.records.pop(name))
    is_in_range = (records["start"] >= first_s) & (records["start"] <= last_s)
    export.lost_counts[INVALID_RECORD_REASON] += int((~is_in_range).sum())
    records = records[is_in_range]
    records = records[np.lexsort([records[key] for key in ("value", "end", "source", "start")])]
    duplicate_indices = np.flatnonzero(records[1:] == records[:-1])
    export.lost_counts["repeated records"] += len(duplicate_indices)
    records = np.delete(records, duplicate_indices)
    if is_summed(name) or name == SLEEP_CHANNEL:
        return resolve_source_overlaps(records, is_summed(name), export)
    return records


def _list_batches(export: AppleExport) -> list[RecordArray]:
    return [batch for batches in export.records.values() for batch in batches]


def _map_offsets_to_zones(export: AppleExport) -> dict[int, str]:
    """Return the time zone for each UTC offset, in minutes, that the records have.

    An export writes the offset of the export date on every record. So if there is only one offset,
    the zone that the metadata names most often is more accurate.
    """
    offsets = set()
    for batch in _list_batches(export):
        offsets.update(np.unique(batch["offset"]).tolist())
    if len(offsets) == 1:
        for zone, _ in export.zone_counts.most_common():
            if is_time_zone(zone):
                return dict.fromkeys(offsets, zone)
    return {offset: format_utc_offset(offset) for offset in offsets}


def _find_plausible_range(export: AppleExport) -> tuple[float, float]:
    """Return the first and the last start time in Unix seconds, ignoring distant outliers.

    A single record dated 1970 or 4001 must not make the export exceed `limits.MAX_SPAN_YEARS`.
    """
    starts_s = np.concatenate([np.empty(0), *(batch["start"] for batch in _list_batches(export))])
    min_s, max_s = (np.datetime64(str(year), "s").astype(float) for year in limits.YEAR_RANGE)
    starts_s = starts_s[(starts_s >= min_s) & (starts_s < max_s)]
    if not len(starts_s):
        raise InputError(f"{export.path} has no readable measurements. Export it again.")
    median_s = np.quantile(starts_s, 0.5, method="higher")
    max_distance_s = (limits.MAX_SPAN_YEARS * 365 / 2 - MAX_RECORD_DAYS) * SECONDS_PER_DAY
    starts_s = starts_s[np.abs(starts_s - median_s) <= max_distance_s]
    return starts_s.min(), starts_s.max()
