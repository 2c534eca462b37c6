"""The `wfm` parser. Each flag becomes the keyword of the same name in the command's function."""

import argparse

from wfm_jax import __version__
from wfm_jax.cli import (
    data_commands,
    evaluation_commands,
    model_commands,
    study_commands,
    text_commands,
)

_COMMAND_GROUPS = (
    data_commands,
    model_commands,
    evaluation_commands,
    text_commands,
    study_commands,
)


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of `wfm`, with one subparser per command."""
    parser = argparse.ArgumentParser(
        "wfm", description="Scaling studies of wearable foundation models."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        # SUPPRESS omits absent flags from the namespace, so the API function's defaults apply.
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        subparser.add_argument(
            "--json", action="store_true", help="print the result as one JSON object"
        )
        return subparser

    demo = add_command("demo", "simulate a cohort, run a small study on it and write its report")
    demo.add_argument("--out", metavar="DIR", help="output directory (default: wfm-demo)")
    add_command("recipes", "list the recipes and how each differs from its source paper")
    for group in _COMMAND_GROUPS:
        group.add_commands(add_command)
    return parser
