"""Logic shared by EDF and WFDB, whose headers list signals that are stored in frames."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from wfm_jax.readers import limits
from wfm_jax.readers.recording import AXES, GRAVITY, Channel

_AXIS_LABEL = re.compile(r"(?:a|acc|accel|acceleration|accelerometer)[ _.-]*([xyz])", re.IGNORECASE)
_UNITS_PER_G = {"g": 1.0, "mg": 1e3} | dict.fromkeys(["m/s^2", "m/s2", "m/s/s", "m/s²"], GRAVITY)
# A chunk of all signals together holds at most this multiple of `limits.CHUNK_SAMPLES`.
_MAX_FULL_SIGNALS_PER_CHUNK = 8


class SignalHeader(NamedTuple):
    """The channel that one signal of a file becomes.

    Attributes:
        position: The index of the signal in the file.
        name: The channel's name.
        unit: The channel's unit.
        divisor: The number that converts the file's values to `unit` by division.
    """

    position: int
    name: str
    unit: str
    divisor: float = 1.0

    def make_channel(
        self, values: Float[np.ndarray, " N"], rate_hz: float, offset_s: float
    ) -> Channel:
        """Return the channel of `values`, sampled at `rate_hz` from `offset_s`.

        Values that overflow float32 become NaN.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            values = (values / self.divisor).astype(np.float32)
        values[np.isinf(values)] = np.nan
        return Channel(self.name, self.unit, values, rate_hz, offset_s=offset_s)


def name_signals(labels: Sequence[str | None], units: Sequence[str]) -> list[SignalHeader]:
    """Give each signal of a file a name that is unique regardless of case.

    Args:
        labels: The label of each signal in the file. A missing one becomes `signal_N`.
        units: The unit of each signal.

    Returns:
        A header for each signal. If the file has exactly one triaxial accelerometer, its axes
        come first, as `x`, `y` and `z` in g. The other signals follow in file order.
    """
    names = [(label or "").strip() or f"signal_{index + 1}" for index, label in enumerate(labels)]
    signals = _find_accelerometer(names, units)
    axis_positions = {signal.position for signal in signals}
    used_names = {signal.name for signal in signals}
    for position, label in enumerate(names):
        if position in axis_positions:
            continue
        name = label
        copy_number = 1
        while name.casefold() in used_names or (copy_number > 1 and name in names):
            copy_number += 1
            name = f"{label}_{copy_number}"
        used_names.add(name.casefold())
        signals.append(SignalHeader(position, name, units[position]))
    return signals


def compute_frames_per_chunk(samples_per_frame: Sequence[int]) -> int:
    """Return the number of frames to read at a time, given each signal's `samples_per_frame`."""
    frame_size = max(*samples_per_frame, sum(samples_per_frame) // _MAX_FULL_SIGNALS_PER_CHUNK)
    return max(1, limits.CHUNK_SAMPLES // frame_size)


def _find_accelerometer(names: list[str], units: Sequence[str]) -> list[SignalHeader]:
    """Return the headers of x, y and z, or none unless each axis occurs exactly once."""
    axes = []
    for position, (name, unit) in enumerate(zip(names, units, strict=True)):
        match = _AXIS_LABEL.fullmatch(name)
        if match and unit.lower() in _UNITS_PER_G:
            axes.append(SignalHeader(position, match[1].lower(), "g", _UNITS_PER_G[unit.lower()]))
    axes.sort(key=lambda axis: axis.name)
    return axes if tuple(axis.name for axis in axes) == AXES else []
