"""The commands that train, apply, export and import encoders."""

import argparse

from wfm_jax.cli import flags


def add_commands(add_command: flags.CommandFactory) -> None:
    """Register the model commands through `add_command`."""
    _add_pretrain_arguments(add_command("pretrain", "train a recipe, or resume its run"))
    _add_embed_arguments(add_command("embed", "compute embeddings of datasets or raw files"))
    _add_export_arguments(
        add_command("export", "write a run's encoder as safetensors, with a model card")
    )
    _add_import_arguments(add_command("import", "convert PaPaGei's published weights to a run"))


def _add_pretrain_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", help="recipe name or config file")
    add("--data", required=True, metavar="DATASET", help="training dataset or mixture")
    add("--out", required=True, metavar="RUN", help="run directory; an existing run is resumed")
    add(
        "--holdout",
        metavar="FOLD|each",
        help="fold to hold out: -1 for none, or `each` for one run per fold (default: 0)",
    )
    add(
        "--branch-from",
        metavar="RUN",
        help="start from this run's last checkpoint before its learning-rate cooldown",
    )
    add(
        "--probe",
        action="append",
        metavar="COLUMN",
        help="label to score with a linear probe at each evaluation; repeatable",
    )
    add("--profile", action="store_true", help="write a trace of steps 6 to 10 to RUN/profile")
    flags.add_multihost_flags(parser)
    flags.add_set_flag(parser)


def _add_embed_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="run directory")
    add("inputs", nargs="+", metavar="INPUT", help="dataset, raw file or directory of raw files")
    add("--out", required=True, metavar="FILE.parquet", help="output table")
    add(
        "--per",
        choices=["segment", "subject", "patch"],
        help="what each output row embeds (default: segment)",
    )
    flags.add_multihost_flags(parser)
    flags.add_reader_flags(parser)


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="run directory")
    parser.add_argument("--out", required=True, metavar="DIR", help="output directory")


def _add_import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="FILE.pt", help="PaPaGei checkpoint")
    parser.add_argument("--out", required=True, metavar="RUN", help="run directory to create")
