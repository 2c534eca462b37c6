"""The fine-tuning objective: predict labels from the pooled embedding, with a probe's heads."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from wfm_jax.models.encoder import Batch
from wfm_jax.models.packing import count_row_tokens
from wfm_jax.models.transformer import readout
from wfm_jax.objectives.base import Outputs, Teacher
from wfm_jax.objectives.losses.contrastive import compute_masked_mean
from wfm_jax.objectives.masks import TokenDropoutObjective

SUPERVISED_CONSTRUCTOR = "wfm_jax.objectives.supervised:Supervised"


class Supervised(TokenDropoutObjective):
    """Squared error on standardized numeric targets, and a logistic loss for each class."""

    outputs: int = 1
    """The number of outputs of the head, which is the number of columns of `Batch.targets`."""
    logistic: bool = False
    """Without `tasks`, whether the outputs are class logits and not numeric predictions."""
    tasks: str = ""
    """For several targets, each output's task index and kind: `0n 1c` is a number and a class."""

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `error` and `scored` of each output, and the `embedding`, for `batch`."""
        visible = batch.tokens["visible"]
        embedding = self.encoder(batch, visible).pooled
        predicted = readout(self.outputs, "head")(embedding)
        target = jnp.zeros_like(predicted) if batch.targets is None else batch.targets
        loss_mask = ~jnp.isnan(target) & (count_row_tokens(visible) > 0)[..., None]
        target = jnp.nan_to_num(target)
        is_class = np.array([task.endswith("c") for task in self._output_tasks])
        cross_entropy = optax.sigmoid_binary_cross_entropy(predicted, target)
        error = jnp.where(is_class, cross_entropy, jnp.square(predicted - target))
        return {
            "error": jnp.where(loss_mask, error, 0),
            "scored": loss_mask,
            "embedding": embedding,
        }

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the mean over tasks of each task's mean error in `outputs`.

        Tasks therefore have equal weights, however many of their labels are missing.
        """
        in_task = np.unique(self._output_tasks)[:, None] == self._output_tasks
        task_errors = (outputs["error"].sum(0) * in_task).sum(1)
        task_counts = (outputs["scored"].sum(0) * in_task).sum(1)
        return compute_masked_mean(task_errors / jnp.maximum(task_counts, 1), task_counts > 0)

    @property
    def _output_tasks(self) -> list[str]:
        """The entry of `tasks` for each output."""
        if entries := self.tasks.split():
            return entries
        return ["0c" if self.logistic else "0n"] * self.outputs
