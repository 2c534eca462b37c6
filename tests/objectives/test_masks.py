import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wfm_jax import InputError
from wfm_jax.core.hashing import fold_in
from wfm_jax.models.patches import PatchGrid
from wfm_jax.objectives.masks import Masking

KEYS = fold_in(0, np.arange(3000))
LSM2_MASKING = Masking(patches=0.8, times=0.5, channels=0.5)


def draw_scored_mask(masking, grid, keys=KEYS):
    """Return the scored tokens of fully observed rows."""
    return masking(grid, np.ones((len(keys), grid.positions), bool), keys)["scored"]


def test_strategies_are_equally_likely_and_mask_their_ratios():
    masking = Masking(patches=0.8, times=0.5, channels=0.4)
    masked = draw_scored_mask(masking, PatchGrid(26, 1440, 20)).reshape(-1, 26, 72)
    by_time = (masked == masked[:, :1]).all((1, 2))
    by_channel = (masked == masked[:, :, :1]).all((1, 2))
    by_patch = ~by_time & ~by_channel
    for rows, mask_ratio in ((by_time, 0.5), (by_channel, 0.4), (by_patch, 0.8)):
        assert rows.mean() == pytest.approx(1 / 3, abs=0.03)
        assert masked[rows].mean() == pytest.approx(mask_ratio, abs=0.01)


def test_row_mask_depends_only_on_its_key():
    grid = PatchGrid(3, 100, 5)
    expected = draw_scored_mask(LSM2_MASKING, grid)[40:50]
    np.testing.assert_array_equal(draw_scored_mask(LSM2_MASKING, grid, KEYS[40:50]), expected)


def test_channel_masking_is_disabled_for_a_single_channel():
    grid = PatchGrid(1, 1440, 20)
    assert not draw_scored_mask(LSM2_MASKING, grid).all(1).any()
    with pytest.raises(InputError, match="No token would be masked"):
        draw_scored_mask(Masking(channels=0.5), grid)


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_chunk_and_future_masks_are_intervals_of_time(seed, observed_fraction):
    grid = PatchGrid(3, 40, 1)
    keys = fold_in(seed, np.arange(4))
    observed = np.random.default_rng(seed).random((4, 120)) < observed_fraction

    def to_time_major(mask):
        return mask.reshape(4, 3, 40).swapaxes(1, 2).reshape(4, -1)

    masks = Masking(chunks=0.7)(grid, observed, keys)
    assert (masks["visible"] ^ masks["scored"] == observed).all()
    rows = zip(to_time_major(observed), to_time_major(masks["scored"]), strict=True)
    for row_observed, scored in rows:
        assert abs(scored.sum() - 0.7 * row_observed.sum()) <= 3
        assert np.count_nonzero(np.diff(scored[row_observed])) <= 6  # three visible chunks

    masks = Masking(future=5)(grid, observed, keys)
    column = np.arange(120) % 40
    for visible, scored in zip(masks["visible"], masks["scored"], strict=True):
        if scored.any():
            assert column[visible].max(initial=-1) < column[scored].min()
            assert np.ptp(column[scored]) < 5


def test_span_masking_keeps_the_ratio_with_fewer_transitions():
    grid = PatchGrid(1, 200, 1)
    independent_mask = draw_scored_mask(Masking(times=0.3), grid)
    span_mask = draw_scored_mask(Masking(times=0.3, span=9), grid)
    assert span_mask.mean() == pytest.approx(0.3, abs=0.01)
    expected_transition_rate = np.diff(independent_mask).mean() * np.mean(1 / np.arange(1, 10))
    assert np.diff(span_mask).mean() == pytest.approx(expected_transition_rate, rel=0.05)
