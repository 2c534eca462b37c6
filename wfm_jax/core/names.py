"""Matching names of columns and channels across differences in case, spacing and units."""

import functools
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from wfm_jax.core.errors import make_unknown_name_error

_COUNT_PATTERN = re.compile(
    r"(^|_)(n?steps?|counts?|calories|kcal|energy|distance|floors|flights)(_|$)"
)
_NOT_COUNT_PATTERN = re.compile(r"(^|_)(rate|per|cadence|length|speed|goal|cumulative|cum)(_|$)")
_AXIS_PATTERN = re.compile(r"(?:acc[a-z]*_?|a_?)?([xyz])(?:_axis|_acc[a-z]*)?")
_SYNONYMS = {"pleth": "ppg", "bvp": "ppg", "heartrate": "heart_rate"}


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return the spelling of `name` that is used in comparisons: `Heart Rate` is `heart_rate`."""
    casefolded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\W_]+", "_", casefolded).strip("_") or name.strip()


@functools.lru_cache(maxsize=4096)
def get_canonical_channel_name(name: str) -> str:
    """Return the name that datasets use for channel `name`: `Accel X` is `x`, `PLETH` is `ppg`."""
    name = normalize_name(name)
    axis_match = _AXIS_PATTERN.fullmatch(name)
    return axis_match[1] if axis_match else _SYNONYMS.get(name, name)


def split_words(name: str) -> list[str]:
    """Return the normalized words of `name`: `TotalSteps` gives `["total", "steps"]`."""
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).split("_")


def is_count(name: str) -> bool:
    """Return whether `name` denotes a quantity that is summed over time, such as steps."""
    snake_case = "_".join(split_words(name))
    return bool(_COUNT_PATTERN.search(snake_case)) and not _NOT_COUNT_PATTERN.search(snake_case)


def split_unit(header: str) -> tuple[str, str]:
    """Return the name and unit in `header`: `Heart rate (bpm)` gives `("heart_rate", "bpm")`."""
    if match := re.fullmatch(r"(.+?)\s*[(\[](.+)[)\]]", header.strip()):
        return normalize_name(match[1]), match[2].strip().casefold()
    return normalize_name(header), ""


def find_name(query: str, names: Sequence[str]) -> str | None:
    """Return the element of `names` that `query` refers to, or None if there is no unique one.

    Names are compared exactly, then normalized, then as canonical channel names without units.
    """
    for respell in (str, normalize_name, _get_canonical_name_without_unit):
        matches = [name for name in names if respell(name) == respell(query)]
        if len(matches) == 1:
            return matches[0]
    return None


def _get_canonical_name_without_unit(header: str) -> str:
    name, _ = split_unit(header)
    return get_canonical_channel_name(name)


def resolve_name(query: str, names: Sequence[str], kind: str, context: object) -> str:
    """Return `find_name(query, names)`, or raise InputError for an unknown `kind` in `context`."""
    match = find_name(query, names)
    if match is None:
        raise make_unknown_name_error(kind, query, names, str(context))
    return match


def parse_name_list(value: Any, literal_names: Collection[str] = ()) -> list[str]:
    """Parse an option that takes several names.

    Args:
        value: None, a comma-separated string such as `a,b`, or a list or tuple of those.
        literal_names: Names that contain commas and must not be split.

    Returns:
        The non-empty names, stripped of surrounding whitespace.
    """
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    names = []
    for item in map(str, items):
        parts = [item] if item in literal_names else item.split(",")
        names += [part.strip() for part in parts if part.strip()]
    return names
