"""Subject-level labels. They are stored apart from the records, so that they can be updated."""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.logging import logger
from wfm_jax.core.names import find_name, resolve_name
from wfm_jax.core.paths import Path
from wfm_jax.core.table_io import read_parquet, write_parquet
from wfm_jax.readers.tables.cell_parsing import is_blank
from wfm_jax.readers.tables.column_roles import find_subject_columns
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.table_reader import read_table

SUBJECT_LABELS_FILE = "labels.parquet"


def find_subject_column(table: Table, requested: str | None) -> str:
    """Return `requested`, or else the `subject` column of `table`, or else its only ID column."""
    candidates = find_subject_columns(table)
    if name := requested or table.find_column("subject"):
        return name
    if len(candidates) == 1:
        return candidates[0]
    raise InputError(
        f"{table.source}: no column 'subject' among {format_list(table.column_names, 12)}. Name "
        "the column of subject IDs with --subject, or with --names if the table has no header."
    )


def parse_subject_labels(table: Table, subject_column: str | None = None) -> pd.DataFrame:
    """Return the labels in `table`, indexed by the IDs in `subject_column`.

    A column is numeric if all its cells are, and text otherwise.

    Raises:
        InputError: If there is no label column, or a subject has conflicting values.
    """
    subject_ids = table.get_ids(find_subject_column(table, subject_column))
    names = [name for name in table.column_names if name not in (subject_ids.name, "subject")]
    if not names:
        raise InputError(f"{table.source} has only the subject column. Add a column of values.")
    columns = {name: parse_label_column(table, name) for name in names}
    by_subject = pd.DataFrame(columns, table.frame.index).groupby(subject_ids.rename("subject"))
    if subject_ids.duplicated().any():
        conflicts = (by_subject.nunique() > 1).stack()
        if conflicts.any():
            subject_id, name = conflicts.idxmax()
            raise InputError(
                f"{table.source}: subject '{subject_id}' has conflicting values of '{name}'. "
                "Keep one row for each subject."
            )
    return by_subject.first()


def parse_label_column(table: Table, name: str) -> np.ndarray | pd.Series:
    """Return column `name` of `table` as numbers if every cell is one, and otherwise as text.

    Blank cells become NaN. Text that differs only in case takes its most frequent spelling.
    """
    if table.get_column(name).dtype.kind in "iuf":
        return table.parse_numbers(name)
    text = table.get_text(name)
    is_numeric = table.is_numeric(name)
    # In a text column, `None` is a category and not a missing value.
    is_missing = is_blank(text) & (is_numeric | (text.str.lower() != "none"))
    if is_numeric:
        numbers = table.parse_numbers(name, strict=False)
        is_missing |= text.str.fullmatch(r"(?i)[+-]?inf(inity)?")
        if (np.isnan(numbers) == is_missing).all():
            return numbers
        non_numeric = text[np.isnan(numbers) & ~is_missing]
        logger.info(
            f"{table.source}, row {non_numeric.index[0]}: "
            f"'{non_numeric.iloc[0]}' makes the column '{name}' text."
        )
    text = text.where(~is_missing)
    spellings = text.value_counts().index.to_series()
    most_frequent = spellings.groupby(spellings.str.casefold()).first()
    return text.str.casefold().map(most_frequent).astype("str")


def report_subject_matches(labeled_ids: pd.Index, subject_ids: pd.Series) -> dict[str, int]:
    """Log the IDs that are in only one of `labeled_ids` and the data's `subject_ids`.

    Returns:
        The counts `matched`, `without_labels` and `without_data`.

    Raises:
        InputError: If no ID is in both.
    """
    without_data = labeled_ids.difference(pd.Index(subject_ids))
    without_labels = subject_ids[~subject_ids.isin(labeled_ids)]
    if len(without_labels) == len(subject_ids):
        raise InputError(
            f"No subject of the labels ({format_list(labeled_ids, 3)}) is in the data "
            f"({format_list(subject_ids, 3)}). Check the subject column, and leading zeros."
        )
    if len(without_data):
        logger.info(
            f"{len(without_data)} labeled subjects have no data: {format_list(without_data)}."
        )
    if len(without_labels):
        logger.info(
            f"{len(without_labels)} subjects are not in this table: {format_list(without_labels)}."
        )
    return {
        "matched": len(subject_ids) - len(without_labels),
        "without_labels": len(without_labels),
        "without_data": len(without_data),
    }


def write_subject_labels(
    directory: Path, labels: pd.DataFrame, subject_ids: pd.Series, covariates: Sequence[str] = ()
) -> dict[str, int]:
    """Merge `labels` into those of a dataset. Where both have a value, the new one is kept.

    Args:
        directory: Directory of the dataset.
        labels: New labels, indexed by subject ID.
        subject_ids: The dataset's subjects. Labels of other subjects are dropped.
        covariates: Labels to declare as covariates. If empty, the stored declaration is kept.

    Returns:
        The counts of `report_subject_matches`.
    """
    counts = report_subject_matches(labels.index, subject_ids)
    path = directory / SUBJECT_LABELS_FILE
    labels = labels[labels.index.isin(subject_ids)]
    if path.exists():
        stored = read_parquet(path).to_pandas().set_index("subject")
        labels = match_column_names(labels, list(stored))
        # Types are inferred again, since a correction can make a text column numeric.
        merged = _to_text(labels).combine_first(_to_text(stored))
        labels = parse_subject_labels(read_table(merged, "."))
        covariates = covariates or read_covariate_names(directory) or ()
    names = [resolve_name(name, list(labels), "label", "--covariates") for name in covariates]
    table = pa.Table.from_pandas(labels.reset_index())
    write_parquet(path, table.replace_schema_metadata({"covariates": json.dumps(names)}))
    return counts


def read_covariate_names(directory: Path) -> list[str] | None:
    """Return the covariates declared for the dataset in `directory`, or None if there are none."""
    path = directory / SUBJECT_LABELS_FILE
    if not path.exists():
        return None
    return json.loads(read_parquet(path).schema.metadata[b"covariates"]) or None


def match_column_names(labels: pd.DataFrame, known_names: Sequence[str]) -> pd.DataFrame:
    """Return `labels` with each column that matches one of `known_names` renamed to it."""
    return labels.rename(columns=lambda name: find_name(name, known_names) or name)


def concatenate_labels(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Stack the rows of `tables`, matching columns as `write_subject_labels` does.

    A column that is numeric in one table and text in another becomes text.
    """
    names: dict[str, None] = {}
    renamed = []
    for table in tables:
        renamed.append(match_column_names(table, list(names)))
        names |= dict.fromkeys(renamed[-1])
    labels = pd.concat(renamed)
    mixed_names = [name for name in labels if labels[name].dtype == object]
    labels[mixed_names] = _to_text(labels[mixed_names])
    return labels


def _to_text(labels: pd.DataFrame) -> pd.DataFrame:
    return labels.map(_format_cell, "ignore").astype("str")


def _format_cell(value: str | float) -> str:
    return value if isinstance(value, str) else repr(float(value)).removesuffix(".0")
