"""Exclusive access to an output directory: a file lock on disk, and a lease in a bucket."""

import functools
import os
import threading
import time
import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import filelock

from wfm_jax.core.errors import InputError
from wfm_jax.core.manifests import has_manifest, write_manifest
from wfm_jax.core.paths import PARTIAL_SUFFIX, Path, is_remote

HEARTBEAT_SECONDS = 5.0
_MAX_MISSED_HEARTBEATS = 4
_LOCK_FILE_NAME = ".lock"


class LockHeldError(Exception):
    """Another live process holds the lease."""


def check_output_directory(output_directory: Path, manifest_kind: str | None = None) -> None:
    """Raise InputError unless `output_directory` is absent, empty or of kind `manifest_kind`."""
    if not output_directory.exists():
        return
    if manifest_kind and has_manifest(output_directory, manifest_kind):
        return
    # A process that is killed before its first manifest write leaves these behind.
    ignored_names = {_LOCK_FILE_NAME, f"{manifest_kind}.json{PARTIAL_SUFFIX}"}
    if not output_directory.is_dir() or any(
        child.name not in ignored_names for child in output_directory.iterdir()
    ):
        raise InputError(
            f"Output directory {output_directory} already exists and its contents would be "
            "overwritten. Pass a new or empty --out."
        )


@contextmanager
def lock_directory(
    directory: Path, manifest_kind: str, is_writer: bool = True
) -> Generator[Callable[[dict[str, Any]], None]]:
    """Create `directory` and hold its lock for the duration of the block.

    The operating system releases a local lock when the process dies, and a lease expires.

    Args:
        directory: Output directory. It must be absent, empty or of kind `manifest_kind`.
        manifest_kind: Kind of the directory's manifest, such as `run`.
        is_writer: False on all hosts but one in a multi-host job. Those take no lock.

    Yields:
        A function that writes the manifest from its content. It does nothing unless `is_writer`.

    Raises:
        InputError: If `directory` has other contents, or another job holds the lock.
    """
    if not is_writer:
        yield lambda content: None
        return
    check_output_directory(directory, manifest_kind)
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / _LOCK_FILE_NAME
    with ExitStack() as stack:
        try:
            if is_remote(directory):
                stack.enter_context(_hold_lease(lock_path))
            else:
                stack.enter_context(filelock.FileLock(os.fspath(lock_path), blocking=False))
        except filelock.Timeout, LockHeldError:
            raise InputError(
                f"{directory} is locked by another job. Wait for it to finish, or pass a new --out."
            ) from None
        yield functools.partial(write_manifest, directory, manifest_kind)


@contextmanager
def _hold_lease(path: Path) -> Generator[None]:
    """Hold the lease file `path` in a bucket, which has no file locks, or raise LockHeldError.

    The holder rewrites the file at every heartbeat. Another process polls it and takes over only
    if it stops changing, so the clocks of different machines are never compared.
    """

    def read_token() -> str:
        return path.read_text() if path.exists() else ""

    if previous_token := read_token():
        for _ in range(_MAX_MISSED_HEARTBEATS):
            time.sleep(HEARTBEAT_SECONDS)
            if read_token() not in (previous_token, ""):
                raise LockHeldError
    token = uuid.uuid4().hex
    path.write_text(token)
    time.sleep(HEARTBEAT_SECONDS / 2)  # If two processes start together, the later write wins.
    if read_token() != token:
        raise LockHeldError

    released = threading.Event()

    def send_heartbeats() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                path.write_text(uuid.uuid4().hex)

    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield
    finally:
        released.set()
        heartbeat_thread.join()
        path.unlink(missing_ok=True)
