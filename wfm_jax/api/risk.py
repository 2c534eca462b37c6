"""`wfm risk`: the risk of many outcomes, from frozen encoders."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError
from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import Path, PathLike
from wfm_jax.evaluation.risk.config import RiskConfig
from wfm_jax.evaluation.risk.run import run_risk_study
from wfm_jax.evaluation.risk.study import RiskOptions
from wfm_jax.readers.input_paths import to_path_list


def risk(
    runs: PathLike | Sequence[PathLike] = (),
    data: PathLike | None = None,
    outcomes: Any = None,
    out: PathLike | None = None,
    model: PathLike | None = None,
    features: Any = None,
    labels: Any = None,
    subject: str | None = None,
    covariates: str | Sequence[str] | None = None,
    where: str | Sequence[str] = (),
    missing: str | Sequence[str] = (),
    min_days: int = 1,
    min_events: int = 10,
    horizons: str | Sequence[float] = (),
    washouts: str | Sequence[float] = (),
    by: str | None = None,
    leave_out: str | None = None,
    keep_zero: bool = False,
    score_seen: bool = False,
    decimal: str | None = None,
    set: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Predict many outcomes from frozen encoders, and analyze the out-of-fold scores.

    Pass `runs` and `data`, or a table of `features`. A list may also be one comma-separated string.

    Args:
        runs: One or more run directories. The day vectors of several runs are concatenated.
        data: The directory of a dataset.
        outcomes: A file or data frame with the columns `subject`, `outcome`, `time` and `event`.
            Required unless `model` and `out` are given.
        out: A new directory for the fitted model, the scores and a report.
        model: The `out` of an earlier call. Nothing is fitted: that model scores the subjects, and
            with `outcomes` they are an external validation.
        features: A file or data frame with a row for each day, in place of `runs` and `data`.
        labels: A file or data frame with one row of labels for each subject of `features`.
        subject: The column of subject ids in the tables.
        covariates: The labels to adjust for. Defaults to the dataset's covariates, or else the
            labels named for age, sex and BMI. An empty string selects none.
        where: Conditions on the labels, such as `age>=40`. Only matching subjects are used.
        missing: Codes that mean a missing label, as `VALUE` or `COLUMN=VALUE`.
        min_days: The number of days that a subject needs to be used.
        min_events: The number of events that an outcome needs for a score. At least 2.
        horizons: The times of the absolute risks and time-dependent metrics, in the unit of
            `outcomes`. Defaults to round numbers within the follow-up.
        washouts: Initial periods whose events are excluded from extra rows of the analysis.
            Defaults to round numbers within the follow-up.
        by: A label whose subgroups are also scored. Numbers are cut into quartiles.
        leave_out: A label whose groups replace the folds: each is scored by a model of the others.
        keep_zero: Whether an event at time 0 is incident. By default it is prevalent.
        score_seen: Whether to also analyze subjects seen in training. The result is then marked.
        decimal: The decimal separator of the tables, "." or ",", where it is ambiguous.
        set: Hyperparameters of the risk model by name, such as `{"seeds": 2}`.

    Returns:
        A dictionary with the counts `people` and `seen`, and with `includes_seen`, `simulated`,
        `covariates`, `about` and `warnings`. With `outcomes`, `rows` has each metric for each
        outcome and head, with its `value` and the 95% limits `low` and `high`; `calibration` and
        `decision` have the curves, and `axis` the shared risk axis. After a fit, `training` has
        each transformer's best step. `out` is the output directory, if there is one.

    Raises:
        InputError: If the arguments conflict, an input is named like an outcome, no subject can be
            scored, or `model` was fitted on other features.
    """
    if model and (covariates is not None or leave_out or set or parse_name_list(horizons)):
        raise InputError(
            "A saved --model is fixed. Drop --covariates, --horizons, --leave-out and --set."
        )
    if outcomes is None and not (model and out):
        raise InputError(
            "Pass --outcomes. To score subjects who have none, pass --model and --out."
        )
    if by and leave_out:
        raise InputError("--leave-out already scores each of its groups. Drop --by.")
    check_range("--min-events", min_events, 2)
    config = RiskConfig.from_overrides(set)
    horizon_times = _parse_times(horizons, "--horizons")
    washout_times = _parse_times(washouts, "--washouts")
    uses_runs = runs and data and features is None and labels is None
    uses_table = features is not None and not (runs or data)
    if not (uses_runs or uses_table):
        raise InputError("Pass RUN with --data, or --features with any --labels.")

    options = RiskOptions(
        runs=to_path_list(runs) if uses_runs else (),
        data=data,
        features=features,
        labels=labels,
        outcomes=outcomes,
        out=out,
        model=model,
        subject=subject,
        decimal=decimal,
        covariates=covariates,
        where=parse_name_list(where),
        missing=parse_name_list(missing),
        min_days=min_days,
        min_events=min_events,
        horizons=horizon_times,
        washouts=washout_times,
        by=by,
        leave_out=leave_out,
        keep_zero=keep_zero,
        score_seen=score_seen,
        config=config,
    )
    return run_risk_study(options, _write_report)


def _parse_times(value: str | Sequence[float], flag: str) -> list[float]:
    times = pd.to_numeric(pd.Series(parse_name_list(value), dtype=object), errors="coerce")
    if not times.between(0, np.inf, inclusive="neither").all():
        raise InputError(
            f"{flag} takes times above 0, in the outcomes' unit, such as 2,5. Got {value!r}."
        )
    return sorted(map(float, times.unique()))


def _write_report(result: dict[str, Any], path: Path) -> None:
    from wfm_jax.reports.risk_page import write_risk_page  # Matplotlib is slow to import.

    write_risk_page(result, path)
