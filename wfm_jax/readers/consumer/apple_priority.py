"""Resolves overlaps between the sources of an Apple Health export by priority."""

import numpy as np

from wfm_jax.core.errors import InputError
from wfm_jax.readers.consumer.apple_records import AppleExport, RecordArray
from wfm_jax.readers.intervals import subtract_intervals

_MIN_DURATION_S = 1


def resolve_source_overlaps(records: RecordArray, summed: bool, export: AppleExport) -> RecordArray:
    """Trim each record to the time that no preferred source covers.

    A watch and a phone count the same steps, so their records must not be added. Sources are
    preferred by priority, and then by their number of records.

    Args:
        records: The records of one channel. Instantaneous ones are extended to 1 s in place.
        summed: Whether the values are counts, which are scaled by the fraction that remains.
        export: The export, which has the sources' priorities. Its `lost_counts` are updated.

    Returns:
        The remaining records and parts of records, sorted by start time.

    Raises:
        InputError: If the records overlap implausibly often.
    """
    records["end"] = np.maximum(records["end"], records["start"] + _MIN_DURATION_S)
    record_counts = np.bincount(records["source"], minlength=len(export.source_ids))
    ranked_sources = sorted(
        (priority, -record_counts[source_id], source_id)
        for (priority, _), source_id in export.source_ids.items()
        if record_counts[source_id]
    )
    accepted = records[:0]
    for _, _, source_id in ranked_sources:
        source_records = records[records["source"] == source_id]
        try:
            record_indices, starts_s, ends_s = subtract_intervals(
                source_records["start"], source_records["end"], accepted["start"], accepted["end"]
            )
        except ValueError as error:
            raise InputError(f"{export.path} is corrupt: {error}. Export it again.") from None
        parts = source_records[record_indices]
        fractions = (ends_s - starts_s) / (parts["end"] - parts["start"])
        parts["start"] = starts_s
        parts["end"] = ends_s
        if summed:
            parts["value"] *= fractions
        accepted = np.concatenate([accepted, parts])

        remaining_count = len(np.unique(record_indices))
        dropped_count = len(source_records) - remaining_count
        trimmed_count = remaining_count - int((fractions == 1).sum())
        export.lost_counts["records that a better source covers"] += dropped_count
        export.lost_counts["records trimmed where a better source covers them"] += trimmed_count
    return accepted[np.argsort(accepted["start"], kind="stable")]
