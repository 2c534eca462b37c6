"""The user's mapping from diagnosis codes to outcomes."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.data.outcomes.columns import ColumnNames, resolve_code_column, resolve_column
from wfm_jax.data.outcomes.outcome_table import unify_spellings
from wfm_jax.readers.tables.cell_parsing import is_blank
from wfm_jax.readers.tables.table import Table

_OUTCOME_COLUMNS = ("outcome", "phecode")
_CODE_LIST_PATTERN = r"(?i)[a-z]\d[\d.]*\s*[-–,;|/\s]\s*[a-z]\d|[\d.]+\s*[;|]\s*\d"  # noqa: RUF001
_STRIPPED_ZEROS_PATTERN = r"\d\d?\.\d+"


class CodeMapping(NamedTuple):
    """A many-to-many mapping from normalized diagnosis codes to outcomes.

    Attributes:
        outcome_names: Names of the outcomes, sorted.
        outcomes_by_code: Indices into `outcome_names` for each code. An empty list stops a code
            from inheriting the outcomes of its prefix.
        warnings: Problems found in the table.
    """

    outcome_names: list[str]
    outcomes_by_code: dict[str, list[int]]
    warnings: list[str]

    def find_outcomes(self, code: str) -> list[int]:
        """Return the outcomes of the longest prefix of the normalized `code` that has an entry."""
        for length in range(len(code), 0, -1):
            if (outcomes := self.outcomes_by_code.get(code[:length])) is not None:
                return outcomes
        return []


def parse_code_column(table: Table, name: str) -> tuple[Int[np.ndarray, " rows"], pd.Series]:
    """Factorize the diagnosis codes in column `name` of `table`.

    Returns:
        Each row's index among the distinct codes, and those codes normalized: `e11.9` is `E119`.

    Raises:
        InputError: If the column is floating-point, or a cell has several codes.
    """
    if table.get_column(name).dtype.kind == "f":
        raise InputError(
            f"{table.source}: the codes in '{name}' are stored as decimal numbers, which turns "
            "008.50 into 8.5. Store them as text."
        )
    code_indices, unique_codes = pd.factorize(table.get_text(name).fillna(""))
    codes = pd.Series(unique_codes)
    is_list = codes.str.match(_CODE_LIST_PATTERN).to_numpy()[code_indices]
    table.reject_invalid_rows(name, is_list, "is a list or a range of codes. Give each code a row")
    return code_indices, codes.str.upper().str.replace(r"[\W_]", "", regex=True)


def read_mapping(table: Table, columns: ColumnNames) -> CodeMapping:
    """Return the mapping in `table`, whose code and outcome columns `columns` may name."""
    code_column = resolve_code_column(table, columns)
    outcome_column = resolve_column(
        table, columns.outcome, _OUTCOME_COLUMNS, "Name it with --outcome"
    )
    code_indices, unique_codes = parse_code_column(table, code_column)
    codes = unique_codes.to_numpy()[code_indices]
    table.reject_invalid_rows(
        code_column, codes == "", "is not a code. Fill it in or remove the row"
    )
    outcomes = table.get_text(outcome_column)
    outcomes = unify_spellings(outcomes.where(~is_blank(outcomes)))
    outcome_indices, outcome_names = outcomes.factorize(sort=True)
    if outcome_names.empty:
        raise InputError(f"{table.source}: the column '{outcome_column}' is empty. Fill it in.")
    outcomes_by_code: dict[str, list[int]] = {code: [] for code in codes}
    for code, outcome_index in dict.fromkeys(zip(codes, outcome_indices.tolist(), strict=True)):
        if outcome_index >= 0:
            outcomes_by_code[code].append(outcome_index)

    raw_codes = table.get_text(code_column)
    may_lack_zeros = raw_codes.str.fullmatch(_STRIPPED_ZEROS_PATTERN)
    problems = {
        "have no outcome, so they count towards none": raw_codes[outcome_indices < 0],
        "may have lost leading zeros, as 008.5 does in a spreadsheet": raw_codes[may_lack_zeros],
    }
    warnings = [
        f"{table.source}: {len(affected):,} codes ({format_list(affected, 3)}) {problem}."
        for problem, affected in problems.items()
        if len(affected)
    ]
    return CodeMapping(outcome_names.tolist(), outcomes_by_code, warnings)
