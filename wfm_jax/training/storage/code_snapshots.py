"""Snapshots of users' encoders and objectives, so that an edit to one cannot go unnoticed."""

import ast
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wfm_jax.core.config import diff_configs
from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.imports import import_module
from wfm_jax.core.paths import Path, get_cache_directory, write_atomic
from wfm_jax.core.schema import RunConfig


def read_user_sources(config: RunConfig) -> dict[str, str]:
    """Return the source of each user module that `config` names, but not of what they import."""
    modules = {path.rpartition(":")[0] for path in config.constructor_paths}
    return {
        module: _read_source(module)
        for module in sorted(modules)
        if module != "__main__" and not module.startswith("wfm_jax.")
    }


def compute_source_digests(sources: Mapping[str, str]) -> dict[str, str]:
    """Return the digest of each module in `sources`."""
    return {module: _compute_source_digest(source) for module, source in sources.items()}


def check_sources_unchanged(config: RunConfig, sources: Mapping[str, str]) -> None:
    """Raise InputError if the modules that `config` names no longer have `sources`.

    A study plans its runs long before it builds them.
    """
    current_digests = compute_source_digests(read_user_sources(config))
    if edited_modules := diff_configs(compute_source_digests(sources), current_digests):
        raise InputError(
            f"{format_list(edited_modules)} changed after this job began. Restore it and run "
            "again, or give the new code a new --out."
        )


def save_code_snapshots(run_directory: Path, sources: Mapping[str, str]) -> None:
    """Write each of `sources` to `run_directory`, and to the user's cache."""
    for source in sources.values():
        digest = _compute_source_digest(source)
        write_atomic(_get_snapshot_path(run_directory, digest), source)
        cached_path = _get_snapshot_path(get_cache_directory(), digest)
        if not _has_digest(cached_path, digest):
            with suppress(OSError):  # Another job is writing it, or the cache is read-only.
                write_atomic(cached_path, source)


def resolve_code_snapshots(
    config: RunConfig, directory: Path, digests: Mapping[str, str]
) -> RunConfig:
    """Return `config` with a snapshot in place of each file that no longer matches `digests`.

    The snapshot is the one in the user's cache. The one in `directory`, the run or export, is never
    executed, since it may come from someone else.
    """
    snapshot_paths = {}
    for module, digest in digests.items():
        if not module.endswith(".py") or _has_digest(Path(module), digest):
            continue
        cached_path = _get_snapshot_path(get_cache_directory(), digest)
        if not _has_digest(cached_path, digest):
            raise InputError(
                f"{directory} was trained with {module}, which is missing or has changed. The run "
                f"has it as code/{cached_path.name}. Read that, and if you trust it, copy it to "
                f"{cached_path}."
            )
        snapshot_paths[module] = os.fspath(cached_path)
    return RunConfig.parse(_replace_modules(config.to_json(), snapshot_paths))


def _replace_modules(value: Any, new_paths: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replace_modules(item, new_paths) for key, item in value.items()}
    if isinstance(value, str):
        module, _, name = value.rpartition(":")
        if module in new_paths:
            return f"{new_paths[module]}:{name}"
    return value


def _read_source(module: str) -> str:
    """Return an empty string for a module without a source file, such as a notebook's."""
    path = getattr(import_module(module), "__file__", None)
    return Path(path).read_text("utf-8") if path and path.endswith(".py") else ""


def _compute_source_digest(source: str) -> str:
    """Ignore comments and layout, and `get_config`, whose result is compared key by key."""
    nodes = [node for node in ast.parse(source).body if getattr(node, "name", "") != "get_config"]
    return compute_digest([ast.unparse(node) for node in nodes])


def _get_snapshot_path(directory: Path, digest: str) -> Path:
    return directory / "code" / f"{digest}.py"


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return _compute_source_digest(path.read_text("utf-8")) == digest
    except OSError, SyntaxError:
        return False
