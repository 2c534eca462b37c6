"""`wfm label`: attach labels to a dataset."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.labels.run import label_dataset
from wfm_jax.readers.options import ReadOptions


def label(
    dataset: PathLike,
    table: PathLike | pd.DataFrame,
    covariates: Sequence[str] | str = (),
    **options: Any,
) -> dict[str, Any]:
    """Add labels to a dataset. Existing labels are kept, except where the table has a new value.

    Args:
        dataset: Path of the dataset.
        table: Path or data frame of labels, with one row per subject, interval or time point.
        covariates: Names of the labels that evaluations use as demographic covariates.
        **options: The command's flags for reading the table, such as `subject` or `timezone`.

    Returns:
        The number of subjects that are `matched`, `without_labels` and `without_data`, and the
        names of all the dataset's `labels`.
    """
    return label_dataset(
        Dataset(dataset), table, ReadOptions.from_keywords(**options), parse_name_list(covariates)
    )
