"""Calling a function in a new interpreter, for work that must configure JAX before it starts."""

import sys
from collections.abc import Callable
from typing import Any

from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from wfm_jax.core.errors import WfmError

# Lets the worker exit by itself if the parent is killed.
_IDLE_TIMEOUT_SECONDS = 10


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function(*arguments)` in a new process, which exits before this function returns.

    Unlike `multiprocessing`, loky does not import the caller's script again, so the script needs no
    `__main__` guard. What `function` prints goes to stderr, and what it raises is raised here.

    Args:
        function: A picklable function.
        *arguments: Its picklable arguments.

    Returns:
        The result of the call.

    Raises:
        WfmError: If the process crashes or is killed, as when it runs out of memory.
    """
    executor = ProcessPoolExecutor(1, timeout=_IDLE_TIMEOUT_SECONDS, initializer=_redirect_stdout)
    future = executor.submit(function, *arguments)
    try:
        return future.result()
    except BrokenProcessPool as error:
        name = getattr(function, "__name__", function)
        raise WfmError(f"The subprocess that ran {name} failed: {error}") from error
    finally:
        # The call is still running after a KeyboardInterrupt that reached only this process.
        executor.shutdown(kill_workers=not future.done())


def _redirect_stdout() -> None:
    sys.stdout = sys.stderr
