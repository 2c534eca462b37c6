"""`wfm inspect`."""

from typing import Any

from wfm_jax.core.paths import PathLike
from wfm_jax.reports.inspection import inspect_path


def inspect(path: PathLike, plot: PathLike | bool = False, **options: Any) -> dict[str, Any]:
    """Describe a raw file, or a directory that wfm_jax wrote.

    Args:
        path: A raw file, or a dataset, mixture, run, export, study or risk model.
        plot: For a raw file, an `.svg`, `.png` or `.pdf` file in which to plot its signals and
            gaps. True writes the raw file's name plus `.png` in the working directory.
        **options: The file flags of `ingest`, such as `time` or `rate`, for a raw file.

    Returns:
        The `kind` of `path`, and a summary whose keys depend on it.
    """
    return inspect_path(path, plot, options)
