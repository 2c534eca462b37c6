"""`wfm ingest`: convert recordings into a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.ingest.run import ingest_sources
from wfm_jax.readers.input_paths import Sources
from wfm_jax.recipes.ingest_target import load_ingest_target


def ingest(
    sources: Sources,
    recipe: PathLike,
    out: PathLike | None = None,
    labels: PathLike | pd.DataFrame | None = None,
    split: PathLike | pd.DataFrame | None = None,
    covariates: Sequence[str] | str = (),
    spec: PathLike | None = None,
    part: str | None = None,
    dry_run: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Convert recordings into a dataset of fixed-length segments, or resume an interrupted ingest.

    Args:
        sources: Files and directories. It may also be a data frame, or a dictionary of arrays
            with one row per recording, such as `{"ppg": x, "subject": ids}`.
        recipe: Recipe name or config file whose `segments` section defines the preprocessing. It
            may also be a run or an export, to match the data that it was trained on.
        out: New or empty directory for the dataset. It is required unless `dry_run` is true.
        labels: Path or data frame of labels, with one row per subject, interval or time point.
        split: Path or data frame with the columns `subject` and `fold`. By default, a hash of the
            subject ID assigns one of five folds.
        covariates: Names of the labels that evaluations use as demographic covariates.
        spec: Path of a TOML file that gives `options` for each file pattern.
        part: `I/N`, to read only part I of N of the files. The last part to finish writes the
            dataset.
        dry_run: Whether to return the inferred spec and write nothing.
        set: Config overrides by dotted key, such as `{"segments.seconds": 30}`.
        **options: The command's flags for reading files, such as `time`, `rate` or `channels`.

    Returns:
        The dataset's summary, as from `inspect`. Files that could not be read are excluded, and
        listed under `unreadable`. A dry run returns only `spec`. A part that finishes before the
        others returns `kind="part"`, and the number of files still unread as `waiting_for`.

    Raises:
        InputError: If the input is ambiguous or inconsistent, or yields no segment.
    """
    target = load_ingest_target(recipe, set)
    return ingest_sources(
        sources,
        target.preprocessing,
        None if out is None else to_path(out),
        target.summed_channels,
        labels=labels,
        split=split,
        covariates=covariates,
        spec=spec,
        part=part,
        dry_run=dry_run,
        **options,
    )
