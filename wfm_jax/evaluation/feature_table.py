"""Features from a user's table, so that any model can be evaluated under the same protocol."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import find_name, normalize_name
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.core.table_io import read_parquet
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.labels.subject_labels import find_subject_column
from wfm_jax.data.splits import assign_folds
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.covariates import leaks_target
from wfm_jax.evaluation.targets import Target
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.table_reader import PARQUET_SUFFIXES, read_table

type TableInput = PathLike | pd.DataFrame

EMBEDDING_COLUMN = re.compile(r"embedding_\d+")
_RESERVED_COLUMNS = ("subject", "seen", "fold", "start", "offset_s")
_BOOKKEEPING_COLUMN = re.compile(
    r"unnamed_.*|(index_)?level_\d+|index|row|id|split|end|(subject|seen|fold|start|offset_s)_[xy]"
)
_MAX_LISTED_COLUMNS = 12

# A row that more subjects share, such as that of an empty day, identifies nobody.
_MAX_DUPLICATE_SUBJECTS = 8
# Identical rows link their subjects only if chance predicts fewer matches than this.
_MAX_CHANCE_MATCHES = 0.01
# Only features whose correlation with a target exceeds this get the slower test for a leak.
_LEAK_SCREEN_CORRELATION = 0.5


@dataclass(frozen=True)
class FeatureTable:
    """The parsed contents of a `--features` table.

    Attributes:
        values: The features, indexed by subject id.
        cohort: The subject, fold and eligibility of each row of `values`.
        warnings: Messages about duplicate subjects, ignored columns and a missing `seen` column.
        raw_table: The table as it was read, with all of its rows and columns.
    """

    values: pd.DataFrame
    cohort: Cohort
    warnings: list[str]
    raw_table: Table

    def select_rows(self, rows: Int[np.ndarray, " n"]) -> FeatureTable:
        """Return a copy whose `values` and `cohort` have only `rows`."""
        return replace(self, values=self.values.iloc[rows], cohort=self.cohort.select_rows(rows))


def read_feature_table(
    source: TableInput,
    per_segment: bool,
    subject_column: str | None = None,
    decimal: str | None = None,
) -> FeatureTable:
    """Read a table of features. A subject with any `seen` row counts as seen in pretraining.

    Args:
        source: A file or a data frame.
        per_segment: Whether to keep every row. Otherwise each subject's rows are averaged.
        subject_column: The column of subject ids, used if the table has it.
        decimal: The decimal separator, where it is ambiguous.

    Raises:
        InputError: If no column is a feature, or a subject is in two folds.
    """
    table, index_names = _read_flat_table(source, decimal)
    requested_column = table.find_column(subject_column) if subject_column else None
    subject_ids = table.get_ids(find_subject_column(table, requested_column))
    feature_names, warnings = _select_feature_columns(table, str(subject_ids.name), index_names)
    values = pd.DataFrame({name: table.parse_numbers(name) for name in feature_names}, subject_ids)

    subject_index, unique_ids = subject_ids.factorize(sort=True)
    folds = assign_folds(unique_ids.to_series(), _parse_folds(table, subject_ids))
    duplicate_pairs = _find_duplicate_pairs(values, subject_index)
    duplicates = DuplicateSubjects.from_pairs(unique_ids.to_numpy(), folds, duplicate_pairs)

    seen = np.zeros(len(unique_ids), bool)
    if table.find_column("seen"):
        seen[subject_index[table.parse_flags("seen")]] = True
    else:
        warnings.append(
            f"{table.source}: with no `seen` column, all subjects count as unseen. If an encoder "
            "was trained on them, the scores may be optimistically biased. `wfm embed` writes that "
            "column."
        )

    cohort = replace(Cohort.from_duplicates(duplicates), scorable=~duplicates.propagate_flags(seen))
    if per_segment:
        cohort = cohort.select_rows(subject_index)
    else:
        values = values.groupby(level=0).mean()
    cohort = replace(cohort, usable=values.notna().any(axis=1).to_numpy())
    return FeatureTable(values, cohort, duplicates.get_warnings("features") + warnings, table)


def _read_flat_table(source: TableInput, decimal: str | None) -> tuple[Table, list[object]]:
    """Return the table with list columns expanded, and the names of any saved pandas indexes."""
    if isinstance(source, pd.DataFrame):
        frame = source
        source_name = "The features"
    elif (path := to_path(source)).suffix.lower() in PARQUET_SUFFIXES:
        frame = read_parquet(path).to_pandas()
        source_name = str(path)
    else:
        return read_table(source, decimal), []
    frame = _expand_list_columns(frame, source_name)
    return replace(read_table(frame, decimal), source=source_name), list(frame.index.names)


def _expand_list_columns(frame: pd.DataFrame, source_name: str) -> pd.DataFrame:
    """Replace each column of lists in `frame` by the columns NAME_0, NAME_1 and so on."""
    object_columns = [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]
    for name in object_columns:
        present = frame[name].dropna()
        if present.empty or not isinstance(present.to_numpy()[0], list | tuple | np.ndarray):
            continue
        cells = [cell if np.ndim(cell) else () for cell in frame[name]]
        if len({np.shape(cell) for cell in cells} - {(0,)}) > 1:
            raise InputError(f"{source_name}: the lists in '{name}' differ in length. Pad them.")
        expanded = pd.DataFrame(map(np.ravel, cells), frame.index).add_prefix(f"{name}_")
        frame = pd.concat([frame.drop(columns=name), expanded], axis=1)
    return frame


def _select_feature_columns(
    table: Table, subject_column: str, index_names: list[object]
) -> tuple[list[str], list[str]]:
    """Return the names of the feature columns, and a warning that lists any ignored columns."""
    candidates = [
        name
        for name in table.column_names
        if name != subject_column and normalize_name(name) not in _RESERVED_COLUMNS
    ]
    feature_names = [name for name in candidates if EMBEDDING_COLUMN.fullmatch(name)]
    if not feature_names:
        feature_names = [
            name for name in candidates if name not in index_names and _is_feature(table, name)
        ]
    if not feature_names:
        raise InputError(f"{table.source} has no numeric feature column. Add features.")
    selected = set(feature_names)
    ignored = [name for name in candidates if name not in selected]
    if not ignored:
        return feature_names, []
    warning = f"{table.source}: not used as features: {format_list(ignored, _MAX_LISTED_COLUMNS)}."
    return feature_names, [warning]


def _is_feature(table: Table, name: str) -> bool:
    if _BOOKKEEPING_COLUMN.fullmatch(normalize_name(name)) or not table.is_numeric(name):
        return False
    increments = np.diff(table.parse_numbers(name))
    is_row_number = len(increments) > 0 and (increments == 1).all()
    return not is_row_number


def _parse_folds(table: Table, subject_ids: pd.Series) -> pd.Series | None:
    """Return each subject's entry in the `fold` column, or None if `table` has no such column."""
    if not table.find_column("fold"):
        return None
    folds = pd.Series(table.parse_numbers("fold"), subject_ids).groupby(level=0)
    fold_counts = folds.nunique()
    if (fold_counts > 1).any():
        raise InputError(
            f"{table.source}: subject '{fold_counts.idxmax()}' is in two folds. Keep one."
        )
    return folds.first()


def _find_duplicate_pairs(
    values: pd.DataFrame, subject_index: Int[np.ndarray, " N"]
) -> Int[np.ndarray, "2 pairs"]:
    """Return the pairs of subjects that share a row of `values`.

    Rows do not count if the columns are so few or so coarse that they could match by chance.
    """
    # pandas exports this function through a module __getattr__ that is typed as `object`.
    hashes = pd.util.hash_pandas_object(values, index=False)  # ty: ignore[not-callable]
    subjects_by_hash = pd.Series(subject_index).groupby(hashes.to_numpy())
    sharing_counts = subjects_by_hash.transform("nunique")
    shared_rows = np.flatnonzero(sharing_counts.between(2, _MAX_DUPLICATE_SUBJECTS))
    chance_matches = np.full(len(shared_rows), float(len(values)) ** 2)
    if len(shared_rows):
        for _, column in values.items():
            frequencies = column.value_counts() / len(column)
            chance_matches *= column.iloc[shared_rows].map(frequencies).fillna(1).to_numpy()
    pairs = np.stack([subject_index, subjects_by_hash.transform("first").to_numpy()])
    return pairs[:, shared_rows[chance_matches < _MAX_CHANCE_MATCHES]]


def check_feature_leakage(values: pd.DataFrame, label: pd.Series, target: Target) -> list[str]:
    """Return a warning if a single column of `values` nearly determines `target`.

    Such a feature may simply be a good one, so only a copy of the target is an error. `label` is
    the column that `target` was made from.

    Raises:
        InputError: If a column has the name of `target`, or is a copy of it.
    """
    candidates = values.columns[_screen_features(values, target)]
    leaking = [name for name in candidates if leaks_target(values[name], label)]
    copies = [name for name in leaking if _is_target_copy(values[name], target)]
    if copy := find_name(target.name, list(values)) or next(iter(copies), None):
        raise InputError(
            f"'{target.name}' is both a target and a feature, in the column '{copy}'. Remove it "
            "from the features."
        )
    if not leaking:
        return []
    return [
        f"A single feature nearly determines '{target.name}': {format_list(leaking)}. Check for "
        "a leak."
    ]


def _screen_features(values: pd.DataFrame, target: Target) -> Bool[np.ndarray, " D"]:
    """Return whether each column of `values` is close enough to `target` to be tested."""
    features = values.to_numpy()[target.label_mask]
    y = target.y[target.label_mask]
    row_count = len(features)
    with np.errstate(invalid="ignore", divide="ignore"):
        centered = np.nan_to_num(features - values.mean().to_numpy())
        y = y - y.mean(0)
        feature_norms = np.sqrt((centered**2).sum(0) - centered.sum(0) ** 2 / row_count)
        correlations = np.abs(centered.T @ y) / np.outer(feature_norms, y.std(0)) / row_count**0.5
    is_candidate = (correlations > _LEAK_SCREEN_CORRELATION).any(1)
    if len(target.classes) > 2:  # Class codes need not correlate with any one class.
        is_candidate |= (values.nunique() == len(target.classes)).to_numpy()
    return is_candidate


def _is_target_copy(feature: pd.Series, target: Target) -> bool:
    if target.classes:
        return feature[target.label_mask].nunique() <= len(target.classes)
    correlation = pd.Series(feature.to_numpy()).corr(pd.Series(target.masked_values[:, 0]))
    return abs(correlation) > 1 - 1e-6
