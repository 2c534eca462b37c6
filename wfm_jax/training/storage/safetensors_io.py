"""Read and write trees of arrays as safetensors, for exports and risk models."""

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import Path, write_atomic
from wfm_jax.objectives.base import Tree

_FILE_NAME = "model.safetensors"


def write_weights(directory: Path, tree: Tree) -> None:
    """Write `tree` to `model.safetensors` in `directory`, with `/` between the keys of a path."""
    leaves = flatten_dict(jax.device_get(tree), sep="/")
    arrays = {path: np.asarray(leaf, order="C") for path, leaf in leaves.items()}
    write_atomic(directory / _FILE_NAME, safetensors.numpy.save(arrays))


def read_weights(directory: Path) -> Tree:
    """Return the tree in `model.safetensors` in `directory`."""
    try:
        arrays = safetensors.numpy.load((directory / _FILE_NAME).read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{directory}: {_FILE_NAME} is missing or corrupt ({error}).") from None
    return unflatten_dict(arrays, sep="/")
