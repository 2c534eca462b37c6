"""The commands that apply a sensor-language model."""

import argparse

from wfm_jax.cli import flags


def add_commands(add_command: flags.CommandFactory) -> None:
    """Register the language commands through `add_command`."""
    _add_classify_arguments(add_command("classify", "classify segments zero-shot from prompts"))
    _add_retrieve_arguments(
        add_command("retrieve", "match segments with texts; with no text, benchmark retrieval")
    )
    _add_caption_arguments(
        add_command("caption", "generate captions, and verify their claims against the signal")
    )


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="run or export of a language recipe")
    add("inputs", nargs="+", metavar="INPUT", help="dataset, raw file or directory of raw files")
    add("--out", metavar="FILE", help="output table, .csv or .parquet")
    add("--people", choices=["unseen", "validation"], help="subjects to score (default: unseen)")
    flags.add_reader_flags(parser)


def _add_classify_arguments(parser: argparse.ArgumentParser) -> None:
    _add_common_arguments(parser)
    add = parser.add_argument
    add(
        "--prompt",
        action="append",
        metavar="LABEL[=TEXT]",
        help="class label and its prompt (default TEXT: the training captions' wording); "
        "repeatable, and the prompts of one label are averaged",
    )
    add("--prompt-file", metavar="FILE", help="text file with one prompt per line")


def _add_retrieve_arguments(parser: argparse.ArgumentParser) -> None:
    _add_common_arguments(parser)
    add = parser.add_argument
    add("--text", action="append", help="text to match; repeatable")
    add("--text-file", metavar="FILE", help="text file with one text per line")
    add(
        "--per",
        choices=["text", "segment"],
        help="query side: rank segments per text, or texts per segment (default: text)",
    )
    add("--top", type=int, metavar="N", help="matches per query (default: 5)")
    add(
        "--sentences",
        type=int,
        metavar="N",
        help="sentences per caption in the benchmark (default: all)",
    )
    add(
        "--segments",
        type=int,
        metavar="N",
        help="maximum number of segments in the benchmark; 0 for all (default: 2000)",
    )


def _add_caption_arguments(parser: argparse.ArgumentParser) -> None:
    _add_common_arguments(parser)
    add = parser.add_argument
    add(
        "--begin",
        action="append",
        metavar="TEXT",
        help="sentence prefix for the model to complete; repeatable",
    )
    add(
        "--segments",
        type=int,
        metavar="N",
        help="maximum number of captions to verify; 0 for all (default: 1000)",
    )
