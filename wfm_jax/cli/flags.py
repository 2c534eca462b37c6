"""Argument types, and the flags that several commands share."""

import argparse
from collections.abc import Callable
from typing import Any

type CommandFactory = Callable[[str, str], argparse.ArgumentParser]
"""Registers a command by its name and summary, and returns its subparser."""

DATE_ORDERS = ("day-first", "month-first")


def parse_key_value(text: str) -> tuple[str, str]:
    """Split `text` of the form `KEY=VALUE` into its stripped key and value."""
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got '{text}'")
    return key.strip(), value.strip()


def parse_named_numbers(text: str) -> dict[str, float]:
    """Parse `text` of the form `NAME=NUMBER,...` into a dictionary."""
    try:
        return {key: float(value) for key, value in map(parse_key_value, text.split(","))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBER,..., got '{text}'") from None


class MergeAction(argparse.Action):
    """Merges the occurrences of a repeatable flag into one dictionary."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        """Add `values`, a dictionary or a key-value pair, to the flag's entry in `namespace`."""
        entries = values if isinstance(values, dict) else dict([values])
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | entries)


def add_set_flag(parser: argparse.ArgumentParser, target: str = "a config key") -> None:
    """Add `--set` to `parser`. `target` says in the help text what the flag overrides."""
    parser.add_argument(
        "--set",
        type=parse_key_value,
        action=MergeAction,
        metavar="KEY=VALUE",
        help=f"override {target}; repeatable",
    )


def add_decimal_flag(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    """Add `--decimal` to `parser`."""
    parser.add_argument(
        "--decimal",
        choices=".,",
        metavar="SEPARATOR",
        help="decimal separator, . or , for tables in which 1,234 is ambiguous",
    )


def add_covariates_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--covariates` to `parser`."""
    parser.add_argument(
        "--covariates",
        metavar="A,B",
        help="label columns of the demographic baseline (default: age, sex and bmi)",
    )


def add_multihost_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `wfm_jax.connect` to `parser`."""
    add = parser.add_argument_group("multi-host execution").add_argument
    add("--coordinator", metavar="HOST:PORT", help="address of process 0")
    add("--processes", type=int, metavar="N", help="total number of processes")
    add("--process", type=int, metavar="I", help="index of this process, from 0")
    add(
        "--cluster",
        action="store_true",
        help="detect the processes from Slurm, Kubernetes or a TPU pod, instead of --coordinator",
    )


def add_reader_flags(parser: argparse.ArgumentParser, labels_only: bool = False) -> None:
    """Add the `ReadOptions` flags to `parser`; with `labels_only`, those of a label table."""
    group = parser.add_argument_group("reading files")
    add = group.add_argument
    add(
        "--subject",
        metavar="COLUMN",
        help="subject id column (default: a column such as `subject`, or else the file's stem)",
    )
    add(
        "--time",
        metavar="COLUMN",
        help="column of dates, Unix times or elapsed times; or two columns, as DATE,HOUR",
    )
    add(
        "--time-unit",
        choices=["s", "ms", "us", "ns", "min", "h", "days"],
        help="unit of a numeric time column (default: inferred)",
    )
    add(
        "--timezone",
        metavar="ZONE",
        help="time zone to convert UTC and device timestamps to, such as Europe/London",
    )
    add("--date-order", choices=DATE_ORDERS, help="order of ambiguous dates such as 01/02/2024")
    add_decimal_flag(group)
    add("--names", metavar="A,B", help="column names of a file that has no header")
    add(
        "--missing",
        action="append",
        metavar="[NAME=]VALUE",
        help="sentinel for a missing value, in column NAME or in all columns; repeatable",
    )
    add(
        "--where",
        action="append",
        metavar="COLUMN=VALUE",
        help="keep only the rows that match; also !=, <, <=, > and >=; repeatable",
    )
    add(
        "--label-columns",
        action="append",
        metavar="A,B",
        help="columns to read as labels; repeatable",
    )
    if labels_only:
        return
    add(
        "--subject-from",
        metavar="REGEX",
        help="take the subject id from the file path: the last group that REGEX matches",
    )
    add(
        "--rate",
        metavar="HZ",
        help="sample rate of a file with no time column; 1/60 for one sample per minute",
    )
    add(
        "--channels",
        action="append",
        metavar="A,NAME=B",
        help="channels to read, where NAME=B renames B (default: the recipe's signal, or all)",
    )
    add(
        "--units",
        action="append",
        metavar="[NAME=]UNIT",
        help="unit of channel NAME, or of every channel whose file states none; repeatable",
    )
    add("--metric", metavar="COLUMN", help="column of a long table that names each row's channel")
    add("--value", metavar="COLUMN", help="column of a long table that holds each row's value")
    add("--observed", metavar="COLUMN", help="Boolean column, true where the device was worn")
    add(
        "--zero-minutes",
        metavar="N",
        help="treat N consecutive minutes of zeros in all channels as non-wear",
    )
    add(
        "--sum",
        action="append",
        metavar="A,B",
        help="count channels, summed instead of averaged; or `none` (default: inferred from names)",
    )
    add(
        "--repeats",
        choices=["combine"],
        help="aggregate rows that have the same timestamp and different values",
    )
    add("--reader", metavar="FILE.py:NAME", help="custom reader function")
