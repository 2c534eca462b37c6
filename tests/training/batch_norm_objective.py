"""A user-defined objective with batch statistics, which tests load by its file path."""

import flax.linen as nn
import jax.numpy as jnp

from wfm_jax.models.transformer import readout
from wfm_jax.objectives.base import Objective


class Centered(Objective):
    """Predicts the mean of each row from its batch-normalized embedding."""

    @nn.compact
    def __call__(self, batch, teacher):
        pooled = self.encoder(batch, batch.tokens["visible"]).pooled
        batch_norm = nn.BatchNorm(
            use_running_average=not self.is_mutable_collection("batch_stats"),
            momentum=0.9,
            use_fast_variance=False,
            name="norm",
        )
        prediction = readout(1, "head")(batch_norm(pooled))[..., 0]
        target = jnp.where(batch.observed, batch.values, 0).mean((2, 3))
        return {"error": (prediction - target) ** 2, "scored": jnp.ones_like(prediction)}
