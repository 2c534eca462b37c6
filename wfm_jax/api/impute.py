"""`wfm impute`."""

from collections.abc import Sequence
from typing import Any

from wfm_jax.core.errors import InputError
from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.evaluation.imputation.run import score_imputation, write_filled_table
from wfm_jax.readers.options import ReadOptions
from wfm_jax.training.run import Run


def impute(
    run: PathLike,
    data: PathLike | None = None,
    tasks: str | Sequence[str] = (),
    gaps: str | float | Sequence[str | float] = (),
    drop: str | float | Sequence[float] = (),
    people: str | None = None,
    draws: int | None = None,
    segments: int | None = None,
    seed: int = 0,
    fill: PathLike | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a run's predictions of hidden values against baselines, or fill the gaps of a table.

    Pass either `data` and the arguments up to `seed`, or `fill`, `out` and `options`.

    Args:
        run: A run that was trained with `objective=masked`. For scoring, also a directory with a
            run for each fold.
        data: The dataset in which to hide and score values.
        tasks: The masking tasks, such as `"interpolation"`. `"openmhc"` stands for its six.
            Defaults to all that the data allow.
        gaps: The gap lengths, in minutes or with a unit such as `"6h"`. The default depends on the
            sample grid: 10, 30, 60 and 120 minutes for days of minutes.
        drop: Fractions of the observed context to remove, each of which is scored in addition.
        people: The subjects to score: `"unseen"` (the default) or the run's `"validation"` ones.
        draws: The number of gaps for each segment and task. Defaults to enough for 1,000 gaps in
            total, up to 8.
        segments: The maximum number of segments to score, or 0 for all. Defaults to 2,000.
        seed: The random seed of the segment sample and the gaps.
        fill: A local table with a row for each time and a column for each channel.
        out: A `.csv` or `.parquet` file for the filled table.
        **options: The file options of `ingest`, for `fill`.

    Returns:
        With `data`, the scores under `rows`, the reason for each `skipped` task, and `people`,
        `segments`, `draws`, `seed`, `seen`, `includes_seen`, `channels`, `normalisation`,
        `simulated` and `warnings`. With `fill`, `out`, `people`, `table_rows`, `added_rows`, and
        under `channels` the counts of observed, filled and empty cells.
    """
    read_options = ReadOptions.from_keywords(**options)
    has_scoring_options = any((data, tasks, gaps, drop, people, draws, segments, seed))
    if fill and out and not has_scoring_options:
        return write_filled_table(Run(run), to_path(fill), to_path(out), read_options)
    if not data or fill or out or read_options != ReadOptions():
        raise InputError(
            "Pass --data DATASET to score a run, or --fill TABLE --out FILE to fill a table. "
            "Table flags go with --fill, and all others with --data."
        )
    return score_imputation(
        run,
        data,
        task_names=parse_name_list(tasks),
        gap_specs=parse_name_list(gaps),
        drop_specs=parse_name_list(drop),
        subject_selection=people,
        draw_count=draws,
        max_segments=segments,
        seed=seed,
    )
