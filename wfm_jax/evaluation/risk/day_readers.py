"""Readers of day vectors: by embedding a dataset with runs, or from a table of features.

A *view* is a digest that identifies a set of features. A saved model stores the views that it was
fitted on, and so rejects any other features.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from jaxtyping import Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import hash64
from wfm_jax.core.paths import Path, to_path
from wfm_jax.core.table_io import read_parquet_column_names
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.evaluation.feature_table import EMBEDDING_COLUMN, TableInput, read_feature_table
from wfm_jax.evaluation.risk.day_features import (
    SECONDS_PER_DAY,
    DayChunk,
    DayFeatures,
    compute_day_keys,
    embed_days,
)
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.inference.embedder import Embedder
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.table_reader import PARQUET_SUFFIXES
from wfm_jax.training.storage.checkpoints import compute_state_digest

_RUN_DIGEST_LENGTH = 12
_PREVIEW_COLUMN_COUNT = 16  # The columns of a streamed table that are used to find duplicate rows.
_STREAM_BATCH_ROWS = 4096
_STREAM_BUFFER_BYTES = 2**16


class DayReader(ABC):
    """The day vectors of a risk study's subjects, read on demand.

    Attributes:
        views: For each subject, the view that may score them: that of their fold's encoders.
        day_counts: The number of days of each subject.
        feature_columns: The names of the features, if they come from a table.
    """

    views: list[str]
    day_counts: Int[np.ndarray, " N"]
    feature_columns: Sequence[str] = ()

    @abstractmethod
    def read_days(self, view: str) -> DayFeatures:
        """Return the days of all subjects under `view`, or raise InputError if it is unknown."""


class RunDayReader(DayReader):
    """Embeds the dataset of `run_features`. A view joins the digests of its encoders' weights."""

    def __init__(self, run_features: RunFeatures) -> None:
        self._dataset = run_features.dataset
        runs = run_features.all_runs
        digests = {
            run: compute_state_digest(run.load_variables())[:_RUN_DIGEST_LENGTH] for run in runs
        }
        self._runs_by_digest = {digest: run for run, digest in digests.items()}
        views_by_fold = {
            fold: "+".join(digests[run] for run in fold_runs)
            for fold, fold_runs in run_features.runs_by_fold.items()
        }
        self.views = [views_by_fold[fold] for fold in run_features.planned_cohort.fold.tolist()]
        day_keys = compute_day_keys(NormalizedDataset(self._dataset, runs[0].inputs))
        self.day_counts = np.bincount(np.unique(day_keys, axis=0)[:, 0], minlength=len(self.views))

    def read_days(self, view: str) -> DayFeatures:
        """Embed the dataset with the runs that `view` names."""
        digests = view.split("+")
        if not set(digests) <= set(self._runs_by_digest):
            raise InputError("The risk model was fitted on other encoders. Name the same runs.")
        runs = [self._runs_by_digest[digest] for digest in digests]
        embedders = [Embedder.from_run(run) for run in runs]
        return embed_days(embedders, [NormalizedDataset(self._dataset, run.inputs) for run in runs])


class TableDayReader(DayReader):
    """Reads a table in which a row is a day or a whole subject. Rows of one day are averaged.

    A Parquet file with `embedding_N` columns is streamed. The view is a hash of the column names.

    Args:
        features: A file or a data frame.
        subject_column: The column of subject ids, used if the table has it.
        decimal: The decimal separator, where it is ambiguous.

    Attributes:
        subject_table: The first row of each subject, in the order of `views`.
    """

    def __init__(
        self, features: TableInput, subject_column: str | None = None, decimal: str | None = None
    ) -> None:
        self._streamed_path = _find_streamable_path(features)
        if self._streamed_path:
            self.feature_columns = _list_embedding_columns(self._streamed_path)
            features = _read_preview(self._streamed_path, self.feature_columns)
        table = read_feature_table(
            features, per_segment=True, subject_column=subject_column, decimal=decimal
        )
        if not self._streamed_path:
            self.feature_columns = list(table.values)
        self._values = table.values
        self._usable = table.cohort.usable
        self._subject_index, subject_ids = pd.factorize(table.values.index, sort=True)
        self.subject_table = table.select_rows(np.unique(self._subject_index, return_index=True)[1])

        row_keys = np.c_[self._subject_index, _compute_time_keys(table.raw_table)][self._usable]
        day_keys, self._row_days = np.unique(row_keys, axis=0, return_inverse=True)
        self._day_subjects = day_keys[:, 0]
        self._view = f"{hash64(*self.feature_columns):016x}"
        self.views = [self._view] * len(subject_ids)
        self.day_counts = np.bincount(self._day_subjects, minlength=len(subject_ids))

    def read_days(self, view: str) -> DayFeatures:
        """Read the table, if `view` is that of its columns."""
        if view != self._view:
            raise InputError(
                "The risk model was fitted on other features. Give the same columns, in order."
            )
        rows = DayFeatures(self._iterate_rows())
        day_count = len(self._day_subjects)
        if day_count < len(self._row_days):
            day_means = rows.compute_means(day_count, self._row_days)
            return DayFeatures([(self._day_subjects, day_means)])
        rows.order = np.argsort(self._row_days)
        return rows

    def _iterate_rows(self) -> Iterator[DayChunk]:
        """Yield the usable rows, in the table's order."""
        if not self._streamed_path:
            yield self._subject_index[self._usable], self._values.to_numpy()[self._usable]
            return
        with (
            self._streamed_path.open("rb") as file,
            pq.ParquetFile(file, pre_buffer=False, buffer_size=_STREAM_BUFFER_BYTES) as parquet,
        ):
            start = 0
            for batch in parquet.iter_batches(_STREAM_BATCH_ROWS, columns=self.feature_columns):
                rows = slice(start, start + len(batch))
                start = rows.stop
                columns = [column.to_numpy(zero_copy_only=False) for column in batch.columns]
                usable = self._usable[rows]
                yield self._subject_index[rows][usable], np.stack(columns, 1)[usable]


def _find_streamable_path(features: TableInput) -> Path | None:
    """Return the path of `features` if it is a Parquet file with `embedding_N` columns."""
    if isinstance(features, pd.DataFrame):
        return None
    path = to_path(features)
    if path.suffix.lower() in PARQUET_SUFFIXES and _list_embedding_columns(path):
        return path
    return None


def _list_embedding_columns(path: Path) -> list[str]:
    return [name for name in read_parquet_column_names(path) if EMBEDDING_COLUMN.fullmatch(name)]


def _read_preview(path: Path, embedding_columns: Sequence[str]) -> pd.DataFrame:
    """Read all rows of a Parquet file, with only the first few of its `embedding_columns`."""
    skipped = set(embedding_columns[_PREVIEW_COLUMN_COUNT:])
    with path.open("rb") as file, pq.ParquetFile(file) as parquet:
        column_names = [name for name in parquet.schema_arrow.names if name not in skipped]
        return parquet.read(column_names).to_pandas()


def _compute_time_keys(table: Table) -> Int[np.ndarray, "rows 2"]:
    """Return the ranks of each row's day by `start` and by `offset_s`, which sort a subject's days.

    A row with neither counts as a day of its own, in the table's order.
    """
    keys = np.full((len(table.frame), 2), np.nan)
    if name := table.find_column("start"):
        column = table.get_column(name)
        if column.dtype.kind != "M" and table.is_numeric(name):
            keys[:, 0] = table.parse_numbers(name)
        elif column.notna().any():
            dates = table.parse_times(name)[0].astype("M8[D]")
            keys[:, 0] = (dates - np.datetime64(0, "D")) / np.timedelta64(1, "D")
    if name := table.find_column("offset_s"):
        keys[:, 1] = table.parse_numbers(name) // SECONDS_PER_DAY
    has_no_time = np.isnan(keys).all(1)
    keys[has_no_time, 1] = np.flatnonzero(has_no_time)
    return np.nan_to_num(pd.DataFrame(keys).rank(method="dense").to_numpy()).astype(int)
