"""The package's logger and progress bars. Both write to stderr, so stdout holds only results.

Messages go to the standard logger `wfm_jax` at level INFO. To silence them, call
`logging.getLogger("wfm_jax").setLevel(logging.WARNING)`.
"""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_FILE_REFRESH_SECONDS = 30


class _TqdmHandler(logging.Handler):
    """Writes records to the current `sys.stderr` without breaking an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("wfm_jax")
logger.addHandler(_TqdmHandler())
logger.propagate = False  # A handler on the root logger would print each message twice.
if logger.level == logging.NOTSET:  # Keep a level that the user set before this import.
    logger.setLevel(logging.INFO)


def make_progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a tqdm bar over `items`, passing `options` to `tqdm`.

    The bar appears only after one second, and refreshes rarely if stderr is not a terminal.
    """
    interval = _TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else _LOG_FILE_REFRESH_SECONDS
    return tqdm(items, delay=1, mininterval=interval, maxinterval=60, leave=False, **options)
