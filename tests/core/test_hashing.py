"""Counter-based random numbers, and hashes of samples."""

import numpy as np

from wfm_jax.core.hashing import fold_in, hash_values, uniform


def test_fold_in_matches_splitmix64():
    # The first two outputs of the reference implementation, from state 0.
    assert fold_in(0, np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_uniform_samples_have_the_moments_of_independent_uniforms():
    samples = uniform(fold_in(0, np.arange(20_000)), "test", 6)
    np.testing.assert_allclose(np.cov(samples.T), np.eye(6) / 12, atol=0.003)
    np.testing.assert_allclose(samples.mean(0), 0.5, atol=0.01)


def test_hash_ignores_the_dtype_and_the_sign_of_zero_and_nan():
    expected = hash_values(np.array([0, np.nan, 1], np.float32))
    assert hash_values(np.array([-0.0, -np.nan, 1])) == expected
