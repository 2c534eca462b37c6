"""Vectorized parsers for numbers, booleans and timestamps in columns of text, in any locale."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int, Shaped

NUMBER_PATTERN = r"(?i)[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)"
"""Matches a number with a decimal point and without digit grouping."""
DATE_ORDERS = ("day-first", "month-first")
"""The values of `--date-order`."""

_BLANK_VALUES = ["", "na", "n/a", "nan", "nat", "null", "none", "#n/a", "-", "--", "."]
_BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}

_UNICODE_MINUS = "\u2212"
# A space, an apostrophe, a no-break space or a narrow no-break space.
_SPACE_SEPARATOR = "[ '\u00a0\u202f]"
_SPACE_GROUPED_NUMBER = rf"[-{_UNICODE_MINUS}]?\d{{1,3}}({_SPACE_SEPARATOR}\d{{3}})+($|[.,])"

_DATE_AND_TIME = r"^(?P<date>.*?)(?:[T ,_]+(?P<time>\d{1,2}:\d\d.*))?$"
_TIME_OF_DAY = (
    r"^(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?\s*"
    r"(?P<meridiem>[AP]M)?\s*(?P<utc>Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<offset_hours>\d\d?)(?::?(?P<offset_minutes>\d\d))?)?$"
)
# These apply to the output of `_normalize_dates`.
_DATE_FORMATS = {
    "day-first": ["%d %m %y", "%d %m %Y"],
    "month-first": ["%m %d %y", "%m %d %Y"],
    "named-month": ["%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %y", "%b %d %Y", "%B %d %Y"],
    "year-first": ["%Y %m %d"],
}
_DATE_SUBSTITUTIONS = (
    (r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3"),
    (r"^(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*", ""),
    (r"[-/.,\s]+", " "),
)
_ISO_DATE_SAMPLE_ROWS = 100


class AmbiguousCellError(Exception):
    """A column has two valid interpretations.

    Attributes:
        row: The index label of the first ambiguous cell.
        description: The interpretations and the remedy, phrased to follow "could be".
    """

    def __init__(self, row: Hashable, description: str) -> None:
        super().__init__(row, description)
        self.row = row
        self.description = description


def is_blank(cells: pd.Series) -> pd.Series:
    """Return a mask of the `cells` that are empty or hold a placeholder such as `NA` or `null`."""
    return cells.isna() | cells.str.lower().isin(_BLANK_VALUES)


def parse_numbers(cells: pd.Series, decimal: str | None = None) -> Float[np.ndarray, " N"]:
    """Return `cells` as floats, with NaN for each cell that is not a number.

    `decimal` is the decimal separator, `.` or `,`. If it is None, it is inferred.

    Raises:
        AmbiguousCellError: If a comma could be either a decimal or a thousands separator.
    """
    if decimal == ",":
        return _parse_localized_numbers(cells, decimal)
    try:
        return _cast_cells(cells, pa.float64())
    except pa.ArrowInvalid:
        return _parse_localized_numbers(cells, decimal)


def parse_flags(cells: pd.Series) -> Float[np.ndarray, " N"]:
    """Return `cells` as floats: 1 for true or yes, 0 for false or no, else as `parse_numbers`."""
    booleans = cells.str.lower().map(_BOOLEAN_VALUES).to_numpy(float)
    return np.where(np.isnan(booleans), parse_numbers(cells), booleans)


def has_decimal_commas(cells: pd.Series) -> bool:
    """Return whether most `cells` are numbers, and one has a comma that can only be decimal."""
    if not cells.str.contains(",", regex=False).any():
        return False
    is_number = cells.str.fullmatch(r"[+-]?[\d.]*\d,\d+|[+-]?\d+")
    could_be_grouped = cells.str.fullmatch(_make_grouped_pattern("."))
    is_unambiguous = is_number & cells.str.contains(",") & ~could_be_grouped
    return bool(is_unambiguous.any() and is_number.mean() > 0.5)


def allows_decimal_commas(cells: pd.Series) -> bool:
    """Return whether every point before a digit in `cells` could be a thousands separator."""
    cells_with_points = cells[cells.str.contains(r"\.\d")]
    return bool(cells_with_points.str.fullmatch(_make_grouped_pattern(",")).all())


def parse_times(
    cells: pd.Series, date_order: str | None = None
) -> tuple[Shaped[np.ndarray, " N"], Shaped[np.ndarray, " N"] | None]:
    """Parse dates with an optional time of day and UTC offset.

    Args:
        cells: The text to parse.
        date_order: One of `DATE_ORDERS`, or None to infer it.

    Returns:
        The wall-clock times as `datetime64[us]`, with NaT for each invalid cell, and their UTC
        offsets as `timedelta64[us]`. The offsets are None if no cell has one.

    Raises:
        AmbiguousCellError: If the order of day, month and year cannot be inferred.
    """
    try:
        return _cast_cells(cells, pa.timestamp("us")), None
    except pa.ArrowInvalid:
        pass
    (date_codes, unique_dates), (time_codes, unique_times) = _factorize_dates_and_times(cells)
    times_of_day, utc_offsets = _parse_times_of_day(unique_times)
    times = _parse_dates(unique_dates, date_order)[date_codes] + times_of_day[time_codes]
    if np.isnat(utc_offsets).all():
        return times, None
    return times, utc_offsets[time_codes]


def find_date_orders(cells: pd.Series) -> list[str]:
    """Return those of `DATE_ORDERS` that parse the most distinct dates in `cells`.

    The result is empty if neither order parses a date, as when dates begin with the year.
    """
    if cells.head(_ISO_DATE_SAMPLE_ROWS).str.match(r"\d{4}-").all():
        return []
    (_, unique_dates), _ = _factorize_dates_and_times(cells)
    text = _normalize_dates(unique_dates)
    valid_counts = {
        order: np.count_nonzero(~np.isnat(_apply_date_formats(text, order)))
        for order in DATE_ORDERS
    }
    max_count = max(1, *valid_counts.values())
    return [order for order, count in valid_counts.items() if count == max_count]


def _cast_cells(cells: pd.Series, data_type: pa.DataType) -> np.ndarray:
    return pc.cast(pa.array(cells), data_type).to_numpy(zero_copy_only=False)


def _extract_groups(cells: pd.Series, pattern: str) -> pa.Array:
    """Return a struct of the named groups of `pattern` for each cell, or null without a match."""
    return pc.call_function("extract_regex", [pa.array(cells)], pc.ExtractRegexOptions(pattern))


def _get_group(groups: pa.Array, name: str) -> pa.Array:
    return pc.call_function("struct_field", [groups], pc.StructFieldOptions(name))


def _get_thousands_separator(decimal: str) -> str:
    return "." if decimal == "," else ","


def _make_grouped_pattern(decimal: str) -> str:
    """Return the regex for a number with thousands separators, such as 1,234.5 or 1.234,5."""
    return rf"[+-]?[1-9]\d{{0,2}}(\{_get_thousands_separator(decimal)}\d{{3}})+(\{decimal}\d*)?"


def _parse_localized_numbers(cells: pd.Series, decimal: str | None) -> Float[np.ndarray, " N"]:
    """Parse numbers that may have thousands separators, decimal commas or a Unicode minus."""
    is_space_grouped = cells.str.match(_SPACE_GROUPED_NUMBER)
    cells = cells.where(~is_space_grouped, cells.str.replace(_SPACE_SEPARATOR, "", regex=True))
    cells = cells.str.replace(_UNICODE_MINUS, "-")
    decimal = decimal or _infer_decimal_separator(cells)
    thousands_separator = _get_thousands_separator(decimal)
    is_grouped = cells.str.fullmatch(_make_grouped_pattern(decimal))
    cells = cells.where(~is_grouped, cells.str.replace(thousands_separator, ""))
    # A remaining thousands separator is misplaced, so its cell is not a number.
    cells = cells.where(~cells.str.contains(thousands_separator, regex=False))
    cells = cells.str.replace(decimal, ".")
    return _cast_cells(cells.where(cells.str.fullmatch(NUMBER_PATTERN)), pa.float64())


def _infer_decimal_separator(cells: pd.Series) -> str:
    numbers_with_commas = cells[cells.str.fullmatch(r"(?i)[+-]?[\d.]*,[\d.,]*(e[+-]?\d+)?")]
    if not numbers_with_commas.str.fullmatch(_make_grouped_pattern(".")).all():
        return ","
    if numbers_with_commas.empty or cells.str.contains(r"\d\.\d|,\d+,").any():
        return "."
    raise AmbiguousCellError(
        numbers_with_commas.index[0], "a decimal or a thousands comma. Pass --decimal , or ."
    )


def _factorize_dates_and_times(cells: pd.Series) -> list[tuple[Int[np.ndarray, " N"], pd.Series]]:
    """Return the codes and unique values of the dates in `cells`, then those of the times of day.

    Both parts repeat often, so parsing only the unique values is much faster. Each unique value is
    in upper case and is indexed by the first row that contains it.
    """
    groups = _extract_groups(cells.fillna(""), _DATE_AND_TIME)
    factorized = []
    for name in ("date", "time"):
        codes, uniques = pd.factorize(_get_group(groups, name).fill_null("").to_pandas())
        first_positions = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
        factorized.append((codes, pd.Series(uniques, cells.index[first_positions]).str.upper()))
    return factorized


def _parse_times_of_day(
    text: pd.Series,
) -> tuple[Shaped[np.ndarray, " U"], Shaped[np.ndarray, " U"]]:
    """Return the time since midnight and the UTC offset, or NaT. Empty text is midnight."""
    groups = _extract_groups(text.replace("", "0:00"), _TIME_OF_DAY)

    def get_text(name: str) -> pd.Series:
        return _get_group(groups, name).to_pandas()

    def get_number(name: str) -> Float[np.ndarray, " U"]:
        return _cast_cells(get_text(name).replace("", "0").str.replace(",", "."), pa.float64())

    hour = get_number("hour")
    meridiem = get_text("meridiem")
    is_24_hour = meridiem == ""
    hour = np.where(hour <= np.where(is_24_hour, 24, 12), hour, np.nan)
    hour = np.where(is_24_hour, hour, hour % 12 + 12 * (meridiem == "PM"))
    time_of_day_s = 3600 * hour + 60 * get_number("minute") + get_number("second")

    sign = np.where(get_text("sign") == "-", -1, 1)
    offset_s = (3600 * get_number("offset_hours") + 60 * get_number("offset_minutes")) * sign
    offset_s[(get_text("sign") == "") & (get_text("utc") == "")] = np.nan
    return _convert_to_timedelta(time_of_day_s), _convert_to_timedelta(offset_s)


def _convert_to_timedelta(seconds: Float[np.ndarray, " U"]) -> Shaped[np.ndarray, " U"]:
    return np.round(seconds * 1e6).astype("m8[us]")


def _normalize_dates(dates: pd.Series) -> pd.Series:
    """Return `dates` without weekday names and with single spaces between the fields."""
    for pattern, replacement in _DATE_SUBSTITUTIONS:
        dates = dates.str.replace(pattern, replacement, regex=True).str.strip()
    return dates


def _parse_dates(text: pd.Series, date_order: str | None) -> Shaped[np.ndarray, " U"]:
    """Parse dates in `date_order`, or else in the order that leaves the fewest invalid."""
    text = _normalize_dates(text)
    unambiguous_dates = np.fmax(
        _apply_date_formats(text, "year-first"), _apply_date_formats(text, "named-month")
    )
    orders = [date_order] if date_order else DATE_ORDERS
    candidates = [_apply_date_formats(text, order) for order in orders]
    candidates.sort(key=lambda dates: np.isnat(dates).sum())
    best = candidates[0]
    alternative = candidates[-1]
    differs = ~np.isnat(best) & (best != alternative)
    if differs.any() and np.isnat(best).sum() == np.isnat(alternative).sum():
        raise AmbiguousCellError(
            text.index[differs.argmax()],
            "day first or month first. Pass --date-order day-first or month-first",
        )
    # YY-MM-DD also parses as DD-MM-YY, but then the year varies more than the day.
    valid_dates = pd.Series(best[~np.isnat(best)]).dt
    has_two_digit_fields = text.str.fullmatch(r"\d\d \d\d \d\d").all()
    if has_two_digit_fields and valid_dates.year.nunique() > 1 + valid_dates.day.nunique():
        raise AmbiguousCellError(
            text.index[0], "a date whose year comes first. Write the year with four digits"
        )
    return np.fmax(unambiguous_dates, best)


def _apply_date_formats(text: pd.Series, format_group: str) -> Shaped[np.ndarray, " U"]:
    """Parse `text` with the formats in `_DATE_FORMATS[format_group]`. NaT where all fail."""
    candidates = [
        pd.to_datetime(text, format=date_format, errors="coerce").to_numpy("M8[us]")
        for date_format in _DATE_FORMATS[format_group]
    ]
    return np.fmax.reduce(candidates)
