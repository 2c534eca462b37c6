import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.models.helpers import jit_unoptimized
from wfm_jax.models.patches import PatchGrid, interpolate_gaps

jit_interpolate_gaps = jit_unoptimized(interpolate_gaps)


@given(st.integers(1, 7), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3))
def test_patches_are_zero_padded_blocks_of_the_grid(channels, height, patch, columns):
    grid = PatchGrid(channels, patch * columns, patch, height=height)
    x = 1.0 + np.arange(channels * grid.samples).reshape(channels, -1)
    patches = grid.to_patches(x)
    for position, values in enumerate(patches):
        band, column = divmod(position, columns)
        block = x[band * height :, column * patch :][:height, :patch].ravel()
        np.testing.assert_array_equal(values, np.pad(block, (0, grid.size - len(block))))
    np.testing.assert_array_equal(grid.from_patches(patches), x)


@given(st.lists(st.booleans(), min_size=12, max_size=12).map(np.array))
def test_interpolate_gaps_matches_numpy(observed):
    index = np.arange(12)
    x = np.sin(index)
    interpolated, new_observed = jit_interpolate_gaps(np.where(observed, x, np.nan), observed)
    assert new_observed.all() == observed.any()
    assert np.isfinite(interpolated).all()
    if observed.any():
        expected = np.interp(index, index[observed], x[observed])
        np.testing.assert_allclose(interpolated, expected, atol=1e-6)
