"""The scaling-law sections of a study's report: one per law that the grid supports."""

from collections.abc import Iterator, Sequence

import pandas as pd

from wfm_jax.core.errors import InputError
from wfm_jax.readers.tables.table_reader import read_table
from wfm_jax.reports.law_text import make_coefficient_table, summarize_law
from wfm_jax.reports.page import ReportSection
from wfm_jax.reports.plots.laws import plot_law
from wfm_jax.scaling.laws.analysis import FitOptions, analyze_runs
from wfm_jax.scaling.laws.run_table import COARSE_TOLERANCE, count_levels
from wfm_jax.scaling.study.ablations import is_ablation_axis

_POWER_LAW_AXES = ("params", "tokens", "people", "hours_per_person")
_MIN_LEVELS_FOR_EXPONENT = 3


def make_law_sections(rows: pd.DataFrame, score_columns: Sequence[str]) -> list[ReportSection]:
    """Fit laws to each ablation arm of a study separately.

    Args:
        rows: The study's `runs.csv`.
        score_columns: Its probe scores. The first is fitted if an arm's loss is not comparable.

    Returns:
        One section per arm and law.
    """
    rows = rows[rows["status"] == "finished"]
    ablation_axes = [name for name in rows.columns if "." in name and is_ablation_axis(name)]
    sections = []
    for _, arm in rows.groupby(["objective", *ablation_axes], sort=False, dropna=False):
        laws = list(_select_laws(arm))
        arm_name = _make_arm_name(arm, ablation_axes)
        y_name = "loss" if arm["loss_compares"].all() else next(iter(score_columns), None)
        if y_name is not None:
            for law, axes in laws:
                options = FitOptions(law=law, axes=axes, y_name=y_name)
                sections.append(_make_law_section(arm, options, f"The {law} law: {arm_name}"))
        elif laws:
            introduction = "This loss is not comparable between runs. To fit a law, add --eval."
            sections.append(ReportSection(f"Scaling: {arm_name}", introduction))
    return sections


def _make_arm_name(arm: pd.DataFrame, ablation_axes: list[str]) -> str:
    row = arm.iloc[0]
    assignments = [f"{axis}={row[axis]}" for axis in ablation_axes if pd.notna(row[axis])]
    return ", ".join([row["objective"], *assignments])


def _make_law_section(arm: pd.DataFrame, options: FitOptions, title: str) -> ReportSection:
    try:
        analysis = analyze_runs(read_table(arm), options)
    except InputError as error:
        return ReportSection(title, warnings=[str(error)])
    summary = analysis.summary
    return ReportSection(
        title,
        introduction=f"{summary['formula']}, fitted to {summary['runs']} runs.",
        warnings=summary["warnings"],
        plots=plot_law(analysis),
        sentences=summarize_law(summary),
        table=make_coefficient_table(summary),
    )


def _select_laws(arm: pd.DataFrame) -> Iterator[tuple[str, list[str]]]:
    """Yield each law that `arm` varies enough to fit, with its axes if they are not the default."""
    level_counts = {
        name: count_levels(arm[name].to_numpy(), COARSE_TOLERANCE)
        for name in (*_POWER_LAW_AXES, "passes", "unique_tokens")
    }
    varied = {name for name, count in level_counts.items() if count > 1}
    well_sampled = [
        name for name, count in level_counts.items() if count >= _MIN_LEVELS_FOR_EXPONENT
    ]
    hours_are_varied = "hours_per_person" in varied and "data.hours" in arm
    has_one_length = arm.groupby(["params", "people"])["steps"].nunique().max() <= 1

    if "people" in varied and (hours_are_varied or ("params" in varied and has_one_length)):
        yield "people", []
    elif {"params", "tokens"} <= varied:
        yield "joint", []
    elif power_law_axes := [name for name in _POWER_LAW_AXES if name in well_sampled]:
        yield "power", power_law_axes[:1]
    if "train.flops" in arm and arm["train.flops"].nunique() > 1 and "params" in well_sampled:
        yield "isoflop", []
    if {"params", "passes", "unique_tokens"}.issubset(well_sampled) and arm["loss_compares"].all():
        yield "repeats", []
