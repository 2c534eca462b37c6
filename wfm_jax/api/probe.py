"""`wfm probe`: linear probes on frozen encoders."""

from collections.abc import Sequence
from typing import Any

import jax

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.evaluation.probe.cross_validation import ProbeConfig
from wfm_jax.evaluation.probe.run import ProbeOptions, probe_runs, probe_tables
from wfm_jax.inference.embedder import ROW_LEVELS
from wfm_jax.readers.input_paths import to_path_list

_MAX_REPEATS = 100


def probe(
    runs: PathLike | Sequence[PathLike] = (),
    data: PathLike | None = None,
    target: str | Sequence[str] = (),
    by: str | Sequence[str] = (),
    features: Any = None,
    labels: Any = None,
    subject: str | None = None,
    where: str | Sequence[str] = (),
    covariates: str | Sequence[str] | None = None,
    per: str | None = None,
    components: int = 0,
    shots: Sequence[int] | str = (),
    without: str | Sequence[str] = (),
    score_seen: bool = False,
    report: PathLike | None = None,
    decimal: str | None = None,
    classes: str | Sequence[str] = (),
    missing: str | Sequence[str] = (),
    repeats: int = 0,
    protocol: str | None = None,
) -> dict[str, Any]:
    """Score frozen encoders with linear heads, beside baselines, on subjects they never saw.

    Pass `runs` and `data`, or tables of `features` and `labels`. A list of names may also be one
    comma-separated string.

    Args:
        runs: One or more run directories. The embeddings of several runs are concatenated.
        data: The directory of a labeled dataset.
        target: The labels to predict. Text, or two distinct numbers, is classified. Other numbers
            are regressed.
        by: Labels whose subgroups are also scored. Numbers are cut into quartiles.
        features: A file or data frame of any model's features, in place of `runs` and `data`.
        labels: A file or data frame with one row of labels for each subject of `features`.
        subject: The column of subject ids in `labels`, and in `features` if it has that column.
        where: Conditions on the labels, such as `age>=40`. Only matching rows are used.
        covariates: The labels of the demographic baselines. Defaults to the dataset's covariates,
            or else the labels named for age, sex and BMI.
        per: Whether a row is a "subject", a "segment" or a "patch". Defaults to "subject". If a
            label in use changes over time, it is "segment", or "patch" if that covers no segment.
        components: The number of principal components to keep before the head. 0 keeps all.
        shots: Numbers of training subjects, per class for classification, to also fit heads on.
        without: Ablations to also score: a channel, a range of hours such as `22-6`, or `each`
            for every channel and every quarter of a segment. Needs `runs`.
        score_seen: Whether to also score subjects seen in pretraining. The result is then marked.
        report: The path of an HTML report to write.
        decimal: The decimal separator of the tables, "." or ",", where it is ambiguous.
        classes: Numeric labels to treat as classes.
        missing: Codes that mean a missing label, as `VALUE` or `COLUMN=VALUE`.
        repeats: The number of new fold assignments to average over, up to 100. 0 uses the
            subjects' own folds.
        protocol: "papagei" for the protocol of that paper, which scores only fold 0.

    Returns:
        A dictionary. `rows` has a row for each target, feature set and metric, with its `value`,
        the 95% limits `low` and `high`, and for a baseline the paired `difference` of the model
        minus it. `subgroups` and `gaps` have the rows for `by`, `few_shot` those for `shots`, and
        `robustness` those for `without`. `seen` counts the subjects seen in pretraining. The other
        keys are `includes_seen`, `simulated`, `covariates`, `per`, `repeats`, `protocol` and
        `warnings`.

    Raises:
        InputError: If the arguments conflict, an input leaks a target, or no target can be scored.
    """
    if per not in (None, *ROW_LEVELS):
        raise make_unknown_name_error("--per", str(per), ROW_LEVELS)
    if not parse_name_list(target):
        raise InputError("Name a --target.")
    shot_counts = _parse_shots(shots)
    options = ProbeOptions(
        target=target,
        by=by,
        covariates=covariates,
        where=parse_name_list(where),
        classes=parse_name_list(classes),
        missing=parse_name_list(missing),
        per=per,
        shots=shot_counts,
        without=parse_name_list(without),
        score_seen=score_seen,
        config=_make_probe_config(protocol, components, repeats, shot_counts),
    )

    if runs and data and features is None:
        if labels is not None:
            raise InputError(
                "--labels applies only to --features. Attach labels to a dataset with `wfm label`."
            )
        result = probe_runs(to_path_list(runs), data, options)
    elif features is not None and labels is not None and not (runs or data or without):
        result = probe_tables(features, labels, options, subject, decimal)
    else:
        note = " --without needs a run." if without else ""
        raise InputError(f"Pass RUN with --data, or --features with --labels.{note}")

    if report is not None and jax.process_index() == 0:
        from wfm_jax.reports.probe_page import write_probe_page  # Matplotlib is slow to import.

        write_probe_page(result, to_path(report))
    return result


def _parse_shots(shots: Sequence[int] | str) -> list[int]:
    entries = parse_name_list(shots)
    for entry in entries:
        if not entry.isdigit() or int(entry) == 0:
            raise InputError(f"--shots takes positive integers, such as 5,10,20, not '{entry}'.")
    return [int(entry) for entry in entries]


def _make_probe_config(
    protocol: str | None, components: int, repeats: int, shot_counts: list[int]
) -> ProbeConfig:
    check_range("--components", components, 0)
    check_range("--repeats", repeats, 0, _MAX_REPEATS)
    if protocol not in (None, "papagei"):
        raise make_unknown_name_error("--protocol", str(protocol), ["papagei"])
    if protocol and (components or repeats or shot_counts):
        raise InputError("--protocol papagei is fixed. Drop --components, --repeats and --shots.")
    return ProbeConfig(components=components, repeats=repeats, papagei=bool(protocol))
