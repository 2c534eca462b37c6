"""Apple's objective: subject-level InfoNCE against a momentum encoder, with KoLeo."""

from typing import ClassVar

import flax.linen as nn
import optax
from jaxtyping import Array, Float

from wfm_jax.core.config import check_range
from wfm_jax.models.encoder import Batch, Encoded
from wfm_jax.models.packing import TokenSet, count_row_tokens
from wfm_jax.models.transformer import hidden, readout
from wfm_jax.objectives.augmentations import apply_augmentations
from wfm_jax.objectives.base import Outputs, Teacher, Tree
from wfm_jax.objectives.losses.contrastive import (
    MIN_TEMPERATURE,
    compute_diagonal_info_nce,
    compute_koleo,
    l2_normalize,
)
from wfm_jax.objectives.masks import TokenDropoutObjective


class MomentumContrast(TokenDropoutObjective):
    """InfoNCE between one segment of a subject and the teacher's projection of another.

    The teacher is an exponential moving average of the encoder and its projection head.
    """

    hide_patches: float = 0.0
    """The probability of dropping each patch from the encoder's input, from 0 to 0.99."""
    temperature: float = 0.04
    """The divisor of the cosine similarities, at least 0.0001."""
    projection: int = 128
    """The output size of the projection head, at least 2."""
    koleo: float = 0.1
    """The weight of the KoLeo regularizer, which repels each row from its nearest neighbor."""
    momentum: float = 0.99
    """The decay per step of the teacher's moving average, from 0 to 1."""
    augment: str = ""
    """Augmentations and their probabilities, in order, such as `noise=0.5,cutout=0.8`."""

    sampler: ClassVar[str] = "pair"
    has_teacher: ClassVar[bool] = True

    @nn.compact
    def encode_and_project(self, batch: Batch, tokens: TokenSet) -> Encoded:
        """Encode `batch` at `tokens`: `pooled` is the projection, and `features` the embedding."""
        check_range("objectives.momentum.projection", self.projection, 2)
        embedding = self.encoder(batch, tokens).pooled
        x = hidden(4 * embedding.shape[-1], self.encoder.route, "projector")(embedding)
        projection = l2_normalize(readout(self.projection, "head")(nn.silu(x)))
        return Encoded(None, projection, features=embedding)

    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the student's `query` and the `key` from `teacher` for each row of `batch`."""
        batch = apply_augmentations(batch, self.augment)
        visible = batch.tokens["visible"]
        _, query, embedding = self.encode_and_project(batch, visible)
        assert embedding is not None
        return {
            "query": query,
            "key": query if self.is_initializing() else teacher(batch, visible).pooled,
            "subject": batch.subject,
            "nonempty_mask": count_row_tokens(visible) > 0,
            "embedding": embedding,
        }

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the loss of `outputs`, whose rows 2i and 2i + 1 are two views of a subject.

        The positive for each view's query is the key of the other view.
        """
        check_range("objectives.momentum.temperature", self.temperature, MIN_TEMPERATURE)
        query = outputs["query"].reshape(-1, 2, self.projection)
        key = outputs["key"].reshape(-1, 2, self.projection)
        subject = outputs["subject"][::2]
        pair_mask = outputs["nonempty_mask"].reshape(-1, 2).all(1)

        def compute_view_loss(view: int) -> Float[Array, ""]:
            info_nce = compute_diagonal_info_nce(
                query[:, view], key[:, 1 - view], subject, pair_mask, self.temperature
            )
            return info_nce + self.koleo * compute_koleo(query[:, view], pair_mask)

        return (compute_view_loss(0) + compute_view_loss(1)) / 2

    @nn.nowrap
    def taught(self, params: Tree) -> Tree:
        """Return all `params`, since the teacher includes the projection head."""
        return params

    @nn.nowrap
    def teach(
        self, teacher: Tree, buffers: Tree, batch: Batch, tokens: TokenSet, training: bool
    ) -> Encoded:
        """Return `encode_and_project(batch, tokens)` with the parameters `teacher`.

        If `training`, it normalizes by its own batch statistics, and its updates of `buffers` are
        discarded.
        """
        variables = {"params": teacher, **buffers}
        mutable = list(buffers) if training else []
        return self.apply(variables, batch, tokens, method="encode_and_project", mutable=mutable)[0]

    @nn.nowrap
    def update_teacher(self, teacher: Tree, student: Tree) -> Tree:
        """Return the moving average `teacher`, updated with `student`."""
        check_range("objectives.momentum.momentum", self.momentum, 0, 1)
        return optax.incremental_update(student, teacher, 1 - self.momentum)
