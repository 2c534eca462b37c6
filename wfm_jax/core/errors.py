"""Exceptions that the command line reports as a message and an exit status."""

import difflib
from collections.abc import Iterable

PARTIAL_EXIT_STATUS = 3
"""Exit status of a command that wrote its output but skipped, and listed, unreadable files."""

_MAX_LISTED_CHOICES = 30


class WfmError(Exception):
    """Base class of the errors that the command line prints without a traceback."""

    exit_status = 1


class InputError(WfmError, ValueError):
    """Invalid input. The message names the file or parameter, the cause and the remedy."""

    exit_status = 2


class AmbiguousInputError(InputError):
    """Input with two valid interpretations. Unlike a corrupt file, it aborts a whole ingest."""


class MissingDependencyError(InputError):
    """An optional library is not installed."""


class DivergenceError(WfmError):
    """The loss or its gradient is NaN or infinite."""


class PreemptedError(WfmError):
    """A signal stopped the run after a checkpoint was saved."""

    exit_status = 75  # EX_TEMPFAIL: the caller should retry.


def make_unknown_name_error(
    kind: str, name: str, choices: Iterable[str], context: str = ""
) -> InputError:
    """Build the error for a name that is not among the valid choices.

    Args:
        kind: What the name refers to, such as `channel` or `config key`.
        name: The invalid name.
        choices: The valid names.
        context: Prefix of the message, usually the path of the file that was searched.

    Returns:
        An error that suggests the closest choice, or lists the choices if none is close.
    """
    choices = list(choices)
    if closest := difflib.get_close_matches(name, choices, n=1):
        hint = f"Did you mean '{closest[0]}'?"
    else:
        hint = f"Choose from: {format_list(choices, _MAX_LISTED_CHOICES)}."
    prefix = f"{context}: " if context else ""
    return InputError(f"{prefix}no {kind} '{name}'. {hint}")


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Return the first `max_count` of `items` joined by commas, with a count of the rest."""
    texts = [str(item) for item in items]
    listed = ", ".join(texts[:max_count])
    if len(texts) > max_count:
        return f"{listed} and {len(texts) - max_count} more"
    return listed
