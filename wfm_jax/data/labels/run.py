"""Labeling of an existing dataset."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from wfm_jax.core.locking import lock_directory
from wfm_jax.core.paths import PathLike
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.labels.label_tables import read_label_table
from wfm_jax.data.labels.timed_labels import attach_labels
from wfm_jax.readers.options import ReadOptions


def label_dataset(
    dataset: Dataset,
    source: PathLike | pd.DataFrame,
    options: ReadOptions,
    covariates: Sequence[str],
) -> dict[str, Any]:
    """Attach a table of labels to a dataset, holding its directory lock while writing.

    Args:
        dataset: The dataset to update.
        source: Path or data frame of the labels.
        options: Options for reading it. The time zone defaults to that of the ingest.
        covariates: Labels to declare as covariates.

    Returns:
        The result that `wfm_jax.label` documents.
    """
    options = replace(options, timezone=options.timezone or dataset.manifest.timezone)
    labels = read_label_table(source, options)
    with lock_directory(dataset.path, "dataset"):
        counts = attach_labels(dataset, labels, covariates)
    return {**counts, "labels": dataset.list_label_names()}
