"""Tuning of glibc's allocator for training on a CPU. Without glibc these functions do nothing."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

# Parameter numbers of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_MAX_MMAP_THRESHOLD_BYTES = 2**25
_DEFAULT_MMAP_MAX = 65_536
_TRIM_THRESHOLD_BYTES = 2**26
_NEVER_TRIM = -1

_RESTARTED_VARIABLE = "WFM_RESTARTED"  # glibc may remove GLIBC_TUNABLES from the environment.
_RETENTION_LOCK = threading.Lock()


def restart_with_huge_pages() -> None:
    """Replace the `wfm` process with a copy of itself whose allocator uses huge pages.

    XLA maps new scratch memory at every step, and with 4 kB pages the page faults take a third of
    the step. glibc reads the setting only at process start. A notebook or script that calls the
    command in-process is not restarted, nor is a process that already has `GLIBC_TUNABLES`.
    """
    arguments = sys.orig_argv[1:]
    script = os.path.basename(arguments[0]) if arguments else ""
    is_command = arguments[:2] == ["-m", "wfm_jax"] or script == "wfm"
    is_configured = "GLIBC_TUNABLES" in os.environ or _RESTARTED_VARIABLE in os.environ
    if _LIBC and is_command and not is_configured:
        variables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", _RESTARTED_VARIABLE: "1"}
        os.execve(sys.executable, [sys.executable, *arguments], os.environ | variables)


def release_free_memory() -> None:
    """Return the allocator's free pages to the operating system."""
    if _LIBC:
        _LIBC.malloc_trim(0)


@contextmanager
def retain_freed_memory(enabled: bool = True) -> Generator[None]:
    """If `enabled`, reuse freed memory within the block instead of mapping it again at each step.

    The largest allocations are reused only with `MALLOC_ARENA_MAX=1`. Nested calls do nothing.
    """
    if not enabled or not _RETENTION_LOCK.acquire(blocking=False):
        yield
        return
    _configure_malloc(mmap_max=0, trim_threshold=_NEVER_TRIM)
    try:
        yield
    finally:
        _configure_malloc(mmap_max=_DEFAULT_MMAP_MAX, trim_threshold=_TRIM_THRESHOLD_BYTES)
        release_free_memory()
        _RETENTION_LOCK.release()


def _configure_malloc(mmap_max: int, trim_threshold: int) -> None:
    if _LIBC:
        # Any mallopt call turns off the dynamic mmap threshold, so fix it at its maximum.
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD_BYTES)
        _LIBC.mallopt(_M_MMAP_MAX, mmap_max)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, trim_threshold)
