"""The entry point of `wfm`: parse the arguments, call the API function and print its result."""

import gc
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import wfm_jax
from wfm_jax.cli.arguments import make_parser
from wfm_jax.core.allocator import restart_with_huge_pages
from wfm_jax.core.errors import PARTIAL_EXIT_STATUS, InputError, PreemptedError, WfmError

_FUNCTION_NAMES = {"recipes": "list_recipes", "import": "import_weights"}
_TRAINING_COMMANDS = ("pretrain", "finetune", "study", "demo")
_MULTIHOST_OPTIONS = ("coordinator", "processes", "process", "cluster")
_GC_THRESHOLD = 100_000
_SIGINT_EXIT_STATUS = 130
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def launch() -> int:
    """Tune a new process's allocator and garbage collector, and return the status of `main`."""
    if len(sys.argv) > 1 and sys.argv[1] in _TRAINING_COMMANDS:
        restart_with_huge_pages()
    # Imports and tracing allocate millions of long-lived objects. At the default threshold, garbage
    # collection takes a fifth of a short command's time.
    gc.set_threshold(_GC_THRESHOLD)
    exit_status = main()
    gc.freeze()  # skips a final traversal of those objects at shutdown
    return exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    options = vars(make_parser().parse_args(argv))
    multihost_options = {name: options.pop(name) for name in _MULTIHOST_OPTIONS if name in options}
    if not multihost_options:
        return _run_command(options, multihost_options)

    # Collective libraries log to file descriptor 1. Redirect it, so that stdout has only results.
    sys.stdout = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "w")
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
    try:
        exit_status = _run_command(options, multihost_options)
    except Exception:
        traceback.print_exc()
        exit_status = 1
    sys.stdout.flush()
    if exit_status not in (0, PreemptedError.exit_status):
        os._exit(exit_status)  # a normal exit would block at the distributed shutdown barrier
    return exit_status


def _run_command(options: dict[str, Any], multihost_options: dict[str, Any]) -> int:
    command = options.pop("command")
    as_json = options.pop("json", False) or command == "jobset"
    try:
        if multihost_options:
            wfm_jax.connect(**multihost_options)
        function = getattr(wfm_jax, _FUNCTION_NAMES.get(command, command))
        result = function(**options)
    except (WfmError, OSError) as error:
        print(f"wfm {command}: {error}", file=sys.stderr, flush=True)
        return error.exit_status if isinstance(error, WfmError) else InputError.exit_status
    except KeyboardInterrupt:
        return _SIGINT_EXIT_STATUS

    from wfm_jax.cli import output  # imported here, so that --help does not import pandas

    text = output.format_json(result) if as_json else output.format_text(command, result)
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has exited: discard the rest
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return PARTIAL_EXIT_STATUS if result.get("unreadable") else 0
