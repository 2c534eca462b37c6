"""The command reference, from the argument parser.

argparse has no public way to list a parser's arguments, so this reads its private attributes.
"""

import argparse

from tools.references.markdown import format_call, format_table
from wfm_jax.cli.arguments import make_parser

_COMMON_FLAGS = {"--help", "--json"}
"""Every command has these, so the page's introduction describes them."""
_DEFAULT_GROUP_COUNT = 2
"""argparse's own groups, the positional arguments and the options, precede the named ones."""


def get_command_parsers() -> dict[str, argparse.ArgumentParser]:
    """Return the parser of each command, in the order of `wfm --help`."""
    (subparsers,) = (
        action
        for action in make_parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    return subparsers.choices


def render_command_reference() -> list[str]:
    """Return the Markdown blocks of docs/commands.md."""
    parsers = get_command_parsers()
    index_rows = [
        (f"[`wfm {name}`](#wfm-{name})", _format_sentence(parser.description))
        for name, parser in parsers.items()
    ]
    blocks = [format_table(("command", "purpose"), index_rows)]
    shared_tables = _find_shared_tables(parsers)
    for name, parser in parsers.items():
        blocks += _render_command(name, parser, shared_tables)
    for title, table in shared_tables.items():
        blocks += [f"## Options for {title}", table]
    return blocks


def _find_shared_tables(parsers: dict[str, argparse.ArgumentParser]) -> dict[str, str]:
    """Return the most common table of each named argument group, by the group's title."""
    tables_by_title: dict[str, list[str]] = {}
    for parser in parsers.values():
        for group in parser._action_groups[_DEFAULT_GROUP_COUNT:]:
            table = _format_arguments(group._group_actions)
            tables_by_title.setdefault(str(group.title), []).append(table)
    return {title: max(tables, key=tables.count) for title, tables in tables_by_title.items()}


def _render_command(
    name: str, parser: argparse.ArgumentParser, shared_tables: dict[str, str]
) -> list[str]:
    """Return the section of one command. It links to `shared_tables` instead of repeating them."""
    actions = []
    links = []
    for group in parser._action_groups:
        title = str(group.title)
        if _format_arguments(group._group_actions) == shared_tables.get(title):
            anchor = f"options-for-{title}".replace(" ", "-")
            links.append(f"It also accepts the [options for {title}](#{anchor}).")
        else:
            actions += group._group_actions
    required = [action for action in actions if action.required or not action.option_strings]
    usage = format_call(f"wfm {name} ", [*map(_format_syntax, required), "[OPTIONS]"])
    description = _format_sentence(parser.description)
    return [f"## wfm {name}", description, usage, _format_arguments(actions), *links]


def _format_arguments(actions: list[argparse.Action]) -> str:
    rows = [
        (f"`{_format_syntax(action)}`", _format_sentence(action.help))
        for action in actions
        if _COMMON_FLAGS.isdisjoint(action.option_strings)
    ]
    return format_table(("argument", "meaning"), rows)


def _format_syntax(action: argparse.Action) -> str:
    """Return how `action` is written on the command line, such as `--per {segment,subject}`."""
    if action.metavar:
        value = str(action.metavar)
    elif action.choices:
        value = "{" + ",".join(action.choices) + "}"
    else:
        value = action.dest.upper()
    value_by_nargs = {0: "", "?": f"[{value}]", "+": f"{value}...", "*": f"[{value}...]"}
    words = [*action.option_strings[-1:], value_by_nargs.get(action.nargs, value)]
    return " ".join(words).strip()


def _format_sentence(help_text: str | None) -> str:
    """Return argparse's `help_text`, which is a lowercase phrase, as a sentence."""
    if not help_text:
        return ""
    text = help_text.replace("%%", "%").removesuffix(".")
    return f"{text[0].upper()}{text[1:]}."
