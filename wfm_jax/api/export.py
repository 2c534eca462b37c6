"""`wfm export`."""

from typing import Any

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.inference.export import export_run
from wfm_jax.reports.model_card import render_model_card
from wfm_jax.training.run import Run


def export(run: PathLike, out: PathLike) -> dict[str, Any]:
    """Write a run's encoder as safetensors, with its config, preprocessing and a model card.

    A fine-tuned head and the text layers of a language model are included. Subject ids, recordings
    and the decoder of a masked model are not.

    Args:
        run: The run to export.
        out: A new or empty directory.

    Returns:
        The path under `export`, and the number of encoder parameters under `params`.
    """
    return export_run(Run(run), to_path(out), render_model_card)
