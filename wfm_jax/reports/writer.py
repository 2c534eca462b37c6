"""The body of `wfm report`."""

from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.paths import Path, PathLike, check_overwrite_allowed, write_atomic
from wfm_jax.reports.page import PAGE_MARKER
from wfm_jax.reports.run_page import render_run_page
from wfm_jax.reports.study_page import render_study_page
from wfm_jax.training.run import open_runs


def write_report(directory: Path, dataset_path: PathLike | None) -> Path:
    """Write `report.html` in the `directory` of a study or run, and return its path.

    `dataset_path` locates the training dataset if it is no longer at its recorded path.
    """
    path = directory / "report.html"
    check_overwrite_allowed(path, PAGE_MARKER)
    if has_manifest(directory, "study"):
        html = render_study_page(directory, dataset_path)
    else:
        html = render_run_page(directory, open_runs(directory), dataset_path)
    write_atomic(path, html)
    return path
