import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax import export

from tests.models.helpers import jit_unoptimized
from wfm_jax.models.layers.mamba import MambaBlock, MambaMixer
from wfm_jax.models.layers.matmul import apply_matmul
from wfm_jax.models.layers.selective_scan import apply_selective_scan
from wfm_jax.models.packing import PAD, TokenSet
from wfm_jax.models.route import Route
from wfm_jax.models.transformer import TransformerConfig
from wfm_jax.training.flops import count_jaxpr_flops

PACKED_LENGTH = 75
WIDTH = 20
SHAPE = TransformerConfig(WIDTH, depth=4, heads=1)
ROW_LENGTHS = st.lists(st.lists(st.integers(0, PACKED_LENGTH), max_size=6), min_size=2, max_size=2)
SEEDS = st.integers(0, 2**16)


def make_row_indices(row_lengths):
    """Return each slot's row index for rows of these lengths, truncated or padded to fit a pack."""
    row = np.full((len(row_lengths), PACKED_LENGTH), PAD, np.int32)
    for pack_index, lengths in enumerate(row_lengths):
        indices = np.arange(len(lengths)).repeat(lengths)[:PACKED_LENGTH]
        row[pack_index, : len(indices)] = indices
    return row


def assert_trees_close(actual, expected, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.abs(np.float32(a) - b).max() <= tolerance * np.abs(b).max()


def compute_output_and_gradients(function, inputs, cotangent):
    y, vjp = jax.vjp(function, *inputs)
    return y, vjp(cotangent.astype(y.dtype))


@functools.partial(jax.vmap, in_axes=(0, 0, None, 0, 0, 0))
def apply_reference_scan(x, dt, A, B, C, row):
    def update_state(state, inputs):
        x, dt, B, C, is_row_start = inputs
        state *= jnp.where(is_row_start, 0, jnp.exp(-dt * A))[:, None, None]
        state += dt[:, None, None] * B[:, None] * x[:, None]
        return state, C @ state

    initial_state = jnp.zeros((x.shape[1], B.shape[1], x.shape[2]))
    return jax.lax.scan(update_state, initial_state, (x, dt, B, C, row != jnp.roll(row, 1)))[1]


@jit_unoptimized
def differentiate_both_scans(inputs, row, cotangent):
    def differentiate_scan(scan):
        return compute_output_and_gradients(lambda *arrays: scan(*arrays, row), inputs, cotangent)

    return differentiate_scan(apply_selective_scan), differentiate_scan(apply_reference_scan)


@given(ROW_LENGTHS, SEEDS, st.sampled_from([0.001, 0.1, 2.0]))
@example([[PACKED_LENGTH], [32, 32, 1, 1]], 0, 0.001)
@example([[31, 2, 31], [1, 64]], 0, 0.1)
def test_chunked_scan_and_its_gradients_equal_the_recurrence(row_lengths, seed, max_dt):
    rng = np.random.default_rng(seed)
    x, cotangent = rng.normal(size=(2, 2, PACKED_LENGTH, 3, 4))
    B, C = rng.normal(size=(2, 2, PACKED_LENGTH, 5))
    dt = rng.uniform(0, max_dt, (2, PACKED_LENGTH, 3))
    A = np.array([1.0, 4.0, 16.0])
    row = make_row_indices(row_lengths)
    actual, expected = differentiate_both_scans((x, dt, A, B, C), row, cotangent)
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("width", [2, 5])
def test_custom_matmul_gradients_match_the_closed_form(width):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 4, 3))
    kernel = rng.standard_normal((3, width))
    cotangent = rng.standard_normal((2, 4, width))
    differentiate = jit_unoptimized(functools.partial(compute_output_and_gradients, apply_matmul))
    expected = (x @ kernel, cotangent @ kernel.T, np.einsum("gnd,gne->de", x, cotangent))
    assert_trees_close(differentiate((x, kernel), cotangent), expected)


def apply_silu(x):
    return x / (1 + np.exp(-x))


def apply_reference_conv(params, x):
    channels = zip(x.T, params["taps"].T, strict=True)
    y = np.stack([np.convolve(values, kernel)[: len(x)] for values, kernel in channels], 1)
    return apply_silu(y + params["bias"])


def apply_reference_mixer(params, x):
    """Apply the mixer to one row, one token at a time, in float64."""
    selection = x @ params["select"]["kernel"]
    B, C = np.split(apply_reference_conv(params["select_taps"], selection[:, :32]), 2, axis=1)
    dt = np.logaddexp(0, selection[:, 32:] + params["step_bias"])
    values = apply_reference_conv(params["value_taps"], x @ params["value"]["kernel"])
    values = values.reshape(*dt.shape, -1)
    state = 0
    outputs = []
    for t, value in enumerate(values):
        decay = np.exp(-dt[t] * np.exp(params["log_rate"]))
        state = decay[:, None, None] * state + np.einsum("h,hp,s->hps", dt[t], value, B[t])
        outputs.append(state @ C[t] + params["skip"][:, None] * value)
    y = np.reshape(outputs, (len(x), -1)) * apply_silu(x @ params["up"]["kernel"])
    y *= params["norm"]["scale"] / np.sqrt((y**2).mean(1, keepdims=True) + 1e-5)
    return y @ params["out"]["kernel"]


def apply_reference_block(params, x):
    y = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
    y = y * params["mixer_norm"]["scale"] + params["mixer_norm"]["bias"]
    forward = apply_reference_mixer(params["forward"], y)
    backward = apply_reference_mixer(params["reversed"], y[::-1])[::-1]
    return x + (forward + backward) / 2


def make_token_set(row):
    return TokenSet(row, row, row_count=6, position_count=PACKED_LENGTH)


@jit_unoptimized(static_argnums=3)
def apply_block(params, x, row, dtype):
    block = MambaBlock(SHAPE, Route(dtype=dtype))
    return block.apply({"params": params}, x.astype(dtype), make_token_set(row))[0]


@pytest.fixture(scope="module")
def params():
    """Random parameters, so no scale is 1 and no bias is 0, with a decay that spans many chunks."""
    inputs = (np.zeros((1, 1, WIDTH)), make_token_set(np.zeros((1, 1), np.int32)))
    shapes = jax.eval_shape(MambaBlock(SHAPE, Route()).init, jax.random.key(0), *inputs)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape), shapes["params"])
    for direction in ("forward", "reversed"):
        params[direction]["step_bias"] -= 3
    return params


@given(ROW_LENGTHS, SEEDS, st.sampled_from([np.nan, np.inf, 1e30]))
@example([[PACKED_LENGTH], [1, 2, 3, 26, 32]], 0, np.nan)
def test_each_packed_row_matches_the_unpacked_reference(params, row_lengths, seed, padding_value):
    row = make_row_indices(row_lengths)
    x = np.random.default_rng(seed).normal(size=(2, PACKED_LENGTH, WIDTH))
    x[row == PAD] = padding_value
    y = np.asarray(apply_block(params, x, row, "float32"))
    assert np.isfinite(y).all()
    for pack_index, pack_rows in enumerate(row):
        for row_index in set(pack_rows) - {PAD}:
            slots = (pack_index, pack_rows == row_index)
            assert_trees_close(y[slots], apply_reference_block(params, x[slots]))


def test_row_output_is_bitwise_independent_of_other_rows(params):
    row = make_row_indices([[13, 40, 10], [33, 2, 35]])
    x, other_x = np.random.default_rng(0).normal(size=(2, 2, PACKED_LENGTH, WIDTH))
    changed_x = np.where(row[..., None] == 1, x, other_x)
    before = np.asarray(apply_block(params, x, row, "float32"))
    after = np.asarray(apply_block(params, changed_x, row, "float32"))
    np.testing.assert_array_equal(before[row == 1], after[row == 1])


def test_bfloat16_stays_close_to_float32(params):
    row = make_row_indices([[PACKED_LENGTH], [40, 30]])
    x = np.random.default_rng(0).normal(size=(2, PACKED_LENGTH, WIDTH))
    actual = apply_block(params, x, row, "bfloat16")
    assert actual.dtype == jnp.bfloat16
    assert_trees_close(actual, np.asarray(apply_block(params, x, row, "float32")), tolerance=0.03)


def test_flops_at_a_symbolic_length_are_linear_in_it(params):
    def differentiate_mixer(params, x, row):
        def apply_mixer(params, x):
            return MambaMixer(Route()).apply({"params": params}, x, row)

        return compute_output_and_gradients(apply_mixer, (params, x), x)

    (length,) = export.symbolic_shape("n")
    x = jax.ShapeDtypeStruct((1, length, WIDTH), "float32")
    row = jax.ShapeDtypeStruct((1, length), "int32")
    jaxpr = jax.make_jaxpr(differentiate_mixer)(params["forward"], x, row).jaxpr
    formula = str(count_jaxpr_flops(jaxpr))

    def count_flops(length):
        return eval(formula, {"n": length, "floordiv": np.floor_divide})

    assert count_flops(64_000) == 1000 * count_flops(64) > 0
