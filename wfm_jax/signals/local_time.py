"""Conversion to local time, from UTC or from a device clock that ignores daylight saving."""

import numpy as np
import pandas as pd

from wfm_jax.signals.preprocessing import SECOND_NS

_QUARTER_HOUR_NS = 900 * SECOND_NS  # UTC offsets change only at multiples of this.


def to_local_time(utc_times: np.ndarray, zone: str) -> np.ndarray:
    """Return the datetime64 array `utc_times` as naive local times in the time zone `zone`."""
    return pd.DatetimeIndex(utc_times, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()


def get_utc_offset(local_time: np.datetime64, zone: str) -> int:
    """Return the UTC offset, in nanoseconds, of a clock that was set to `local_time` in `zone`."""
    moment = pd.Timestamp(local_time).tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
    assert isinstance(moment, pd.Timestamp)
    offset = moment.utcoffset()
    assert offset is not None
    return round(offset.total_seconds()) * SECOND_NS


def split_at_clock_changes(
    first_ns: int, last_ns: int, zone: str, clock_offset_ns: int
) -> list[tuple[int, int, int]]:
    """Split a time range into intervals in which the UTC offset of a time zone is constant.

    Args:
        first_ns: Start of the range, on the recording's clock.
        last_ns: Its inclusive end.
        zone: Time zone name.
        clock_offset_ns: How far the recording's clock is ahead of UTC.

    Returns:
        For each interval its start, its exclusive stop, and the shift that gives local time.
    """
    quarter_hours = np.arange(first_ns // _QUARTER_HOUR_NS, last_ns // _QUARTER_HOUR_NS + 1)
    timestamps = quarter_hours * _QUARTER_HOUR_NS
    local_times = to_local_time((timestamps - clock_offset_ns).astype("M8[ns]"), zone)
    shifts = local_times.astype(np.int64) - timestamps
    change_indices = np.r_[0, np.flatnonzero(np.diff(shifts)) + 1]
    starts = timestamps[change_indices].tolist()
    stops = [*starts[1:], last_ns + 1]
    return list(zip(starts, stops, shifts[change_indices].tolist(), strict=True))
