"""Formatting of numbers and intervals, for the terminal and for HTML reports."""

import math
from collections.abc import Mapping
from typing import Any

SIMULATED_DATA_NOTE = "These data are simulated."

_MAGNITUDE_SUFFIXES = ((1e9, "B"), (1e6, "M"), (1e3, "k"))
_MIN_GROUPED = 1000  # the smallest magnitude with a thousands separator or a suffix
_MIN_SCIENTIFIC = 1e10  # the smallest magnitude in scientific notation


def format_number(value: Any) -> str:
    """Format `value` with 4 significant digits, or from 1,000 with thousands separators.

    None and NaN give the empty string. Any other non-number is passed to `str`.
    """
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if _MIN_GROUPED <= abs(value) < _MIN_SCIENTIFIC:
        return f"{value:,.0f}"
    return f"{value:.4g}".replace("e+", "e")


def format_si(value: float) -> str:
    """Format `value` with 3 significant digits and a suffix: 12.3k, 1M, 2B, and from 1e10, 3e12."""
    value = float(f"{value:.3g}")  # rounded before the suffix is chosen, so that 999,999 is 1M
    for magnitude, suffix in _MAGNITUDE_SUFFIXES:
        if magnitude <= abs(value) < _MIN_SCIENTIFIC:
            return f"{value / magnitude:.3g}{suffix}"
    return f"{value:.3g}".replace("e+", "e")


def format_interval(estimate: Mapping[str, Any]) -> str:
    """Format `estimate` as `value (low to high)`, `value (fixed)` or `not identified`."""
    if estimate["value"] is None:
        return "not identified"
    value, low, high = (_format_compactly(estimate.get(key)) for key in ("value", "low", "high"))
    return f"{value} (fixed)" if estimate.get("fixed") else f"{value} ({low} to {high})"


def _format_compactly(value: float | None) -> str:
    return format_si(value) if value and abs(value) >= _MIN_GROUPED else format_number(value)
