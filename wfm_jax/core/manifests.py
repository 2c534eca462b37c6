"""Manifests: the `KIND.json` file that identifies a dataset, run, export or study directory."""

import json
import math
from typing import Any

import numpy as np

from wfm_jax.core.errors import InputError
from wfm_jax.core.migrations import migrate_manifest
from wfm_jax.core.paths import Path, write_atomic

FORMAT_VERSION = 3


def write_manifest(directory: Path, kind: str, content: dict[str, Any]) -> None:
    """Write `content`, with the format name and version, atomically to `directory/KIND.json`."""
    manifest = {"format": f"wfm_jax.{kind}", "version": FORMAT_VERSION, **content}
    write_atomic(directory / f"{kind}.json", json.dumps(manifest, indent=1) + "\n")


def has_manifest(directory: Path, kind: str) -> bool:
    """Return whether `directory` contains a manifest of `kind` that wfm_jax wrote."""
    path = directory / f"{kind}.json"
    format_name = f'"wfm_jax.{kind}"'.encode()
    return directory.is_dir() and path.exists() and format_name in path.read_bytes()


def read_manifest(directory: Path, kind: str) -> dict[str, Any]:
    """Read `directory/KIND.json` and migrate it to the current format.

    Args:
        directory: Directory that contains the manifest.
        kind: Manifest kind, such as `dataset`, `run` or `export`.

    Returns:
        The migrated manifest. The file is not modified.

    Raises:
        InputError: If the manifest is missing or corrupt, or has a newer format version.
    """
    path = directory / f"{kind}.json"
    if not has_manifest(directory, kind):
        cause = f"it has no {kind}.json from wfm_jax" if directory.exists() else "it does not exist"
        article = "an" if kind == "export" else "a"
        raise InputError(f"{directory} is not {article} {kind}: {cause}. Check the path.")
    try:
        manifest = json.loads(path.read_text())
    except ValueError as error:
        raise InputError(f"{path} is corrupt ({error}). Restore it from a backup.") from None
    version = manifest.get("version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise InputError(
            f"{path} is corrupt: `version` must be an integer, got {version!r}. "
            "Restore it from a backup."
        )
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory} has format version {version}, but this wfm_jax reads "
            f"versions up to {FORMAT_VERSION}. Upgrade wfm_jax."
        )
    return migrate_manifest(manifest, version)


def to_json_compatible(value: Any) -> Any:
    """Return `value` with tuples as lists, NumPy scalars unboxed, and NaN or infinity as None."""
    if isinstance(value, dict):
        return {key: to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_compatible(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
