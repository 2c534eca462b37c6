"""The jitted functions of a run: initialize the state, take a training step, evaluate a batch."""

import functools
from collections.abc import Callable
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from wfm_jax.core.errors import InputError
from wfm_jax.models.encoder import Batch
from wfm_jax.objectives.base import Objective, Outputs, Tree, apply_objective, initialize_objective
from wfm_jax.training.devices.compilation import jit_for_platform
from wfm_jax.training.devices.sharding import (
    count_batch_shards,
    get_replicated_sharding,
    get_state_shardings,
)
from wfm_jax.training.optimizer import Optimizer
from wfm_jax.training.packing import make_abstract_batch


class TrainState(TypedDict):
    """Everything that a step updates, and that a checkpoint holds."""

    params: Tree
    buffers: Tree
    """The Flax collections besides `params`, such as batch statistics."""
    teacher: Tree
    """The teacher's parameters, if the objective has one."""
    moments: Tree
    """The optimizer's state."""


def compute_outputs(
    objective: Objective,
    params: Tree,
    state: TrainState,
    batch: Batch,
    microbatch_count: int = 1,
    training: bool = True,
) -> tuple[Outputs, Tree]:
    """Run the forward pass over a global batch.

    With several microbatches, each device works through its packs one at a time. The loss still
    sees every row, so gradient accumulation is exact even for contrastive losses. It costs a second
    forward pass.

    Args:
        objective: The model.
        params: Its parameters, which take the place of those in `state`.
        state: The buffers and the teacher.
        batch: The global batch.
        microbatch_count: The number of packs on each device.
        training: Whether dropout is active and the buffers are updated.

    Returns:
        The outputs of each row, and the new buffers.
    """

    def apply_to_batch(batch: Batch) -> tuple[Outputs, Tree]:
        buffers = state["buffers"]
        return apply_objective(objective, params, buffers, state["teacher"], batch, training)

    def split_microbatches(x: Array) -> Array:
        return x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1)

    def merge_microbatches(x: Array) -> Array:
        by_pack = x.reshape(microbatch_count, -1, batch.subject.shape[1], *x.shape[2:])
        return by_pack.swapaxes(0, 1).reshape(-1, *x.shape[2:])

    if microbatch_count == 1:
        return apply_to_batch(batch)
    microbatches = jax.tree.map(split_microbatches, batch)
    outputs, buffers = jax.lax.map(jax.checkpoint(apply_to_batch, prevent_cse=False), microbatches)
    return jax.tree.map(merge_microbatches, outputs), buffers


def compute_loss_and_grads(
    objective: Objective, state: TrainState, batch: Batch, microbatch_count: int = 1
) -> tuple[tuple[Array, Tree], Tree]:
    """Return `((loss, new buffers), gradients)` of `objective` at `state` on `batch`.

    The batch is processed in `microbatch_count` parts, as in `compute_outputs`.
    """

    def compute_loss(params: Tree) -> tuple[Array, Tree]:
        outputs, buffers = compute_outputs(objective, params, state, batch, microbatch_count)
        return objective.loss(outputs), buffers

    return jax.value_and_grad(compute_loss, has_aux=True)(state["params"])


class TrainFunctions:
    """The jitted functions for one objective, optimizer and mesh.

    They depend on neither the seed, the learning rate nor the run's length, so the runs of a study
    share their compiled programs.

    Attributes:
        abstract_state: The shapes, dtypes and shardings of a `TrainState`.
        create_state: Maps a uint32 seed to the initial state.
        train_step: Maps `(state, batch, learning rates)` to the next state and the step's `loss`
            and `grad_norm`. It donates `state`.
        eval_step: Maps `(state, batch)` to the objective's outputs, replicated on all devices.
        compute_loss: Maps outputs to their loss.
    """

    def __init__(
        self, objective: Objective, optimizer: Optimizer, mesh: Mesh, microbatch_count: int = 1
    ) -> None:
        self.objective = objective
        self.optimizer = optimizer
        self.mesh = mesh
        self.microbatch_count = microbatch_count

        create_state = self._create_state  # One object, so that JAX traces it only once.
        state_shapes = jax.eval_shape(create_state, np.uint32(0))
        if microbatch_count > 1 and state_shapes["buffers"]:
            raise InputError(
                f"train.accumulate={microbatch_count} cannot be exact with batch statistics. "
                "Set it to 1."
            )
        self._lr_multipliers = optimizer.get_lr_multipliers(state_shapes["params"])
        shardings = get_state_shardings(mesh, state_shapes)
        replicated = get_replicated_sharding(mesh)
        self.abstract_state: TrainState = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            state_shapes,
            shardings,
        )

        jit = functools.partial(jit_for_platform, mesh)
        self.create_state = jit(create_state, runs_once=True, out_shardings=shardings)
        self.train_step = jit(
            self._apply_train_step, donate_argnums=0, out_shardings=(shardings, replicated)
        )
        self.eval_step = jit(self._apply_eval_step, out_shardings=replicated)
        self.compute_loss = jit(lambda outputs: objective.loss(outputs), out_shardings=replicated)

    def get_learning_rates(self, learning_rate: float) -> Float[np.ndarray, " leaves"]:
        """Return `learning_rate` times each parameter's multiplier, as `train_step` takes it."""
        return np.float32(learning_rate) * self._lr_multipliers

    def _create_state(self, seed: Array) -> TrainState:
        abstract_batch = make_abstract_batch(self.objective, count_batch_shards(self.mesh))
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), abstract_batch)
        params, buffers, teacher = initialize_objective(self.objective, jax.random.key(seed), batch)
        moments = self.optimizer.create_moments(params)
        return TrainState(params=params, buffers=buffers, teacher=teacher, moments=moments)

    def _apply_train_step(
        self, state: TrainState, batch: Batch, learning_rates: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        objective = self.objective
        (loss, buffers), grads = compute_loss_and_grads(
            objective, state, batch, self.microbatch_count
        )
        params, moments, grad_norm = self.optimizer.apply_gradients(
            state["params"], grads, state["moments"], learning_rates
        )
        teacher = objective.update_teacher(state["teacher"], objective.taught(params))
        new_state = TrainState(params=params, buffers=buffers, teacher=teacher, moments=moments)
        return new_state, {"loss": loss, "grad_norm": grad_norm}

    def _apply_eval_step(self, state: TrainState, batch: Batch) -> Outputs:
        outputs, _ = compute_outputs(
            self.objective, state["params"], state, batch, self.microbatch_count, training=False
        )
        return outputs


get_train_functions: Callable[..., TrainFunctions] = functools.lru_cache(maxsize=8)(TrainFunctions)
"""`TrainFunctions`, cached so that runs in one process do not trace the same model again."""


def count_params(params: Tree) -> int:
    """Return the number of scalars in `params`."""
    return sum(leaf.size for leaf in jax.tree.leaves(params))
