"""Markdown formatting shared by the reference pages."""

import textwrap
from collections.abc import Iterable, Sequence

LINE_WIDTH = 100


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, or an empty string if there are no `rows`."""
    body = [_format_row(row) for row in rows]
    if not body:
        return ""
    return "\n".join([_format_row(header), "|" + "---|" * len(header), *body])


def format_bullet(text: str) -> str:
    """Return `text` as a list item that is wrapped to `LINE_WIDTH`."""
    return textwrap.fill(f"- {text}", LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def format_call(prefix: str, parts: Sequence[str]) -> str:
    """Return a code block of `prefix` and the space-separated `parts`, wrapped between parts."""
    lines = [prefix]
    for part in parts:
        if len(lines[-1] + part) > LINE_WIDTH:
            lines.append("    ")
        lines[-1] += part + " "
    text = "\n".join(line.rstrip() for line in lines)
    return f"```text\n{text}\n```"


def _format_row(cells: Sequence[str]) -> str:
    escaped_cells = [" ".join(cell.split()).replace("|", r"\|") for cell in cells]
    return "| " + " | ".join(escaped_cells) + " |"
