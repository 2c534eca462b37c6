"""The loss on the validation subjects, and measures of whether the embedding has collapsed."""

from collections.abc import Callable

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from wfm_jax.data.samplers import BatchIndices
from wfm_jax.training.packing import SAFE_BUCKET_INDEX
from wfm_jax.training.setup import TrainingSetup
from wfm_jax.training.train_step import TrainState


def compute_validation_metrics(setup: TrainingSetup, state: TrainState) -> dict[str, float]:
    """Return `val_loss`, `rankme` and `dispersion` of `state` on the validation set of `setup`.

    The loss is computed once over the outputs of all rows, so the batch size does not affect it.
    The other two require an output named `embedding`.
    """
    outputs = _compute_validation_outputs(setup, state)
    metrics = {"val_loss": float(setup.functions.compute_loss(outputs))}
    embeddings = outputs.get("embedding")
    if embeddings is None or not np.isfinite(embeddings).all():
        return metrics
    metrics["rankme"] = compute_rankme(embeddings)
    segment_indices = setup.validation_indices.segment_indices
    return metrics | compute_dispersion(
        embeddings, segment_indices, setup.dataset.get_subject_indices
    )


def _compute_validation_outputs(setup: TrainingSetup, state: TrainState) -> dict[str, np.ndarray]:
    packer = setup.packer
    segment_indices, random_keys = setup.validation_indices
    total_rows = len(segment_indices)
    batch_outputs = []
    for start in range(0, total_rows, setup.row_count):
        # The last batch wraps around to the first rows.
        rows = (start + packer.get_local_indices(setup.row_count)) % total_rows
        indices = BatchIndices(segment_indices[rows], random_keys[rows])
        values = setup.data.signal.read_segments(indices.segment_indices)
        host_batch = packer.make_host_batch(indices, values)
        global_counts = jax.device_get(packer.all_gather(host_batch.token_counts))
        # Skipping the tight buckets saves their compilation.
        batch = packer.pack_batch(host_batch, global_counts, SAFE_BUCKET_INDEX)
        batch_outputs.append(jax.device_get(setup.functions.eval_step(state, batch)))
    return {
        name: np.concatenate([outputs[name] for outputs in batch_outputs])[:total_rows]
        for name in batch_outputs[0]
    }


def compute_rankme(embeddings: Float[np.ndarray, "B E"]) -> float:
    """Return the effective rank of `embeddings`: 1 if all are parallel (Garrido et al., 2023)."""
    singular_values = np.linalg.svd(embeddings.astype(np.float64), compute_uv=False)
    fractions = singular_values[singular_values > 0] / singular_values.sum()
    entropy = -(fractions * np.log(fractions)).sum()
    return float(np.exp(entropy))


def compute_dispersion(
    embeddings: Float[np.ndarray, "B E"],
    segment_indices: Int[np.ndarray, " B"],
    get_subject_indices: Callable[[np.ndarray], np.ndarray],
) -> dict[str, float]:
    """Return `dispersion`: the SD of `embeddings` within subjects over the SD of their means.

    A lower value separates subjects better. `get_subject_indices` maps `segment_indices` to
    subjects, and a repeated segment counts once. The result is empty if the ratio is undefined.
    """
    _, first_rows = np.unique(segment_indices, return_index=True)
    subject_indices = get_subject_indices(segment_indices[first_rows])
    by_subject = pd.DataFrame(embeddings[first_rows].astype(float)).groupby(subject_indices)
    within_sd = by_subject.var().mean() ** 0.5
    between_sd = by_subject.mean().std()
    ratio = (within_sd / between_sd).replace(np.inf, np.nan).mean()
    return {"dispersion": float(ratio)} if np.isfinite(ratio) else {}
