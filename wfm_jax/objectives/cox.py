"""The risk model's objective: log hazards of many outcomes, with and without covariates."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.models.encoder import Batch
from wfm_jax.objectives.base import Objective, Outputs, Teacher
from wfm_jax.objectives.losses.cox import Ties, compute_cox_loss


class Cox(Objective):
    """Cox's partial likelihood, with the risk sets taken from the global batch.

    The columns of `Batch.targets` are each outcome's time code from `rank_outcomes`, then each
    outcome's log hazard from the covariates alone, then the covariates. Without covariates there
    are only the time codes. `measures` is the number of columns.
    """

    outcomes: int = 1
    """The number of outcomes."""
    levels: int = 1
    """The number of time levels that `rank_outcomes` returned."""
    ties: Ties = "efron"
    """The approximation for tied event times: `efron` or `breslow`."""
    damping: float = 0.0
    """An outcome with n events in the batch has the weight n / (n + damping)."""

    reads_measures: ClassVar[bool] = True

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `[G, R, heads, outcomes]` log hazards of `batch` as `scores`, and its `ranks`.

        The first head reads the embedding alone. With covariates, a second head reads both.
        """
        assert batch.targets is not None
        ranks = batch.targets[..., : self.outcomes]
        covariate_columns = batch.targets[..., self.outcomes :]
        covariate_scores = covariate_columns[..., : self.outcomes]
        covariates = covariate_columns[..., self.outcomes :]
        embedding = self.encoder(batch, None).pooled
        scores = [self._make_head("alone")(embedding)]
        if covariates.shape[-1]:
            # A short run could not learn the large effect of age, so this head starts from the
            # covariates' own fit.
            features = jnp.concatenate([embedding, covariates], -1)
            scores.append(covariate_scores + self._make_head("adjusted")(features))
        return {"scores": jnp.stack(scores, -2), "ranks": ranks}

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the Cox loss of `outputs`, averaged over the heads and the outcomes."""
        scores = outputs["scores"]
        ranks = jnp.tile(outputs["ranks"], scores.shape[1])
        return compute_cox_loss(
            scores.reshape(len(scores), -1), ranks, self.levels, self.ties, self.damping
        )

    @nn.nowrap
    def _make_head(self, name: str) -> nn.Dense:
        # The loss is invariant to a bias, so Adam would move one by rounding errors alone.
        return nn.Dense(self.outcomes, use_bias=False, kernel_init=nn.initializers.zeros, name=name)
