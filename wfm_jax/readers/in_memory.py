"""Converts in-memory arrays, data frames and dictionaries to recordings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import split_unit
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Channel, Recording, estimate_sample_rate
from wfm_jax.readers.tables import time_columns
from wfm_jax.readers.tables.table_reader import make_table


def convert_to_recordings(
    array: Any, channel_names: list[str], units: Sequence[str] | None, rate: Any, start: Any
) -> tuple[Iterator[Recording], bool]:
    """Wrap in-memory data as recordings, without copying the samples of an array.

    Args:
        array: An array of `[samples]`, `[channels, samples]`, `[samples, channels]` or
            `[recordings, channels, samples]`, or a data frame or mapping of columns.
        channel_names: The channel names of an array. A table uses its column names instead.
        units: A unit for each channel, or None. They override units in the names.
        rate: The sample rate in hertz, as a number or a fraction such as `"1/60"`. It may be None
            if a table has a time column.
        start: The date and time of the first sample, or None. Dates in a table override it.

    Returns:
        The recordings, and whether `array` is a batch of recordings instead of a single one.

    Raises:
        InputError: If the rate is unknown, or the shape, units or start are invalid.
    """
    rate_hz = ReadOptions.from_keywords(rate=rate).rate
    start_time = _parse_start(start)
    times_s = None
    if isinstance(array, Mapping | pd.DataFrame):
        array, channel_names, times = _unpack_table(array, rate_hz)
        if times is not None:
            times_s = times - times[0]
            if times.dtype.kind == "M":
                start_time = times[0]
                times_s = times_s / np.timedelta64(1, "s")
            rate_hz = estimate_sample_rate(times_s)
    if rate_hz is None:
        raise InputError("The array's rate is unknown. Pass rate in hertz, such as rate=1/60.")
    batch, is_batched = _reshape_to_batch(array, channel_names)
    names_and_units = _resolve_units(channel_names, units)

    def make_recording(samples: Shaped[np.ndarray, "C N"], rate_hz: float) -> Recording:
        channels = tuple(
            Channel(name, unit, values, rate_hz, times_s)
            for (name, unit), values in zip(names_and_units, samples, strict=True)
        )
        return Recording("", "The array", channels, start_time)

    return (make_recording(samples, rate_hz) for samples in batch), is_batched


def _parse_start(start: Any) -> np.datetime64 | None:
    if start is None:
        return None
    try:
        return pd.Timestamp(start).tz_localize(None).to_datetime64()
    except ValueError, TypeError:
        raise InputError(f"start must be a date and time, not '{start}'.") from None


def _resolve_units(channel_names: list[str], units: Sequence[str] | None) -> list[tuple[str, str]]:
    """Return each channel's name and unit. A nonempty entry of `units` overrides the name's."""
    names_and_units = [split_unit(name) for name in channel_names]
    if units is None:
        return names_and_units
    if len(units) != len(channel_names):
        raise InputError(
            f"There are {len(channel_names)} channels, but {len(units)} units. "
            "Pass one entry in units for each channel."
        )
    return [
        (name, unit or unit_in_name)
        for (name, unit_in_name), unit in zip(names_and_units, units, strict=True)
    ]


def _unpack_table(
    columns: Any, rate_hz: float | None
) -> tuple[Float[np.ndarray, "C N"], list[str], Shaped[np.ndarray, " N"] | None]:
    """Return the numeric columns, their names and the times, if any, in chronological order."""
    try:
        frame = pd.DataFrame(columns)
    except ValueError as error:
        raise InputError(f"The channels must have one length ({error}).") from None
    if isinstance(frame.index, pd.DatetimeIndex):
        frame = frame.rename_axis(frame.index.name or "timestamp").reset_index()
    table = make_table(frame.reset_index(drop=True))

    times = None
    time_names = []
    datetime_names = (name for name in table.column_names if table.frame[name].dtype.kind == "M")
    time_name = next(datetime_names, None) or table.find_column(*time_columns.TIME_COLUMN_NAMES)
    if time_name:
        options = ReadOptions(time=time_name, expected_hz=rate_hz or 0)
        options = time_columns.infer_time_options(table, [table], options)
        times = time_columns.read_times(table, options).values
        time_names = time_columns.get_time_columns(table, options)

    channel_names = [
        name
        for name in table.column_names
        if name not in time_names and (table.is_numeric(name) or table.frame[name].isna().all())
    ]
    values = np.array([table.parse_numbers(name) for name in channel_names])
    values = values.reshape(len(channel_names), len(table.frame))
    if times is None:
        return values, channel_names, None
    order = np.argsort(times, kind="stable")
    return values[:, order], channel_names, times[order]


def _reshape_to_batch(
    array: Any, channel_names: list[str]
) -> tuple[Shaped[np.ndarray, "B C N"], bool]:
    """Return `array` as a batch of recordings, and whether it already had a batch axis."""
    if np.ma.isMaskedArray(array):
        array = np.ma.filled(array.astype(np.float32), np.nan)
    try:
        array = np.atleast_2d(array)
    except ValueError:
        raise InputError("The recordings differ in length. Embed them one at a time.") from None
    channel_count = len(channel_names)
    if array.ndim == 2 and len(array) != channel_count:
        if array.shape[1] == channel_count:
            array = array.T
        elif channel_count == 1:
            array = array[:, None]
    has_valid_shape = array.ndim <= 3 and array.shape[-2] == channel_count
    if not has_valid_shape or not array.size or array.dtype.kind not in "biuf":
        raise InputError(
            f"Expected numbers of shape [{channel_count}, samples] for "
            f"{format_list(channel_names)}, not {array.dtype} {array.shape}. "
            "Pass the array's channel names with channels=[...]."
        )
    is_batched = array.ndim == 3
    return (array if is_batched else array[None]), is_batched
