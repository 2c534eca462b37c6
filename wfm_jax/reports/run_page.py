"""The HTML report of a run, and the sections that it shares with a study's report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import pandas as pd

from wfm_jax.core.config import flatten_config
from wfm_jax.core.errors import InputError
from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.paths import Path, PathLike, to_path
from wfm_jax.data.mixture import open_segment_source
from wfm_jax.inference.imputer import reconstruct_example
from wfm_jax.reports.page import ReportSection, render_page
from wfm_jax.reports.plots.runs import MetricHistory, plot_reconstruction, plot_training_curves
from wfm_jax.training.run import Run
from wfm_jax.training.storage.checkpoints import list_saved_steps

_MIN_EFFECTIVE_RANK = 2  # below this, the embedding may have collapsed


def render_run_page(directory: Path, runs: Sequence[Run], dataset_path: PathLike | None) -> str:
    """Render the report of a run.

    Args:
        directory: The directory of the run, or of one run per fold.
        runs: The runs in `directory`. The first gives the config and the reconstruction.
        dataset_path: The training dataset, if it is no longer at its recorded path.

    Returns:
        The HTML.

    Raises:
        InputError: If the run was imported, and so has no training to report.
    """
    config = runs[0].config
    manifest = runs[0].manifest
    metadata = manifest.metadata
    if metadata.people is None:
        raise InputError(
            f"{directory} contains imported weights, and has no training history. "
            "Use `wfm probe --report`."
        )
    final_records = [
        {"run": run.path.name, **record} for run in runs for record in run.read_metrics()[-1:]
    ]
    sections = [
        make_training_section({run.path.name: run for run in runs}, pd.DataFrame(final_records))
    ]
    if reconstruction := make_reconstruction_section(runs[0], dataset_path):
        sections.append(reconstruction)

    active_objective = {config.objective: config.objective_section.to_json()}
    provenance = manifest.provenance.to_json()
    settings = flatten_config(
        config.to_json() | {"objectives": active_objective, "provenance": provenance}
    )
    settings_table = pd.DataFrame(list(settings.items()), columns=["key", "value"])
    sections.append(ReportSection("Settings", table=settings_table))
    introduction = (
        f"{config.objective}, {metadata.params:,} parameters, {manifest.steps:,} steps "
        f"on {metadata.people:,} subjects."
    )
    is_simulated = manifest.dataset.simulated
    return render_page(f"Run: {directory.name}", introduction, is_simulated, sections)


def make_training_section(
    runs: Mapping[str, Run], table: pd.DataFrame | None = None
) -> ReportSection:
    """Return a section with the training curves of `runs`, by objective, followed by `table`."""
    histories_by_objective: dict[str, dict[str, MetricHistory]] = defaultdict(dict)
    for name, run in runs.items():
        if records := run.read_metrics():
            history = MetricHistory(run.manifest.metadata.params, records)
            histories_by_objective[run.config.objective][name] = history

    loss_plots = []
    rank_plots = []
    warnings = []
    for objective, histories in histories_by_objective.items():
        loss_plots.append(plot_training_curves(f"Loss: {objective}", histories, "loss"))
        if any(history.count_values("rankme") > 1 for history in histories.values()):
            title = f"Effective rank of the embedding: {objective}"
            rank_plots.append(plot_training_curves(title, histories, "rankme"))
        for name, history in histories.items():
            rank = history.records[-1].get("rankme", _MIN_EFFECTIVE_RANK)
            if rank < _MIN_EFFECTIVE_RANK:
                warnings.append(f"{name} may have collapsed: its effective rank is {rank:.2f}.")

    notes = []
    if len(histories_by_objective) > 1:
        notes.append("The losses of different objectives are not comparable.")
    if not all(run.manifest.metadata.loss_compares for run in runs.values()):
        notes.append(
            "A contrastive validation loss is higher than its training loss, since every "
            "validation subject is a negative."
        )
    return ReportSection(
        "Training", " ".join(notes), warnings, loss_plots + rank_plots, table=table
    )


def make_reconstruction_section(run: Run, dataset_path: PathLike | None) -> ReportSection | None:
    """Return a section in which `run` reconstructs a masked segment, or None if it cannot.

    The segment is read from `dataset_path`, or else from the path that the run recorded.
    """
    if not run.manifest.metadata.loss_compares or not list_saved_steps(run.path):
        return None
    if not hasattr(type(run.functions.objective), "reconstruct"):
        return None
    path = to_path(dataset_path or run.manifest.provenance.data)
    if not dataset_path and not (has_manifest(path, "dataset") or has_manifest(path, "mixture")):
        return ReportSection("Reconstruction", "The dataset has moved. Pass its path with --data.")
    example = reconstruct_example(run, open_segment_source(path))
    plot = plot_reconstruction(example, f"Reconstruction by {run.path.name}")
    introduction = "One segment of a validation subject. The model does not see the hidden patches."
    return ReportSection("Reconstruction", introduction, plots=[plot])
