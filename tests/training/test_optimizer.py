"""The optimizer against Optax's AdamW, and the learning-rate schedule."""

import jax
import numpy as np
import optax
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import compute_relative_error
from wfm_jax.training.optimizer import Optimizer, WarmupStableDecaySchedule


def make_random_tree(seed):
    """Return parameters with one kernel at the base width of 64, and one at twice that."""

    def sample_normal(*shape):
        return np.random.default_rng(seed).normal(size=shape).astype(np.float32)

    return {
        "encoder": {"kernel": sample_normal(64, 3), "bias": sample_normal(3)},
        "head": {"kernel": sample_normal(128, 2)},
    }


def make_adamw(learning_rate, weight_decay):
    return optax.adamw(learning_rate, b1=0.9, b2=0.95, eps=1e-10, weight_decay=weight_decay)


def test_optimizer_equals_adamw_with_learning_rates_scaled_by_fan_in():
    optimizer = Optimizer(weight_decay=0.1, beta2=0.95, max_grad_norm=1.0)
    transforms = {
        "base": make_adamw(0.01, weight_decay=0.1),
        "bias": make_adamw(0.01, weight_decay=0),
        "wide": make_adamw(0.005, weight_decay=0.2),
    }
    labels = {"encoder": {"kernel": "base", "bias": "bias"}, "head": {"kernel": "wide"}}
    reference = optax.chain(optax.clip_by_global_norm(1.0), optax.partition(transforms, labels))

    params = make_random_tree(0)
    expected = make_random_tree(0)
    moments = optimizer.create_moments(params)
    reference_state = reference.init(params)
    apply_gradients = jax.jit(optimizer.apply_gradients)
    update_reference = jax.jit(reference.update)
    for step in range(1, 4):
        grads = make_random_tree(step)
        params, moments, _ = apply_gradients(params, grads, moments, np.full(3, 0.01))
        updates, reference_state = update_reference(grads, reference_state, expected)
        expected = optax.apply_updates(expected, updates)
    assert compute_relative_error(params, expected) < 1e-6


def test_rate_rule_of_zero_freezes_parameters():
    optimizer = Optimizer(weight_decay=0.1, rate_rules=("^encoder=0",))
    initial = make_random_tree(0)
    learning_rates = 0.01 * optimizer.get_lr_multipliers(initial)
    params, _, _ = jax.jit(optimizer.apply_gradients)(
        initial, make_random_tree(1), optimizer.create_moments(initial), learning_rates
    )
    assert compute_relative_error(params["encoder"], initial["encoder"]) == 0
    assert compute_relative_error(params["head"], initial["head"]) > 0


@given(
    steps=st.integers(1, 300),
    extra_steps=st.integers(0, 300),
    warmup_steps=st.integers(0, 50),
    cooldown_fraction=st.floats(0, 1),
)
def test_schedules_agree_until_the_shorter_cooldown_starts(
    steps, extra_steps, warmup_steps, cooldown_fraction
):
    shorter = WarmupStableDecaySchedule(1, warmup_steps, steps, cooldown_fraction)
    longer = WarmupStableDecaySchedule(1, warmup_steps, steps + extra_steps, cooldown_fraction)
    assert all(shorter(step) == longer(step) for step in range(shorter.cooldown_start))
    assert all(0 < shorter(step) <= 1 for step in range(steps))
