"""The commands that create and describe datasets."""

import argparse

from wfm_jax.cli import flags


def add_commands(add_command: flags.CommandFactory) -> None:
    """Register the data commands through `add_command`."""
    _add_simulate_arguments(add_command("simulate", "write a simulated dataset with labels"))
    _add_ingest_arguments(add_command("ingest", "convert raw files and directories to a dataset"))
    _add_label_arguments(add_command("label", "attach a table of labels to a dataset"))
    _add_outcomes_arguments(
        add_command("outcomes", "build a time-to-event table from dated diagnoses")
    )
    _add_mix_arguments(add_command("mix", "define a weighted mixture of datasets for pretraining"))
    _add_tfds_arguments(add_command("tfds", "prepare a public dataset as a TFDS dataset"))
    _add_inspect_arguments(
        add_command("inspect", "describe a raw file, or a dataset, run or other output directory")
    )


def _add_simulate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--for", dest="recipe", required=True, help="recipe whose input signal to simulate")
    add("--subjects", type=int, required=True, metavar="N", help="number of subjects")
    add("--out", required=True, metavar="DATASET", help="output directory, new or empty")
    add("--days", type=int, metavar="N", help="days per subject (default: 7, or 3 for waveforms)")
    add(
        "--segments",
        type=int,
        metavar="N",
        help="waveform segments per subject (default: 12, or 9 for long acceleration segments)",
    )
    add(
        "--channels",
        type=int,
        metavar="N",
        help="number of channels (default: 4, or 1 for waveforms)",
    )
    add(
        "--missing",
        type=float,
        metavar="FRACTION",
        help="fraction of missing samples (default: 0.3, or 0 for waveforms)",
    )
    add("--seed", type=int, help="random seed (default: 0)")
    add(
        "--activities",
        action="store_true",
        help="add workouts, and log them and sleep as events (the default for sensorlm)",
    )
    add(
        "--group-bias",
        type=float,
        metavar="SIZE",
        help="size of a sensor error in one subgroup, such as 5 (default: 0)",
    )
    flags.add_set_flag(parser)


def _add_ingest_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="file, directory to search recursively, or tfds:NAME",
    )
    add(
        "--for",
        dest="recipe",
        required=True,
        metavar="RECIPE|RUN",
        help="recipe or run whose preprocessing to apply",
    )
    add("--out", metavar="DATASET", help="output directory, new or empty")
    add("--spec", metavar="FILE.toml", help="ingest spec: the file flags for each file pattern")
    add("--dry-run", action="store_true", help="print the inferred spec and write nothing")
    add(
        "--part",
        metavar="I/N",
        help="read shard I of N of the files; the last shard to finish writes the dataset",
    )
    add("--labels", metavar="TABLE", help="table of labels, with a subject column")
    add(
        "--split",
        metavar="TABLE",
        help="table with the columns subject and fold (default: folds from a hash of the id)",
    )
    flags.add_covariates_flag(parser)
    flags.add_set_flag(parser)
    flags.add_reader_flags(parser)


def _add_label_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", help="dataset directory")
    parser.add_argument("table", help="table of labels, with a subject column")
    flags.add_covariates_flag(parser)
    flags.add_reader_flags(parser, labels_only=True)


def _add_outcomes_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("diagnoses", help="table with the columns subject, code and date")
    add("--mapping", required=True, metavar="TABLE", help="table with the columns code and outcome")
    add(
        "--people",
        required=True,
        metavar="TABLE",
        help="follow-up table with the columns subject, wear_date, death_date and censor_date",
    )
    add(
        "--data",
        metavar="DATASET",
        help="keep only this dataset's subjects, and take missing wear dates from it",
    )
    add("--out", required=True, metavar="FILE.parquet|.csv", help="output table")
    add("--censor", metavar="DATE", help="date on which follow-up ends for all subjects")
    add(
        "--min-prevalence",
        type=float,
        metavar="FRACTION",
        help="minimum fraction of incident cases among the subjects at risk (default: 0.003)",
    )
    add(
        "--lag",
        type=int,
        metavar="DAYS",
        help="count a diagnosis within DAYS after the wear date as prevalent (default: 0)",
    )
    add(
        "--date-order",
        choices=flags.DATE_ORDERS,
        help="order of ambiguous dates such as 01/02/2024",
    )
    column_flags = {
        "--subject": "subject id column; A,B if the tables name it differently",
        "--code": "diagnosis code column; A,B if the tables name it differently",
        "--date": "date column of the diagnoses table",
        "--outcome": "outcome column of --mapping",
        "--wear-column": "column of --people with the last date of wear",
        "--death-column": "column of --people with the date of death",
        "--censor-column": "column of --people with the censoring date",
    }
    for flag, description in column_flags.items():
        add(flag, metavar="COLUMN", help=description)


def _add_mix_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("datasets", nargs="+", metavar="DATASET", help="dataset directory")
    add("--weights", metavar="3,1", help="sampling weight of each dataset (default: its size)")
    add("--out", required=True, metavar="MIXTURE", help="output directory")


def _add_tfds_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", help="name of the dataset builder, such as nhanes")
    add("--manual-dir", required=True, metavar="DIR", help="directory with the publisher's files")
    add(
        "--data-dir",
        metavar="DIR",
        help="TFDS data directory (default: $TFDS_DATA_DIR or ~/tensorflow_datasets)",
    )


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="raw file, or a directory that wfm wrote")
    parser.add_argument(
        "--plot",
        nargs="?",
        const=True,
        metavar="FILE",
        help="plot a raw file's signals and gaps to FILE (default: the raw file's name plus .png)",
    )
    flags.add_reader_flags(parser)
