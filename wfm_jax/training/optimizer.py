"""AdamW under muP, and its learning-rate schedule."""

import re
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from wfm_jax.core.errors import InputError
from wfm_jax.core.schema import TrainConfig
from wfm_jax.models.transformer import BASE_WIDTH
from wfm_jax.objectives.base import Tree
from wfm_jax.training.devices.sharding import format_tree_path

_BETA1 = 0.9
_EPSILON = 1e-10  # Gradients shrink with width, so the usual 1e-8 would damp wide models.


@dataclass(frozen=True)
class WarmupStableDecaySchedule:
    """A linear warm-up, a constant learning rate, then a linear cooldown.

    Runs that differ only in length are identical until the shorter one starts its cooldown.
    """

    peak_learning_rate: float
    warmup_steps: int
    steps: int
    cooldown_fraction: float

    @classmethod
    def from_config(cls, train: TrainConfig, steps: int) -> Self:
        """Return the schedule in `train`, for a run of `steps` steps."""
        return cls(train.lr, train.warmup, steps, train.cooldown)

    @property
    def cooldown_start(self) -> int:
        """The number of steps before the cooldown."""
        return self.steps - round(self.cooldown_fraction * self.steps)

    def __call__(self, step: int) -> float:
        """Return the learning rate of the update from `step` to `step + 1`."""
        warmup_factor = min(1, (step + 1) / max(1, self.warmup_steps))
        cooldown_factor = min(1, (self.steps - step) / (self.steps - self.cooldown_start + 1))
        return self.peak_learning_rate * warmup_factor * cooldown_factor


@dataclass(frozen=True)
class Optimizer:
    """AdamW with gradient clipping, and with muP scaling and weight decay on each `kernel`.

    Learning rates are an argument of each update, so that a sweep over them compiles only once.
    """

    weight_decay: float
    beta2: float = 0.95
    max_grad_norm: float = 1.0
    rate_rules: tuple[str, ...] = ()
    """`PATTERN=FACTOR`, on paths such as `encoder/blocks/up/kernel`. A factor of 0 freezes."""

    def create_moments(self, params: Tree) -> Tree:
        """Return Adam's initial state for `params`, as a dictionary."""
        state = self._make_adam().init(params)
        return _convert_to_dict(state)

    def get_lr_multipliers(self, params: Tree) -> Float[np.ndarray, " leaves"]:
        """Return the factor of the first rule that matches each leaf of `params`, or 1."""
        paths = [format_tree_path(path) for path, _ in jax.tree.leaves_with_path(params)]
        rules = self._parse_rules()
        for pattern, _ in rules:
            if not any(pattern.search(path) for path in paths):
                raise InputError(f"train.rate_rules: '{pattern.pattern}' matches no parameter.")
        multipliers = [
            next((factor for pattern, factor in rules if pattern.search(path)), 1) for path in paths
        ]
        return np.array(multipliers, np.float32)

    def apply_gradients(
        self, params: Tree, grads: Tree, moments: Tree, learning_rates: Float[Array, " leaves"]
    ) -> tuple[Tree, Tree, Array]:
        """Update `params` and `moments` from `grads`, with one of `learning_rates` for each leaf.

        Returns:
            The new parameters, the new moments, and the gradient's norm before clipping.
        """
        structure = jax.tree.structure(params)
        is_frozen = jax.tree.unflatten(structure, self.get_lr_multipliers(params) == 0)
        grads = jax.tree.map(lambda g, frozen: jnp.zeros_like(g) if frozen else g, grads, is_frozen)
        grad_norm = _compute_global_norm(grads)
        clip_factor = self.max_grad_norm / jnp.maximum(grad_norm, self.max_grad_norm)
        grads = optax.tree.scale(clip_factor, grads)
        updates, adam_state = self._make_adam().update(grads, optax.ScaleByAdamState(**moments))

        def update_leaf(path: Any, param: Array, update: Array, learning_rate: Array) -> Array:
            if _is_kernel(path):
                fan_in = param.shape[-2]
                update = update * (BASE_WIDTH / fan_in) + self.weight_decay * param
            return param - learning_rate * update

        learning_rate_tree = jax.tree.unflatten(structure, list(learning_rates))
        new_params = jax.tree.map_with_path(update_leaf, params, updates, learning_rate_tree)
        return new_params, _convert_to_dict(adam_state), grad_norm

    def _make_adam(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(b1=_BETA1, b2=self.beta2, eps=_EPSILON)

    def _parse_rules(self) -> list[tuple[re.Pattern[str], float]]:
        try:
            parts = [rule.rpartition("=") for rule in self.rate_rules]
            return [(re.compile(pattern), float(factor)) for pattern, _, factor in parts]
        except (ValueError, re.error) as error:
            raise InputError(f"train.rate_rules takes PATTERN=FACTOR: {error}.") from None


def _convert_to_dict(adam_state: Any) -> dict[str, Tree]:
    """Checkpoints hold a dictionary, so that they do not depend on the classes of Optax."""
    return adam_state._asdict()


def _is_kernel(path: tuple[Any, ...]) -> bool:
    return format_tree_path(path).endswith("kernel")


def _compute_global_norm(tree: Tree) -> Array:
    """Concatenate the small, unsharded leaves first, since each sum compiles to several kernels."""
    leaves = jax.tree.leaves_with_path(tree)
    kernels = [leaf for path, leaf in leaves if _is_kernel(path)]
    small_leaves = [leaf.ravel() for path, leaf in leaves if not _is_kernel(path)]
    if not small_leaves:
        return optax.tree.norm(kernels)
    return optax.tree.norm([jnp.concatenate(small_leaves), *kernels])
