"""On held-out simulated subjects, each pretraining objective beats an untrained encoder."""

import pytest

import wfm_jax

SETTINGS = {"model.size": "4xs", "model.patch": 60, "train.steps": 800, "train.warmup": 50}
SLOW_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2)]
LONG_OBJECTIVES = [pytest.param(name, marks=pytest.mark.long) for name in ("contrastive", "jepa")]


@pytest.fixture(scope="module")
def large_dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("large_dataset") / "data"
    wfm_jax.simulate("lsm2", 1500, path, days=3, channels=2)
    return path


@pytest.mark.parametrize("seed", [0, *SLOW_SEEDS])
@pytest.mark.parametrize("objective", ["masked", *LONG_OBJECTIVES])
def test_trained_encoder_beats_untrained_encoder(large_dataset, tmp_path, objective, seed):
    settings = SETTINGS | {"objective": objective, "seed": seed}
    final_metrics = wfm_jax.pretrain("lsm2", large_dataset, tmp_path, set=settings)
    rows = wfm_jax.probe(tmp_path, large_dataset, "resting_heart_rate")["rows"]
    untrained = next(
        row for row in rows if (row["features"], row["metric"]) == ("untrained", "mae")
    )
    assert untrained["people"] == pytest.approx(300, rel=0.15)  # Only the held-out fold.
    assert untrained["difference"]["high"] < 0
    assert final_metrics["rankme"] > 3
