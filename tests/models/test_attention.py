"""The output and gradients of each attention kernel, against `reference_attention`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import compute_relative_error
from wfm_jax.models.attention.cpu_tiled import tiled_attention
from wfm_jax.models.attention.padded import padded_attention
from wfm_jax.models.attention.reference import reference_attention
from wfm_jax.models.attention.tpu_splash import splash_attention
from wfm_jax.models.packing import make_complete_token_set, pack_tokens

PACK_COUNT = 2
ROW_COUNT = 3
POSITION_COUNT = 150
SLOT_COUNT = ROW_COUNT * POSITION_COUNT
HEAD_COUNT = 2

# The fraction of its positions at which each row has a token. The first row is always full.
DENSITIES = st.lists(st.sampled_from([0, 0.02, 0.3, 0.9, 1]), min_size=5, max_size=5).map(
    lambda densities: np.reshape([1, *densities], (PACK_COUNT, ROW_COUNT))
)


def sample_token_set(rng, densities, position_count=POSITION_COUNT):
    """Return packed tokens, with each position present at its row's value in `densities`."""
    mask = rng.random((*densities.shape, position_count)) < densities[..., None]
    return pack_tokens(mask, ROW_COUNT * position_count)


def sample_arrays(rng):
    """Return `q`, `k`, `v` and a cotangent of the output, stacked."""
    return rng.normal(size=(4, PACK_COUNT, SLOT_COUNT, HEAD_COUNT, 8)).astype(np.float32)


def compute_output_and_grads(attention, arrays, queries, keys):
    q, k, v, cotangent = arrays
    output, vjp = jax.vjp(lambda q, k, v: attention(q, k, v, queries, keys), q, k, v)
    return output, vjp(cotangent)


def compute_error_against_reference(attention, arrays, queries, keys):
    """Return the relative error of `attention`. Token sets of equal shapes compile only once."""
    jitted = jax.jit(compute_output_and_grads, static_argnums=0)
    actual = jitted(attention, arrays, queries, keys)
    expected = jitted(reference_attention, arrays, queries, keys)
    return compute_relative_error(actual, expected)


@pytest.mark.parametrize("attention", [tiled_attention, padded_attention])
@given(query_densities=DENSITIES, key_densities=DENSITIES)
def test_kernel_matches_the_reference(attention, query_densities, key_densities):
    rng = np.random.default_rng(0)
    queries = sample_token_set(rng, query_densities)
    keys = sample_token_set(rng, key_densities)
    assert compute_error_against_reference(attention, sample_arrays(rng), queries, keys) < 1e-5


@pytest.mark.parametrize("is_self_attention", [True, False])
def test_splash_matches_the_reference_in_interpret_mode(is_self_attention):
    rng = np.random.default_rng(0)
    densities = np.array([[1, 0, 0.9], [0.02, 0.3, 1]])
    queries = sample_token_set(rng, densities)
    other_tokens = sample_token_set(rng, densities[::-1])
    keys = queries if is_self_attention else other_tokens
    arrays = sample_arrays(rng)

    def apply_kernel(attention):
        # The kernel tests `queries is keys`, which would be false for two arguments of `jit`.
        function = functools.partial(
            compute_output_and_grads, attention, queries=queries, keys=keys
        )
        return jax.jit(function)(arrays)

    actual = apply_kernel(functools.partial(splash_attention, interpret=True))
    assert compute_relative_error(actual, apply_kernel(reference_attention)) < 1e-5


def compute_cudnn_error(position_count, head_size, is_complete, dtype):
    """Return the relative error of `padded_attention` with `cudnn=True`.

    `is_complete` says for the queries, and for the keys, whether they have every position.
    """
    rng = np.random.default_rng(0)
    densities = np.array([[1, 0, 0.3]])

    def make_token_set(has_every_position, densities):
        if has_every_position:
            return make_complete_token_set(1, ROW_COUNT, position_count)
        return sample_token_set(rng, densities, position_count)

    queries = make_token_set(is_complete[0], densities)
    keys = make_token_set(is_complete[1], densities[:, ::-1])
    shape = (4, 1, ROW_COUNT * position_count, HEAD_COUNT, head_size)
    arrays = (rng.normal(size=shape) / 3).astype(dtype)
    attention = functools.partial(padded_attention, cudnn=True)
    return compute_error_against_reference(attention, arrays, queries, keys)


@pytest.mark.parametrize("is_complete", [(False, True), (True, True)])
def test_cudnn_fallback_matches_the_reference_on_complete_rows(is_complete):
    assert compute_cudnn_error(45, 12, is_complete, np.float32) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("is_complete", [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(("position_count", "head_size"), [(45, 12), (192, 32), (1872, 64)])
def test_cudnn_matches_the_reference(position_count, head_size, is_complete):
    assert compute_cudnn_error(position_count, head_size, is_complete, jnp.bfloat16) < 2e-2
