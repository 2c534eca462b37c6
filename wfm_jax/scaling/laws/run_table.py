"""The table of runs that a law is fitted to: reading, filtering and comparability checks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import normalize_name
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.table_reader import read_table

METRIC_SIGNS = {
    **dict.fromkeys(("loss", "mae", "mse", "rmse", "error"), 1),
    **dict.fromkeys(("auroc", "auc", "f1", "r2", "accuracy", "harrell"), -1),
}
"""1 for a metric of which lower values are better, and -1 otherwise."""

COARSE_TOLERANCE = 0.1
"""The relative difference within which measured counts are one setting of a grid axis."""

_LOSS_DEFINING_COLUMN = re.compile(
    r"objective|(model_)?patch|mask_ratio|.*hide_\w+|validation(_set)?"
)
_METADATA_COLUMNS = ("params", "tokens", "unique_tokens", "flops", "people", "validation_people")
_OBJECTIVES_WITH_INCOMPARABLE_LOSS = ("jepa", "contrastive")
_SAME_COST_TOLERANCE = 0.01


@dataclass(frozen=True)
class RunTable:
    """The observations of a fit, with one row per run.

    Attributes:
        axes: The column name of each axis of the law.
        x: The value of each axis.
        y_name: The column name of the loss or score.
        y: The loss or score.
        group_ids: Equal for runs that branch from one parent run. Their noise is correlated, so
            the bootstrap resamples them together.
        metadata: The columns of `_METADATA_COLUMNS` that are positive in every run.
    """

    axes: list[str]
    x: Float[np.ndarray, "runs axes"]
    y_name: str
    y: Float[np.ndarray, " runs"]
    group_ids: Int[np.ndarray, " runs"]
    metadata: pd.DataFrame

    def __len__(self) -> int:
        return len(self.y)

    def select_rows(self, rows: np.ndarray) -> RunTable:
        """Return the runs at `rows`, an array of indices or a Boolean mask."""
        return replace(
            self,
            x=self.x[rows],
            y=self.y[rows],
            group_ids=self.group_ids[rows],
            metadata=self.metadata.iloc[rows],
        )

    def select_frontier(self, sign: int) -> RunTable:
        """Return the runs that no cheaper run outperforms, where `sign * y` is to be minimized.

        The first axis is the cost. Runs of nearly equal cost, such as seeds, are not compared.
        """
        cost_level = assign_levels(self.x[:, 0], _SAME_COST_TOLERANCE)
        signed_y = sign * self.y
        cheaper_y = np.where(cost_level < cost_level[:, None], signed_y, np.inf)
        return self.select_rows((signed_y[:, None] <= cheaper_y).all(1))

    @property
    def is_loss(self) -> bool:
        """Whether `y` is a training objective's loss, as opposed to a downstream score."""
        return self.metric == "loss"

    @property
    def metric(self) -> str | None:
        """The last word of `y_name` that names a metric: `hearing_loss_auroc` is an AUROC."""
        words = normalize_name(self.y_name).split("_")
        return next((word for word in reversed(words) if word in METRIC_SIGNS), None)


def read_run_table(source: PathLike | pd.DataFrame, decimal: str | None = None) -> Table:
    """Read `source`, a data frame, table file or study directory, with the `decimal` separator."""
    if isinstance(source, pd.DataFrame):
        return read_table(source)
    path = to_path(source)
    return read_table(path / "runs.csv" if path.is_dir() else source, decimal)


def select_runs(
    table: Table, axes: Sequence[str], y_name: str, where: Sequence[str]
) -> tuple[RunTable, list[str]]:
    """Extract the observations of a fit from `table`.

    Args:
        table: One row per run.
        axes: The columns of the law's axes.
        y_name: The column of the loss or score. Runs without a value are excluded.
        where: Conditions, such as `objective=masked`, that a run must meet.

    Returns:
        The runs, and a warning if any was excluded for having no value.

    Raises:
        InputError: If a column is absent or not positive, or the runs are not comparable.
    """
    table = table.select_rows(table.match_conditions(where))
    for name in axes:
        table.get_column(name)  # reports an absent axis before an absent `y_name`
    has_value = ~np.isnan(table.parse_numbers(y_name))
    run_count = int(has_value.sum())
    if not run_count:
        raise InputError(
            f"{table.source}: no run has a value of '{y_name}'. Check --y and --where."
        )
    warnings = []
    if excluded_count := len(has_value) - run_count:
        warnings.append(
            f"{excluded_count} runs have no {y_name}, as after divergence, and are excluded."
        )
    table = table.select_rows(has_value)
    for name in (*axes, y_name):
        is_invalid = ~(table.parse_numbers(name) > 0)
        table.reject_invalid_rows(name, is_invalid, "must be a positive number. Correct it")

    metadata_columns = {
        name: table.parse_numbers(name, strict=False)
        for name in _METADATA_COLUMNS
        if table.find_column(name)
    }
    metadata = pd.DataFrame(metadata_columns, range(run_count))
    if parent_column := table.find_column("trunk"):
        group_ids, _ = pd.factorize(table.get_ids(parent_column))
    else:
        group_ids = np.arange(run_count)
    runs = RunTable(
        axes=list(axes),
        x=np.column_stack([table.parse_numbers(name) for name in axes]),
        y_name=y_name,
        y=table.parse_numbers(y_name),
        group_ids=group_ids,
        metadata=metadata.loc[:, (metadata > 0).all()],
    )
    _check_same_settings(table, runs)
    if runs.is_loss:
        _check_loss_is_comparable(table)
    return runs, warnings


def _check_same_settings(table: Table, runs: RunTable) -> None:
    """Raise InputError if the runs differ in objective or, for a loss, in what defines it."""
    for name in table.column_names:
        key = normalize_name(name)
        must_agree = _LOSS_DEFINING_COLUMN.fullmatch(key) if runs.is_loss else key == "objective"
        if not must_agree:
            continue
        values = table.get_text(name).str.casefold().dropna().unique()
        if len(values) > 1:
            raise InputError(
                f"{table.source}: the runs differ in {name} ({format_list(values)}), so their "
                f"{runs.y_name} cannot follow one law. Select one with --where {name}={values[0]}."
            )


def _check_loss_is_comparable(table: Table) -> None:
    """Raise InputError if the objective's name or `loss_compares` marks a loss as incomparable."""
    is_incomparable = False
    if table.find_column("objective"):
        objectives = table.get_text("objective").str.casefold()
        is_incomparable |= bool(objectives.isin(_OBJECTIVES_WITH_INCOMPARABLE_LOSS).any())
    if table.find_column("loss_compares"):
        is_incomparable |= not table.parse_flags("loss_compares").all()
    if is_incomparable:
        raise InputError(
            f"{table.source}: JEPA and contrastive losses are not comparable between runs. Fit a "
            "probe score instead: add one with `wfm study --eval`, and select it with --y."
        )


def assign_levels(
    values: Float[np.ndarray, " runs"], tolerance: float = 0.05
) -> Int[np.ndarray, " runs"]:
    """Return the dense rank of each of the positive `values`, from 0.

    Measured counts never agree exactly, so values within the relative `tolerance` of a level's
    smallest value have the same rank.
    """
    levels = np.empty(len(values), int)
    level = -1
    level_minimum = 0.0
    for index in np.argsort(values):
        if values[index] > level_minimum * (1 + tolerance):
            level += 1
            level_minimum = values[index]
        levels[index] = level
    return levels


def count_levels(values: Float[np.ndarray, " runs"], tolerance: float = 0.05) -> int:
    """Return the number of `values` that are distinct to within the relative `tolerance`."""
    return int(assign_levels(values, tolerance).max()) + 1
