"""Objectives whose targets are measures that ingest computed from the signal itself."""

from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from wfm_jax.core.config import check_range
from wfm_jax.models.encoder import Batch
from wfm_jax.models.layers.convolution import PYTORCH_KERNEL_INIT, is_training
from wfm_jax.models.layers.dropout import make_dropout_mask
from wfm_jax.models.packing import count_row_tokens
from wfm_jax.models.transformer import hidden, readout
from wfm_jax.objectives.augmentations import apply_augmentations
from wfm_jax.objectives.base import Outputs, Teacher
from wfm_jax.objectives.losses.contrastive import (
    MIN_TEMPERATURE,
    compute_masked_mean,
    compute_nt_xent,
    l2_normalize,
)
from wfm_jax.objectives.masks import TokenDropoutObjective
from wfm_jax.signals.features.morphology import MORPHOLOGY_NAMES, is_in_training_range

_EXPERT_COUNT = 3
_EXPERT_DROPOUT_LAYER_INDEX = 1000  # distinct from the indices of the encoder's dropout layers
_SQI_DROPOUT_RATE = 0.3
_MAX_SVRI = 2  # the upper bound of `is_in_training_range`


class MixtureOfExpertsHead(nn.Module):
    """A softmax-gated mixture of two-layer regressors, whose first layers share one matmul.

    Attributes:
        dropout: The dropout rate of the experts' hidden layers.
    """

    dropout: float = 0.0

    @nn.compact
    def __call__(
        self, x: Float[Array, "G R D"], dropout_keys: UInt32[Array, "G R"] | None
    ) -> Float[Array, "G R"]:
        """Return a prediction for each row of `x`. Dropout is off if `dropout_keys` is None."""
        width = x.shape[-1] // 2
        make_dense = partial(nn.Dense, kernel_init=PYTORCH_KERNEL_INIT)
        y = nn.relu(make_dense(_EXPERT_COUNT * width, name="experts")(x))
        if self.dropout and dropout_keys is not None:
            keep_mask = make_dropout_mask(
                dropout_keys.ravel(), _EXPERT_DROPOUT_LAYER_INDEX, y.shape[-1:], self.dropout
            )
            y *= keep_mask.reshape(y.shape) / (1 - self.dropout)
        output_weights = self.param("out", PYTORCH_KERNEL_INIT, (width, _EXPERT_COUNT))
        y = y.reshape(*x.shape[:2], _EXPERT_COUNT, width)
        predictions = jnp.einsum("grew,we->gre", y, output_weights)
        predictions += self.param("out_bias", nn.initializers.zeros, (_EXPERT_COUNT,))
        gate = nn.softmax(make_dense(_EXPERT_COUNT, name="gate")(x))
        return (gate * predictions).sum(-1)


class Morphology(TokenDropoutObjective):
    """PaPaGei-S: NT-Xent with the windows of one sVRI bin as positives, plus L1 on IPA and SQI."""

    hide_patches: float = 0.0
    """The probability of dropping each patch from the encoder's input, from 0 to 0.99."""
    temperature: float = 0.07
    """The divisor of the cosine similarities, at least 0.0001."""
    bins: int = 8
    """The number of equal bins into which sVRI, from 0 to 2, is divided."""
    alpha: float = 0.6
    """The weight of the contrastive loss, from 0 to 1. The regression loss has 1 - alpha."""
    augment: str = ""
    """Augmentations and their probabilities, in order, such as `noise=0.5,cutout=0.8`."""

    reads_measures: ClassVar[bool] = True

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `embedding`, sVRI `bin` and regression `error` of each row of `batch`."""
        assert batch.targets is not None
        visible = batch.tokens["visible"]
        targets = batch.targets[..., : len(MORPHOLOGY_NAMES)]  # sVRI, IPA and SQI
        encoded = self.encoder(apply_augmentations(batch, self.augment), visible)
        features = encoded.pooled if encoded.features is None else encoded.features
        dropout_keys = batch.keys if is_training(self) else None
        ipa = MixtureOfExpertsHead(name="ipa")(features, dropout_keys)
        sqi = MixtureOfExpertsHead(_SQI_DROPOUT_RATE, name="sqi")(features, dropout_keys)
        target_mask = is_in_training_range(targets.reshape(-1, len(MORPHOLOGY_NAMES)))
        target_mask = target_mask.reshape(batch.subject.shape)
        targets = jnp.nan_to_num(targets)
        return {
            "embedding": encoded.pooled,
            "bin": (targets[..., 0] * self.bins / _MAX_SVRI).astype(jnp.int32),
            "error": jnp.abs(jnp.stack([ipa, sqi], -1) - targets[..., 1:]).sum(-1),
            "eligible_mask": target_mask & (count_row_tokens(visible) > 0),
        }

    @nn.nowrap
    def get_valid_target_mask(self, measures: Float[np.ndarray, "B K"]) -> Bool[np.ndarray, " B"]:
        """Return the mask of the rows whose `measures` are within the paper's ranges."""
        return is_in_training_range(measures[:, : len(MORPHOLOGY_NAMES)])

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the weighted sum of the contrastive and regression losses of `outputs`."""
        check_range("objectives.morphology.temperature", self.temperature, MIN_TEMPERATURE)
        check_range("objectives.morphology.alpha", self.alpha, 0, 1)
        z = l2_normalize(outputs["embedding"])
        loss_mask = outputs["eligible_mask"]
        loss = self.alpha * compute_nt_xent(z, outputs["bin"], loss_mask, self.temperature)
        return loss + (1 - self.alpha) * compute_masked_mean(outputs["error"], loss_mask)


class Measures(TokenDropoutObjective):
    """Squared error on each measure's rank in the global batch, so no measure needs a scale."""

    hide_patches: float = 0.0
    """The probability of dropping each patch from the encoder's input, from 0 to 0.99."""
    augment: str = ""
    """Augmentations and their probabilities, in order, such as `noise=0.5,cutout=0.8`."""

    reads_measures: ClassVar[bool] = True

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `prediction`, `target` and `embedding` of each row of `batch`."""
        assert batch.targets is not None
        visible = batch.tokens["visible"]
        embedding = self.encoder(apply_augmentations(batch, self.augment), visible).pooled
        x = hidden(2 * embedding.shape[-1], self.encoder.route, "projector")(embedding)
        linear_term = readout(self.measures, "head")(embedding)
        nonlinear_term = readout(self.measures, "bend")(nn.gelu(x))
        return {
            "prediction": linear_term + nonlinear_term,
            "target": jnp.where(count_row_tokens(visible)[..., None] > 0, batch.targets, jnp.nan),
            "embedding": embedding,
        }

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the mean squared error of `outputs` on ranks scaled to mean 0 and variance 1.

        The best constant prediction therefore has a loss of 1.
        """
        target = jax.lax.stop_gradient(outputs["target"])
        target_mask = ~jnp.isnan(target)
        sorted_target = jnp.sort(target, 0)

        def compute_ranks(side: str) -> Int[Array, "B K"]:
            return jax.vmap(partial(jnp.searchsorted, side=side), 1, 1)(sorted_target, target)

        rank_sum = compute_ranks("left") + compute_ranks("right")  # twice the midrank of ties
        quantile = rank_sum / (2 * jnp.maximum(target_mask.sum(0), 1))
        standardized_rank = (quantile - 0.5) * 12**0.5  # a uniform variable has variance 1/12
        error = jnp.square(outputs["prediction"] - standardized_rank)
        return compute_masked_mean(error, target_mask)
