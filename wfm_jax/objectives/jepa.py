"""JEPA: predict the features of the masked patches, as a moving-average teacher computes them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from wfm_jax.core.config import check_range
from wfm_jax.models.encoder import Batch
from wfm_jax.models.packing import (
    count_row_tokens,
    gather_tokens,
    row_means,
    scatter_tokens,
    sum_by_row,
)
from wfm_jax.models.transformer import hidden
from wfm_jax.objectives.base import Outputs, RowKeys, Teacher, TokenMask, Tree
from wfm_jax.objectives.losses.sigreg import compute_sigreg, sample_directions
from wfm_jax.objectives.masked import Decoding


class Jepa(Decoding):
    """Mean squared error against the teacher's layer-normalized tokens.

    The teacher is an exponential moving average of the encoder, and sees every observed patch.
    With `sigreg` there is no teacher: the encoder gives its own targets, and SIGReg prevents their
    collapse.
    """

    momentum: float = 0.99
    """The decay per step of the teacher's moving average, from 0 to 1."""
    sigreg: float = 0.0
    """The weight of SIGReg, from 0 to 1. Above 0 it replaces the teacher. Start from 0.05."""

    @property
    def has_teacher(self) -> bool:  # ty: ignore[incompatible-property-override]
        """Whether the targets come from a teacher, which is the case without SIGReg."""
        return not self.sigreg

    @nn.nowrap
    def select(self, observed: TokenMask, keys: RowKeys) -> dict[str, TokenMask]:
        """Return the masks of `Decoding` for `keys`, and all `observed` tokens for the targets."""
        return super().select(observed, keys) | {"observed": observed}

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `error` of each row of `batch` against `teacher`, and its `embedding`."""
        observed, scored = batch.tokens["observed"], batch.tokens["scored"]
        width = self.encoder.shape.width
        route = self.encoder.route
        if self.sigreg:
            all_targets = hidden(width, route, "projector")(self.encoder(batch, observed).tokens)
        else:
            teacher_tokens = jnp.asarray(teacher(batch, observed).tokens, jnp.float32)
            all_targets = jax.nn.standardize(teacher_tokens)
        zeros = jnp.zeros((len(all_targets), scored.row_count, scored.position_count, width))
        target_grid = scatter_tokens(zeros, observed, all_targets.astype(jnp.float32))
        target = gather_tokens(target_grid, scored)

        features, embedding = self.decode(batch)
        predicted = hidden(width, route, "head")(features)
        outputs = {
            "error": sum_by_row(jnp.square(predicted - target).mean(-1), scored),
            "scored": count_row_tokens(scored),
            "embedding": embedding,
        }
        if self.sigreg:
            assert batch.keys is not None
            outputs["nonempty_mask"] = count_row_tokens(observed) > 0
            outputs["target"] = row_means(all_targets, observed)
            outputs["key"] = batch.keys
        return outputs

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the mean squared error of `outputs`, mixed with SIGReg on the mean targets."""
        check_range("objectives.jepa.sigreg", self.sigreg, 0, 1)
        if not self.sigreg:
            return super().loss(outputs)
        directions = sample_directions(outputs["key"][0], outputs["target"].shape[1])
        regularizer = compute_sigreg(outputs["target"], outputs["nonempty_mask"], directions)
        return (1 - self.sigreg) * super().loss(outputs) + self.sigreg * regularizer

    @nn.nowrap
    def update_teacher(self, teacher: Tree, student: Tree) -> Tree:
        """Return the moving average `teacher`, updated with `student`."""
        check_range("objectives.jepa.momentum", self.momentum, 0, 1)
        if not teacher:
            return teacher
        return optax.incremental_update(student, teacher, 1 - self.momentum)
