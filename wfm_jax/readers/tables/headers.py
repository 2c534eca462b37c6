"""Detects the header of a table among its first rows of text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from wfm_jax.core.errors import InputError
from wfm_jax.core.names import normalize_name

_HEADER_SEARCH_ROWS = 50
_NUMBER_OR_TIME = r"(?i)[-+.]?\d[-+.,:/ \detz]*([ap]m)?;?|nan"


def strip_cells(column: pd.Series) -> pd.Series:
    """Return `column` without surrounding whitespace, and with empty cells as missing values."""
    column = column.str.strip()
    return column.where(column != "")


@dataclass(frozen=True)
class TableHeader:
    """The position and the column names of a table's header.

    Attributes:
        source: The path of the file, for messages.
        row_number: The number of the header row in the file. The data begin on the next row.
        names: The column names, indexed by column position. Unnamed columns are omitted.
    """

    source: str
    row_number: int
    names: pd.Series

    @classmethod
    def from_rows(cls, source: str, rows: pd.DataFrame, names: Sequence[str]) -> TableHeader:
        """Detect the header, skipping any title above it.

        Args:
            source: The path of the file, for messages.
            rows: The first nonempty rows as text, indexed by row number.
            names: Column names that override those in the file. Without them, a table that has no
                header gets the names `column1`, `column2` and so on.

        Returns:
            The header.

        Raises:
            InputError: If the number of `names` differs from the number of columns.
        """
        head = rows.head(_HEADER_SEARCH_ROWS).loc[:, rows.notna().any()]
        column_count = head.shape[1]
        # A title fills fewer cells than the header. The first column is not counted, because a
        # saved index leaves its header cell empty.
        counted_cells = head.iloc[:, 1:] if column_count > 2 else head
        filled_counts = counted_cells.notna().sum(axis=1)
        row_number = (filled_counts >= filled_counts.median()).idxmax()
        is_data = row_number == rows.index[0] and _starts_with_data(head)
        if names and len(names) != column_count:
            raise InputError(
                f"{source} has {column_count} columns, but --names gives {len(names)}."
            )
        if names and not is_data:
            is_data = not _starts_with_header(head.loc[row_number:], names)
        if is_data:
            names = names or [f"column{index + 1}" for index in range(column_count)]
            return cls(source, row_number - 1, pd.Series(names, head.columns))
        if names:
            return cls(source, row_number, pd.Series(names, head.columns))
        return cls(source, row_number, rows.loc[row_number].dropna())

    def extract_body(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the data rows in the chunk `rows`, with this header's names as column names.

        Raises:
            InputError: If a row has a value in an unnamed column other than the first.
        """
        rows = rows.loc[self.row_number + 1 :]
        unnamed_columns = rows.iloc[:, 1:].drop(columns=self.names.index, errors="ignore")
        has_extra_cells = unnamed_columns.notna().any(axis=1)
        if has_extra_cells.any():
            raise InputError(
                f"{self.source}, row {has_extra_cells.idxmax()}: more cells than the header. "
                "Correct the row."
            )
        rows = rows[self.names.index]
        # The header is repeated where files were concatenated.
        if (rows.iloc[:, -1] == self.names.iloc[-1]).any():
            rows = rows[~(rows.iloc[:, -2:] == self.names.iloc[-2:]).all(axis=1)]
        rows = rows.apply(_unescape_formulas)
        if rows.iloc[:, -1].head().str.endswith(";").all():
            rows.isetitem(-1, rows.iloc[:, -1].str.removesuffix(";"))
        column_names = [re.sub(r"^#\s*|;$", "", name) or name for name in self.names]
        return rows.set_axis(column_names, axis=1)


def _starts_with_data(rows: pd.DataFrame) -> bool:
    """Return whether the first row has a number, and only text that recurs in the same column."""
    first_row = rows.iloc[0].dropna()
    is_numeric = first_row.str.fullmatch(_NUMBER_OR_TIME)
    is_repeated = (rows.iloc[1:][first_row.index] == first_row).any()
    return bool(is_numeric.any() and (is_numeric | is_repeated).all())


def _starts_with_header(rows: pd.DataFrame, names: Sequence[str]) -> bool:
    """Return whether the first row equals `names`, or has no number and precedes a row with one."""
    is_numeric = rows.head(2).apply(lambda column: column.str.fullmatch(_NUMBER_OR_TIME))
    if is_numeric.any(axis=1).tolist() == [False, True]:
        return True
    first_row = [normalize_name(cell) for cell in rows.iloc[0].fillna("")]
    return first_row == [normalize_name(name) for name in names]


def _unescape_formulas(column: pd.Series) -> pd.Series:
    """Remove the apostrophe that prevents a spreadsheet from evaluating text as a formula."""
    if not column.str.startswith("'").any():
        return column
    return column.str.replace(r"^'([=+@-])", r"\1", regex=True)
