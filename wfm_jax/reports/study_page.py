"""The HTML report of a study."""

from collections.abc import Sequence

import pandas as pd

from wfm_jax.core.manifests import read_manifest
from wfm_jax.core.paths import Path, PathLike
from wfm_jax.reports.formatting import format_si
from wfm_jax.reports.law_sections import make_law_sections
from wfm_jax.reports.page import ReportSection, render_page
from wfm_jax.reports.plots.runs import plot_scores_by_objective
from wfm_jax.reports.run_page import make_reconstruction_section, make_training_section
from wfm_jax.training.run import Run

_OMITTED_RUN_COLUMNS = ("validation", "trunk", "loss_compares", "simulated", "seed", "objective")
_SWEEP_COLUMNS = ["objective", "params", "steps", "lr", "status", "criterion", "chosen"]


def render_study_page(directory: Path, dataset_path: PathLike | None) -> str:
    """Render the report of a study.

    Args:
        directory: The study's directory.
        dataset_path: The training dataset, if it is no longer at its recorded path.

    Returns:
        The HTML.
    """
    title = f"Study: {directory.name}"
    recipe = read_manifest(directory, "study")["design"]["recipe"]
    rows = _read_study_table(directory / "runs.csv")
    if rows is None:
        return render_page(title, "No run has ended yet.", is_simulated=False, sections=[])
    runs = {name: Run(directory / "runs" / name) for name in rows["run"]}
    score_columns = [name for name in rows.columns if f"{name}_untrained" in rows]

    sections = make_law_sections(rows, score_columns)
    if score_columns:
        comparisons = _read_study_table(directory / "comparisons.csv")
        sections.append(_make_ablation_section(rows, score_columns, comparisons))
    sections.append(make_training_section(runs))
    comparable = rows[rows["loss_compares"]].dropna(subset="loss")
    if len(comparable):
        best_run = runs[comparable.nsmallest(1, "loss")["run"].item()]
        if reconstruction := make_reconstruction_section(best_run, dataset_path):
            sections.append(reconstruction)
    if (sweep := _read_study_table(directory / "sweep.csv")) is not None:
        note = "A lower criterion is better."
        sections.append(ReportSection("Learning rate", note, table=sweep[_SWEEP_COLUMNS]))
    sections.append(_make_runs_section(rows))

    extreme_sizes = [format_si(rows["params"].min()), format_si(rows["params"].max())]
    size_range = " to ".join(dict.fromkeys(extreme_sizes))
    introduction = (
        f"{len(rows)} runs of {recipe}, with {size_range} parameters, on up to "
        f"{rows['people'].max():,} subjects."
    )
    return render_page(title, introduction, bool(rows["simulated"].any()), sections)


def _read_study_table(path: Path) -> pd.DataFrame | None:
    """Read a CSV file, if it exists, undoing its formula escaping. Only empty cells are missing."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        rows = pd.read_csv(file, keep_default_na=False, na_values=[""])
    return rows.replace(r"^'([=+@-])", r"\1", regex=True)


def _make_ablation_section(
    rows: pd.DataFrame, score_columns: Sequence[str], comparisons: pd.DataFrame | None
) -> ReportSection:
    introduction = "Linear probes, scored on subjects that no encoder saw."
    if comparisons is not None:
        introduction += (
            " Each difference is a minus b, with a 95% interval over subjects and seeds."
        )
    plots = [plot_scores_by_objective(rows, column) for column in score_columns]
    return ReportSection("Objectives and ablations", introduction, plots=plots, table=comparisons)


def _make_runs_section(rows: pd.DataFrame) -> ReportSection:
    # A dotted column is a grid axis, whose value is already in the run's name.
    columns = [
        name for name in rows.columns if name not in _OMITTED_RUN_COLUMNS and "." not in name
    ]
    warnings = [f"{name} diverged." for name in rows["run"][rows["status"] == "diverged"]]
    introduction = "The loss is measured on validation subjects."
    return ReportSection("Runs", introduction, warnings, table=rows[columns])
