"""Subject-level contrastive learning: InfoNCE between two segments of one subject."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.core.config import check_range
from wfm_jax.models.encoder import Batch
from wfm_jax.models.packing import count_row_tokens
from wfm_jax.models.route import Route
from wfm_jax.models.transformer import hidden, readout
from wfm_jax.objectives.augmentations import apply_augmentations
from wfm_jax.objectives.base import Outputs, Teacher
from wfm_jax.objectives.losses.contrastive import (
    MIN_TEMPERATURE,
    compute_info_nce,
    compute_koleo,
    l2_normalize,
)
from wfm_jax.objectives.masks import TokenDropoutObjective


def apply_projection_head(
    x: Float[Array, "... E"], size: int, route: Route, name_prefix: str = ""
) -> Float[Array, "... size"]:
    """Project embeddings to unit vectors with a two-layer MLP. Call this from a compact method.

    Args:
        x: The embeddings.
        size: The size of the projection. With 0 there is no MLP, and `x` is only normalized.
        route: Gives the dtype of the hidden layer.
        name_prefix: A prefix for the layer names, to distinguish two heads of one module.

    Returns:
        Float32 unit vectors.
    """
    if not size:
        return l2_normalize(x)
    check_range("An objective's projection", size, 2)
    x = hidden(2 * x.shape[-1], route, f"{name_prefix}projector")(x)
    return l2_normalize(readout(size, f"{name_prefix}head")(nn.gelu(x)))


class Contrastive(TokenDropoutObjective):
    """InfoNCE in which two segments of a subject are positives, and other subjects' are negatives.

    The loss acts on a projection. Probes read the encoder's embedding, which precedes it.
    """

    temperature: float = 0.1
    """The divisor of the cosine similarities, at least 0.0001."""
    projection: int = 64
    """The output size of the projection head, at least 2.

    0 applies the loss to the embedding itself.
    """
    augment: str = ""
    """Augmentations and their probabilities, in order, such as `noise=0.5,cutout=0.8`."""
    koleo: float = 0.0
    """The weight of the KoLeo regularizer, which repels each row from the nearest other subject.

    It is at least 0.
    """

    sampler: ClassVar[str] = "pair"

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `projection` and `embedding` of each row of `batch`."""
        visible = batch.tokens["visible"]
        embedding = self.encoder(apply_augmentations(batch, self.augment), visible).pooled
        return {
            "projection": apply_projection_head(embedding, self.projection, self.encoder.route),
            "subject": batch.subject,
            "nonempty_mask": count_row_tokens(visible) > 0,
            "embedding": embedding,
        }

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the loss of `outputs`, whose rows 2i and 2i + 1 are a pair.

        A row with no visible token is neither an anchor, a positive nor a negative.
        """
        check_range("objectives.contrastive.temperature", self.temperature, MIN_TEMPERATURE)
        z = outputs["projection"]
        subject = outputs["subject"]
        example_mask = outputs["nonempty_mask"]
        row = jnp.arange(len(z))
        paired_row = row ^ 1  # Rows 2i and 2i + 1 are a pair.
        positive_mask = row[:, None] == paired_row
        negative_mask = (subject[:, None] != subject) & example_mask
        loss_mask = example_mask & (positive_mask & example_mask).any(1)
        loss = compute_info_nce(z @ z.T / self.temperature, positive_mask, negative_mask, loss_mask)
        if not self.koleo:
            return loss
        check_range("objectives.contrastive.koleo", self.koleo, 0)
        koleo_losses = (
            compute_koleo(z[view::2], example_mask[view::2], subject[view::2]) for view in (0, 1)
        )
        return loss + self.koleo * sum(koleo_losses) / 2
