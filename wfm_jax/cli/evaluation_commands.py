"""The commands that evaluate encoders."""

import argparse

from wfm_jax.cli import flags


def add_commands(add_command: flags.CommandFactory) -> None:
    """Register the evaluation commands through `add_command`."""
    _add_probe_arguments(
        add_command("probe", "score frozen encoders and baselines with linear probes")
    )
    _add_finetune_arguments(add_command("finetune", "fine-tune a run's encoder on labels"))
    _add_impute_arguments(
        add_command("impute", "score a run's imputation of masked values, or fill a table's gaps")
    )
    _add_risk_arguments(
        add_command("risk", "fit and score a multi-outcome survival model on frozen encoders")
    )


def _add_target_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--target",
        action="append",
        required=True,
        metavar="COLUMN",
        help="label to predict; repeatable",
    )
    add(
        "--classes",
        action="append",
        metavar="COLUMN",
        help="treat this numeric label as categorical; repeatable",
    )
    _add_missing_label_flag(parser)


def _add_missing_label_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--missing",
        action="append",
        metavar="[COLUMN=]VALUE",
        help="sentinel for a missing label, in COLUMN or in all columns; repeatable",
    )


def _add_feature_source_arguments(parser: argparse.ArgumentParser, row_description: str) -> None:
    """Add the arguments that select features and subjects, for `probe` and `risk`."""
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        default=(),
        metavar="RUN",
        help="run directory; the embeddings of several runs are concatenated",
    )
    add("--data", metavar="DATASET", help="dataset to embed, with its labels")
    add(
        "--features",
        metavar="TABLE",
        help=f"precomputed features, instead of RUN and --data; {row_description}",
    )
    add("--labels", metavar="TABLE", help="table of labels for --features")
    add("--subject", metavar="COLUMN", help="subject id column of the input tables")
    add(
        "--where",
        action="append",
        metavar="COLUMN=VALUE",
        help="keep only the subjects whose labels match; also !=, <, <=, > and >=; repeatable",
    )
    add(
        "--score-seen",
        action="store_true",
        help="also score the subjects seen in training, which biases scores optimistically",
    )
    flags.add_covariates_flag(parser)
    flags.add_decimal_flag(parser)


def _add_probe_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_target_flags(parser)
    _add_feature_source_arguments(parser, "a subject column and numeric columns")
    add(
        "--by",
        action="append",
        metavar="COLUMN",
        help="also score each subgroup of this label; repeatable",
    )
    add(
        "--per",
        choices=["subject", "segment", "patch"],
        help="unit of prediction (default: subject, unless a label varies over time)",
    )
    add(
        "--repeats",
        type=int,
        metavar="N",
        help="average the scores over N random assignments of subjects to folds",
    )
    add(
        "--protocol",
        choices=["papagei"],
        help="use the probe of the PaPaGei paper, which scores fold 0",
    )
    add(
        "--components",
        type=int,
        metavar="N",
        help="reduce the features to N principal components before the linear head",
    )
    add(
        "--shots",
        metavar="5,10,20",
        help="also fit few-shot heads, on this many subjects (per class, for a categorical label)",
    )
    add(
        "--without",
        action="append",
        metavar="CHANNEL|0-6|each",
        help="also score with a channel, a range of hours, or each channel removed; repeatable",
    )
    add("--report", metavar="FILE.html", help="write an HTML report to this file")
    flags.add_multihost_flags(parser)


def _add_finetune_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="pretrained run directory")
    add("--data", required=True, metavar="DATASET", help="dataset with the target labels")
    _add_target_flags(parser)
    add("--out", required=True, metavar="RUN2", help="directory of the fine-tuned run")
    add(
        "--holdout",
        type=int,
        metavar="FOLD",
        help="fold to hold out and score (default: the pretrained run's)",
    )
    flags.add_set_flag(parser)
    flags.add_multihost_flags(parser)


def _add_impute_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="run trained with objective=masked")
    add("--data", metavar="DATASET", help="dataset to score on")
    add(
        "--tasks",
        metavar="A,B",
        help="tasks to score, such as random, interpolation, extrapolation, sensor or openmhc",
    )
    add(
        "--gaps",
        metavar="10,60",
        help="gap lengths, in minutes or with a unit, such as 6h (default: 10,30,60,120)",
    )
    add(
        "--drop",
        metavar="0.25,0.5",
        help="also score with these fractions of the observed context removed",
    )
    add(
        "--people",
        choices=["unseen", "validation"],
        help="subjects to score (default: unseen)",
    )
    add(
        "--draws",
        type=int,
        metavar="N",
        help="gaps to sample per segment and task (default: enough for 1000 gaps, at most 8)",
    )
    add(
        "--segments",
        type=int,
        metavar="N",
        help="maximum number of segments to score; 0 for all (default: 2000)",
    )
    add("--seed", type=int, help="random seed of the gaps (default: 0)")
    add("--fill", metavar="TABLE", help="instead of scoring, impute this table's missing values")
    add("--out", metavar="FILE.csv|.parquet", help="output table of --fill")
    flags.add_reader_flags(parser)


def _add_risk_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_feature_source_arguments(parser, "one row per subject and day")
    add(
        "--outcomes",
        metavar="TABLE",
        help="table with the columns subject, outcome, time and event",
    )
    add("--out", metavar="DIR", help="output directory for the model, scores and report")
    add(
        "--model",
        metavar="DIR",
        help="score with the model in an earlier --out directory, instead of fitting one",
    )
    _add_missing_label_flag(parser)
    add(
        "--min-days",
        type=int,
        metavar="N",
        help="exclude subjects with fewer than N recorded days (default: 1)",
    )
    add(
        "--min-events",
        type=int,
        metavar="N",
        help="minimum number of events for an outcome to be scored (default: 10)",
    )
    add(
        "--horizons",
        metavar="5,10",
        help="prediction horizons, in the time unit of --outcomes (default: from the follow-up)",
    )
    add(
        "--washouts",
        metavar="1,3",
        help="also score without the events in these initial periods of follow-up, in the time "
        "unit of --outcomes (default: from the follow-up)",
    )
    add("--by", metavar="COLUMN", help="also score each subgroup of this label")
    add(
        "--leave-out",
        metavar="COLUMN",
        help="leave-one-group-out validation: score each group with a model fitted on the others",
    )
    add(
        "--keep-zero",
        action="store_true",
        help="count an event at time 0 as incident instead of prevalent",
    )
    flags.add_set_flag(parser, "a hyperparameter of the risk model")
