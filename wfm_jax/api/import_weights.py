"""`wfm import`."""

from typing import Any

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.inference.convert.imported_run import import_checkpoint
from wfm_jax.recipes import load_training_config


def import_weights(weights: PathLike, out: PathLike) -> dict[str, Any]:
    """Convert a PaPaGei checkpoint into a run, to embed, probe, fine-tune or export.

    Args:
        weights: A local `.pt` file with the state dictionary. No code in it is executed.
        out: A new or empty directory for the run.

    Returns:
        The description of the run that `inspect` gives, with the matching `recipe` and `warnings`.
    """
    return import_checkpoint(weights, to_path(out), load_training_config)
