"""Turn SIGTERM and Ctrl-C into a request to save a checkpoint and stop."""

import signal
import threading
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

STOP_REQUESTED = threading.Event()
"""If it is set too late for a run that then finishes, it stays set and stops the next run."""


@contextmanager
def handle_preemption_signals() -> Generator[None]:
    """Within the block, a signal sets `STOP_REQUESTED`. A second Ctrl-C interrupts at once."""
    previous_handlers: dict[int, Any] = {}

    def request_stop(signal_number: int, frame: Any) -> None:
        STOP_REQUESTED.set()
        if signal_number == signal.SIGINT:
            signal.signal(signal_number, previous_handlers[signal_number])

    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handlers[signal_number] = signal.signal(signal_number, request_stop)
    try:
        yield
    except BaseException:
        STOP_REQUESTED.clear()
        raise
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
