import numpy as np
import pandas as pd

from tests.models.helpers import jit_unoptimized
from wfm_jax.models.packing import make_complete_token_set
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.positions import compute_calendar_features, compute_calendar_phases

SECONDS_PER_DAY = 86_400


def test_calendar_features_match_pandas():
    start = pd.Timestamp("2024-03-14 06:20")
    starts = np.array(
        [
            [start.timestamp(), 1],
            [start.timestamp() + 7 * SECONDS_PER_DAY, 1],
            [22_800, 0],  # 06:20, without a date
        ]
    )

    @jit_unoptimized
    def compute_features(clock):
        tokens = make_complete_token_set(1, 3, 72)
        return compute_calendar_features(clock, tokens, PatchGrid(1, 1440, 20))

    features = compute_features(compute_calendar_phases(starts, SECONDS_PER_DAY)[None])
    dated, next_week, undated = features.reshape(3, 72, 4, 2)

    times = pd.date_range(start, periods=72, freq="20min")
    day_phase = (times.hour + times.minute / 60) / 24
    week_phase = (times.day_of_week - 3 + day_phase) / 7  # the Unix epoch is a Thursday
    year_phase = (times.day_of_year - 1 + day_phase) / 365.25
    angle = 2 * np.pi * np.array([times.minute / 60, day_phase, week_phase, year_phase]).T
    expected = np.stack([np.sin(angle), np.cos(angle)], -1)
    np.testing.assert_allclose(dated[:, :3], expected[:, :3], atol=1e-4)
    np.testing.assert_allclose(dated[:, 3], expected[:, 3], atol=0.02)
    np.testing.assert_allclose(next_week[:, :3], dated[:, :3], atol=1e-4)
    np.testing.assert_allclose(undated[:, :2], dated[:, :2], atol=1e-4)
    assert not undated[:, 2:].any()  # no weekday or day of the year
