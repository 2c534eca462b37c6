"""Cross-modal contrastive learning between simultaneous windows of two signals, as in CLIP."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.core.config import check_range
from wfm_jax.models.encoder import Batch
from wfm_jax.models.packing import count_row_tokens, make_complete_token_set
from wfm_jax.objectives.augmentations import apply_augmentations
from wfm_jax.objectives.base import Outputs, Teacher
from wfm_jax.objectives.contrastive import apply_projection_head
from wfm_jax.objectives.losses.contrastive import MIN_TEMPERATURE, compute_diagonal_info_nce
from wfm_jax.objectives.masks import TokenDropoutObjective

_MIN_PAIRED_COVERAGE = 0.8


class CrossModal(TokenDropoutObjective):
    """Symmetric InfoNCE between the encoder and `partner`, which encodes `data.paired`.

    A row is excluded from the loss if less than 80% of its paired samples are observed.
    """

    hide_patches: float = 0.0
    """The probability of dropping each patch from the encoder's input, from 0 to 0.99."""
    temperature: float = 0.07
    """The divisor of the cosine similarities, at least 0.0001."""
    projection: int = 128
    """The output size of both projection heads, at least 2."""
    augment: str = ""
    """Augmentations and their probabilities, in order, such as `noise=0.5,cutout=0.8`."""

    reads_paired: ClassVar[bool] = True

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the projections of both signals for each row of `batch`, and its `embedding`."""
        assert batch.paired is not None
        check_range("objectives.cross_modal.projection", self.projection, 2)
        visible = batch.tokens["visible"]
        paired_observed = ~jnp.isnan(batch.paired)
        embedding = self.encoder(apply_augmentations(batch, self.augment), visible).pooled
        # With equal keys, the two encoders could match rows by their dropout masks.
        partner_keys = None if batch.keys is None else ~batch.keys
        partner_batch = Batch(
            values=jnp.nan_to_num(batch.paired),
            observed=paired_observed,
            subject=batch.subject,
            tokens={},
            keys=partner_keys,
            clock=batch.clock,
        )
        partner_embedding = self._apply_partner(partner_batch)

        route = self.encoder.route
        projection = apply_projection_head(embedding, self.projection, route)
        partner_projection = apply_projection_head(
            partner_embedding, self.projection, route, "partner_"
        )
        is_nonempty = count_row_tokens(visible) > 0
        return {
            "projection": projection,
            "partner_projection": partner_projection,
            "valid_mask": is_nonempty & (paired_observed.mean((2, 3)) >= _MIN_PAIRED_COVERAGE),
            "embedding": embedding,
        }

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the mean of the InfoNCE losses of `outputs` in both directions.

        A subject's other windows are negatives too, since the task is to identify the window.
        """
        check_range("objectives.cross_modal.temperature", self.temperature, MIN_TEMPERATURE)
        z, partner_z = outputs["projection"], outputs["partner_projection"]
        example_mask = outputs["valid_mask"]
        group = jnp.arange(len(z))
        to_partner = compute_diagonal_info_nce(z, partner_z, group, example_mask, self.temperature)
        to_encoder = compute_diagonal_info_nce(partner_z, z, group, example_mask, self.temperature)
        return (to_partner + to_encoder) / 2

    @nn.nowrap
    def _apply_partner(self, batch: Batch) -> Float[Array, "G R E"]:
        """Return the partner's embeddings. A frozen one has no gradient, and is in eval mode."""
        assert self.partner is not None
        pack_count, row_count = batch.subject.shape
        tokens = make_complete_token_set(pack_count, row_count, self.partner.grid.positions)
        if self.partner_frozen and not self.is_initializing():
            partner, variables = self.partner.unbind()
            encoded: Any = partner.apply(jax.lax.stop_gradient(variables), batch, tokens)
            return encoded.pooled
        return self.partner(batch, tokens).pooled
