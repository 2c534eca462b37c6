import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import compute_relative_error
from wfm_jax.models.layers.convolution import MaskedBatchNorm, apply_conv, apply_depthwise_conv
from wfm_jax.models.route import Route
from wfm_jax.training.flops import count_jaxpr_flops


@pytest.mark.parametrize(
    ("kernel_shape", "stride"), [((3, 4, 8), 1), ((3, 4, 8), 2), ((5, 1, 4), 2)]
)
def test_flops_with_gradients_are_three_times_the_forward_flops(kernel_shape, stride):
    def sum_outputs(x, kernel):
        return apply_conv(x, kernel, stride).sum()

    trace = jax.make_jaxpr(jax.value_and_grad(sum_outputs, (0, 1)))
    jaxpr = trace(np.ones((1, 64, 4)), np.ones(kernel_shape)).jaxpr
    assert count_jaxpr_flops(jaxpr) == 3 * 2 * np.prod(kernel_shape) * 64 // stride


@settings(max_examples=6)
@given(st.integers(1, 12), st.sampled_from([3, 5]), st.sampled_from([1, 2]))
def test_unrolled_depthwise_conv_equals_a_grouped_convolution(length, kernel_size, stride):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, length, 3))
    kernel = rng.normal(size=(kernel_size, 3))
    expected = jax.lax.conv_general_dilated(
        x,
        kernel[:, None],
        (stride,),
        "SAME",
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=3,
    )
    route = Route(unroll_depthwise_conv=True)
    actual = jax.jit(apply_depthwise_conv, static_argnums=(2, 3))(x, kernel, stride, route)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_masked_batch_norm_and_its_gradient_match_the_reference():
    rng = np.random.default_rng(0)
    x, cotangent = rng.normal(2, 3, (2, 8, 5, 3)).astype("f4")
    mask = rng.random((8, 5, 1)) < 0.7
    norm = MaskedBatchNorm(Route(reduction_splits=8))
    variables = norm.init(jax.random.key(0), x, mask)

    def apply_norm(x):
        return norm.apply(variables, x, mask.astype("f4"), mutable=["batch_stats"])[0]

    def apply_reference(x):
        return (x - x.mean((0, 1), where=mask)) / (x.var((0, 1), where=mask) + 1e-5) ** 0.5

    def compute_value_and_gradient(function):
        return jax.jit(jax.value_and_grad(lambda x: (function(x) * cotangent).sum()))(x)

    expected = compute_value_and_gradient(apply_reference)
    assert compute_relative_error(compute_value_and_gradient(apply_norm), expected) < 1e-5
