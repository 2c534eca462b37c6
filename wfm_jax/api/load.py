"""`wfm_jax.load`."""

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.inference.loading import load_model
from wfm_jax.inference.model import Model


def load(path: PathLike, trust: bool = False) -> Model:
    """Load an export or a run onto the local devices.

    Args:
        path: The directory of the export or run.
        trust: Whether to execute code from outside wfm_jax that its config names.

    Returns:
        The model, whose `embed` method takes raw arrays.

    Raises:
        InputError: If the directory is corrupt, or names outside code and `trust` is false.
    """
    return load_model(to_path(path), trust)
