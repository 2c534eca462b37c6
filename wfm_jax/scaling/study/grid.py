"""The points of a study's grid, and the names of their runs."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from wfm_jax.core.hashing import compute_digest

type GridPoint = dict[str, Any]
"""The config overrides of one run: a value for each axis, by dotted key."""

_MAX_NAME_LENGTH = 100
_DIGEST_LENGTH = 8


def make_run_name(point: GridPoint, config_keys: Iterable[str] = ()) -> str:
    """Return a name for the run at `point`, such as `size=xs,steps=100`, safe as a directory name.

    An axis is named by the last component of its key, unless another of `config_keys` has the same
    last component. If the name must be sanitized or truncated, a digest of `point` keeps it unique.
    """
    leaf_counts = Counter(key.rpartition(".")[2] for key in {*point, *config_keys})
    assignments = []
    for key, value in point.items():
        leaf = key.rpartition(".")[2]
        axis_name = leaf if leaf_counts[leaf] == 1 else key
        value_text = f"{value:.15g}".replace("+", "") if isinstance(value, float) else value
        assignments.append(f"{axis_name}={value_text}")
    name = ",".join(assignments)
    safe_name = re.sub(r"[^a-z0-9_=,.-]", "_", name)[:_MAX_NAME_LENGTH]
    if safe_name != name:
        return f"{safe_name}-{compute_digest(point)[:_DIGEST_LENGTH]}"
    return name or "run"
