import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.helpers import jit_unoptimized
from wfm_jax.models.layers.rotary import apply_rope


def test_attention_logit_depends_only_on_the_time_difference():
    q, k = np.random.default_rng(0).normal(size=(2, 1, 1, 1, 8)).astype("f4")

    @jit_unoptimized
    def compute_dot_product(query_times, key_times):
        return (apply_rope(q, query_times) * apply_rope(k, key_times)).sum()

    def compute_logit(query_time, key_time):
        times = (np.full((1, 1), time, "f4") for time in (query_time, key_time))
        return float(compute_dot_product(*times))

    assert compute_logit(3, 10) == pytest.approx(compute_logit(103, 110), abs=1e-4)
    assert compute_logit(3, 11) != pytest.approx(compute_logit(103, 110), abs=1e-4)
    assert compute_logit(5, 5) == pytest.approx((q * k).sum(), abs=1e-5)


@given(st.integers(0, 767))
def test_rope_is_multiplication_by_a_complex_phase(time):
    x = np.linspace(-1, 2, 8, dtype=np.float32)
    expected = (x[:4] + 1j * x[4:]) * np.exp(1j * time / 10_000 ** (np.arange(4) / 4))
    actual = apply_rope(x.reshape(1, 1, 1, 8), np.full((1, 1), time, np.float32)).ravel()
    np.testing.assert_allclose(actual, np.r_[expected.real, expected.imag], atol=1e-4)
