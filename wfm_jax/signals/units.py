"""Conversion to one canonical unit for each quantity, so that devices can share a model."""

import re
from dataclasses import replace

import numpy as np

from wfm_jax.readers.recording import AXES, GRAVITY, Channel

# For each canonical unit, the factor by which other spellings and units convert to it.
_FACTORS: dict[str, dict[str, float]] = {
    "mV": {"mv": 1, "uv": 1e-3, "μv": 1e-3, "v": 1e3, "microvolts": 1e-3, "millivolts": 1},
    "bpm": {"bpm": 1, "beats/min": 1},
    "c": {"c": 1, "degc": 1, "°c": 1, "celsius": 1, "degreec": 1},
    "m": {"m": 1, "km": 1e3, "cm": 1e-2, "mi": 1609.344, "miles": 1609.344, "ft": 0.3048},
    "m/s": {"m/s": 1, "km/h": 1 / 3.6, "km/hr": 1 / 3.6, "mph": 0.44704, "mi/hr": 0.44704},
    "kcal": {"kcal": 1, "cal": 1, "kj": 1 / 4.184},
    "kg": {"kg": 1, "lb": 0.45359237, "lbs": 0.45359237},
    "mmHg": {"mmhg": 1, "kpa": 7.50062},
    "deg/s": {"deg/s": 1, "°/s": 1, "dps": 1, "rad/s": 180 / np.pi},
    "": {"count": 1, "counts": 1, "steps": 1},
}
# The same by channel name pattern, for spellings whose meaning depends on the quantity.
_FACTORS_BY_NAME: dict[str, tuple[str, dict[str, float]]] = {
    f"^({'|'.join(AXES)})$": ("g", {"g": 1, "mg": 1e-3, "m/s2": 1 / GRAVITY, "ms-2": 1 / GRAVITY}),
    "heart_?rate|pulse|^hr$": ("bpm", {"count/min": 1, "1/min": 1, "/min": 1}),
    "hrv|ibi|rmssd|sdnn|^rr$": ("ms", {"ms": 1, "s": 1e3}),
    "glucose": ("mmol/L", {"mmol/l": 1, "mg/dl": 1 / 18.016}),
}
_FAHRENHEIT_SPELLINGS = ("f", "degf", "°f", "fahrenheit")


def get_unit_conversion(name: str, unit: str) -> tuple[str, float, float]:
    """Return the canonical unit, factor and offset that convert channel `name` from `unit`.

    The converted value is `value * factor + offset`. An unknown unit is only respelled.
    """
    spelling = re.sub(r"[\s^]", "", unit.casefold().replace("²", "2"))
    if spelling in _FAHRENHEIT_SPELLINGS:
        return "c", 5 / 9, -160 / 9
    specific = [entry for pattern, entry in _FACTORS_BY_NAME.items() if re.search(pattern, name)]
    for canonical_unit, factors in (*specific, *_FACTORS.items()):
        if spelling in factors:
            return canonical_unit, factors[spelling], 0
    return spelling, 1, 0


def convert_units(channel: Channel) -> Channel:
    """Return `channel` in its canonical unit."""
    unit, factor, offset = get_unit_conversion(channel.name, channel.unit)
    if factor == 1 and offset == 0:
        return replace(channel, unit=unit)
    values = (channel.values.astype(float) * factor + offset).astype(np.float32)
    return replace(channel, unit=unit, values=values)
