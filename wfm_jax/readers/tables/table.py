"""`Table`: a data frame whose columns are parsed on demand, with errors that locate the cell."""

import contextlib
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Shaped

from wfm_jax.core.errors import AmbiguousInputError, InputError
from wfm_jax.core.names import find_name, resolve_name
from wfm_jax.readers.options import parse_conditions, replace_missing_codes
from wfm_jax.readers.tables import cell_parsing

NUMERIC_FRACTION_THRESHOLD = 0.5
"""A column is numeric if more than this fraction of its nonblank cells are numbers."""

_COMPARISONS = {
    "=": np.equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_SAMPLE_CELLS = 1000
_MAX_QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class Table:
    """A table whose text is parsed only when a column is requested as numbers, flags or times.

    An ID such as `007` therefore keeps its leading zeros. Every method matches a column `name`
    regardless of case, spacing and unit. `N` is the number of rows.

    Attributes:
        source: The path of the file, for messages.
        frame: The cells, indexed by their row number in the file, for messages.
        decimal: The decimal separator, or None to infer it.
        had_decimal_commas: Whether an earlier chunk of the same file used decimal commas.
    """

    source: str
    frame: pd.DataFrame
    decimal: str | None = None
    had_decimal_commas: bool = False

    @property
    def column_names(self) -> list[str]:
        """The names of the columns, as the file spells them."""
        return list(self.frame.columns)

    @cached_property
    def uses_decimal_commas(self) -> bool:
        """Whether a column has unambiguous decimal commas.

        One such column resolves `1.047` and `1,047` in all the others.
        """
        return self.had_decimal_commas or any(
            cell_parsing.has_decimal_commas(_sample_cells(self.get_text(name)))
            for name in self.column_names
            if self.frame[name].dtype.kind not in "biufM"
        )

    def find_column(self, *names: str) -> str | None:
        """Return the name of the column that matches the earliest of `names`, or None."""
        matches = (find_name(name, self.column_names) for name in names)
        return next(filter(None, matches), None)

    def get_column(self, name: str) -> pd.Series:
        """Return the unparsed column `name`, or raise InputError if there is none."""
        return self.frame[resolve_name(name, self.column_names, "column", self.source)]

    def select_rows(self, row_mask: Bool[np.ndarray, " N"]) -> Table:
        """Return a table of the rows where `row_mask` is true."""
        return replace(self, frame=self.frame[row_mask])

    def mask_missing_codes(self, codes: Sequence[str]) -> Table:
        """Return a copy in which the cells that equal one of `codes` are empty.

        `CODE` applies to every column, and `COLUMN=CODE` to one.
        """
        frame = self.frame.copy()
        for entry in codes:
            column_name, _, code = entry.rpartition("=")
            names = [str(self.get_column(column_name).name)] if column_name else self.column_names
            for name in names:
                frame[name] = frame[name].mask(self._evaluate_condition(name, "=", code.strip()))
        return replace(self, frame=frame)

    def get_text(self, name: str) -> pd.Series:
        """Return the column `name` as text. A float column of integers has no trailing `.0`."""
        column = self.get_column(name)
        if column.dtype.kind == "f" and (column.dropna() % 1 == 0).all():
            return column.map("{:.0f}".format, na_action="ignore").astype("str")
        return column.astype("str")

    def get_ids(self, name: str) -> pd.Series:
        """Return the column `name` as text, or raise InputError if a cell is empty."""
        text = self.get_text(name)
        is_empty = text.isna().to_numpy()
        self.reject_invalid_rows(name, is_empty, "is empty. Fill it in or remove the row")
        return text

    def parse_numbers(
        self, name: str, missing: Sequence[str] = (), strict: bool = True
    ) -> Float[np.ndarray, " N"]:
        """Parse a column as numbers.

        Args:
            name: The column.
            missing: Codes that mean a missing value.
            strict: Whether text that is not a number raises InputError instead of becoming NaN.

        Returns:
            The values, with NaN for blank cells, infinities and `missing` codes.

        Raises:
            InputError: If `strict` and a cell is invalid, or the decimal separator is ambiguous.
        """
        column = self.get_column(name)
        if column.dtype.kind in "biuf":
            values = column.to_numpy(float, na_value=np.nan)
        else:
            text = self.get_text(name)
            if missing:
                text = text.where(~text.isin(missing))
            decimal = self.decimal
            if not decimal and self.uses_decimal_commas:
                decimal = "," if cell_parsing.allows_decimal_commas(text) else None
            with self._locate_ambiguous_cell(name):
                values = cell_parsing.parse_numbers(text, decimal)
            if strict:
                problem = "is not a number. Correct it, or leave it empty"
                self._reject_unparsed_cells(name, text, np.isnan(values), problem)
        return replace_missing_codes(np.where(np.isfinite(values), values, np.nan), missing)

    def is_numeric(self, name: str, missing: Sequence[str] = ()) -> bool:
        """Return whether most cells of the column `name`, other than `missing` codes, are numbers.

        A majority is enough, so that a typo raises an error instead of making the column text.
        """
        return self.compute_numeric_fraction(name, missing) > NUMERIC_FRACTION_THRESHOLD

    def compute_numeric_fraction(self, name: str, missing: Sequence[str] = ()) -> float:
        """Return the fraction of numbers in a sample of the column `name`.

        Blank cells and `missing` codes are not counted. Either decimal separator is accepted.
        """
        dtype_kind = self.get_column(name).dtype.kind
        if dtype_kind in "biuf":
            return 1.0
        if dtype_kind == "M":
            return 0.0
        text = _sample_cells(self.get_text(name))
        if len(text) and text.str.fullmatch(cell_parsing.NUMBER_PATTERN).all():
            return 1.0
        text = text[~cell_parsing.is_blank(text) & ~text.isin(missing)]
        parses_with_point = ~np.isnan(cell_parsing.parse_numbers(text, "."))
        parses_with_comma = ~np.isnan(cell_parsing.parse_numbers(text, ","))
        return (parses_with_point | parses_with_comma).sum() / max(1, len(text))

    def parse_flags(self, name: str) -> Bool[np.ndarray, " N"]:
        """Return the column `name` as booleans, or raise InputError if a cell is invalid.

        Yes, true and any nonzero number are True. No, false, 0 and blank cells are False.
        """
        text = self.get_text(name)
        with self._locate_ambiguous_cell(name):
            values = cell_parsing.parse_flags(text)
        problem = "is not 1, 0, true or false. Correct it"
        self._reject_unparsed_cells(name, text, np.isnan(values), problem)
        return np.nan_to_num(values) != 0

    def parse_times(
        self, name: str, date_order: str | None = None
    ) -> tuple[Shaped[np.ndarray, " N"], Shaped[np.ndarray, " N"] | None]:
        """Parse a column as dates and times.

        Args:
            name: The column.
            date_order: `day-first` or `month-first`, or None to infer it.

        Returns:
            The wall-clock times as `datetime64[us]`, and their UTC offsets or None.

        Raises:
            InputError: If a cell is empty or invalid, or the date order is ambiguous.
        """
        column = self.get_column(name)
        if column.dtype.kind == "M" and hasattr(column, "dt"):
            times = column.dt.tz_localize(None).to_numpy("M8[us]")
            utc_offsets = None
            if column.dt.tz is not None:
                utc_offsets = times - column.dt.tz_convert(None).to_numpy("M8[us]")
        else:
            with self._locate_ambiguous_cell(name):
                times, utc_offsets = cell_parsing.parse_times(self.get_text(name), date_order)
        problem = "is not a date and time. Correct it or remove the row"
        self.reject_invalid_rows(name, np.isnat(times), problem)
        return times, utc_offsets

    def match_conditions(self, where: Sequence[str]) -> Bool[np.ndarray, " N"]:
        """Return a mask of the rows that meet all conditions in `where`. Empty cells meet none."""
        row_mask = np.ones(len(self.frame), bool)
        for condition in parse_conditions(where):
            row_mask &= self._evaluate_condition(*condition)
        return row_mask

    def reject_invalid_rows(
        self, name: str, is_invalid: Bool[np.ndarray, " N"], problem: str
    ) -> None:
        """Raise InputError for the first row, if any, where `is_invalid` is true.

        The message gives the file, the row and the cell in the column `name`, followed by
        `problem`, such as "is not a number. Correct it".
        """
        if is_invalid.any():
            row_number = self.frame.index[is_invalid.argmax()]
            raise InputError(self._format_cell_error(name, row_number, problem))

    def _evaluate_condition(self, name: str, operator: str, value: str) -> Bool[np.ndarray, " N"]:
        """Compare numerically if `value` is a number, and otherwise as case-insensitive text."""
        if operator == "!=":
            is_equal = self._evaluate_condition(name, "=", value)
            return ~is_equal & self.get_column(name).notna().to_numpy()
        number = cell_parsing.parse_numbers(pd.Series([value], dtype="str"), ".")[0]
        if not np.isnan(number):
            return _COMPARISONS[operator](self.parse_numbers(name, strict=False), number)
        if operator == "=":
            return (self.get_text(name).str.casefold() == value.casefold()).to_numpy()
        raise InputError(f"--where {name}{operator} needs a number, not '{value}'.")

    def _reject_unparsed_cells(
        self, name: str, text: pd.Series, is_unparsed: Bool[np.ndarray, " N"], problem: str
    ) -> None:
        """Raise InputError if a cell that failed to parse is not blank."""
        if not is_unparsed.any():
            return
        is_invalid = is_unparsed.copy()
        is_invalid[is_unparsed] = ~cell_parsing.is_blank(text[is_unparsed])
        self.reject_invalid_rows(name, is_invalid, problem)

    @contextlib.contextmanager
    def _locate_ambiguous_cell(self, name: str) -> Generator[None]:
        """Convert AmbiguousCellError to an AmbiguousInputError that gives the cell's location."""
        try:
            yield
        except cell_parsing.AmbiguousCellError as error:
            message = self._format_cell_error(name, error.row, f"could be {error.description}")
            raise AmbiguousInputError(message) from None

    def _format_cell_error(self, name: str, row_number: Hashable, problem: str) -> str:
        value = self.get_column(name)[row_number]
        cell = "the cell" if pd.isna(value) else f"'{str(value)[:_MAX_QUOTED_CHARACTERS]}'"
        return f"{self.source}, row {row_number}, column '{name}': {cell} {problem}."


def _sample_cells(text: pd.Series) -> pd.Series:
    """Return an evenly spaced sample of the nonempty cells in `text`."""
    positions = np.flatnonzero(text.notna())
    return text.iloc[positions[:: max(1, len(positions) // _SAMPLE_CELLS)]]
