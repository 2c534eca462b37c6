"""`wfm report`."""

from typing import Any

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.reports.writer import write_report


def report(folder: PathLike, data: PathLike | None = None) -> dict[str, Any]:
    """Write a self-contained `report.html` in the directory of a run or a study.

    Args:
        folder: The directory of a run, of one run per fold, or of a study.
        data: The current path of the training dataset, if it has moved. The report plots a
            reconstruction of one of its segments.

    Returns:
        `report`, the path of the file.
    """
    return {"report": str(write_report(to_path(folder), data))}
