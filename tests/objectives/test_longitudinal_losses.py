"""The losses of the recipes for days and weeks, against closed forms and libraries."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import mean_pinball_loss

import wfm_jax
from tests.helpers import read_metric_history
from wfm_jax.objectives.contrastive import Contrastive
from wfm_jax.objectives.forecast import QUANTILES, compute_mse_and_pinball_loss
from wfm_jax.objectives.losses.sigreg import compute_sigreg
from wfm_jax.objectives.pretext import compute_variability
from wfm_jax.objectives.supervised import Supervised
from wfm_jax.training.run import Run


def make_rng():
    return np.random.default_rng(0)


def compute_epps_pulley(x):
    pair_term = np.sqrt(2 * np.pi) * np.exp(-((x[:, None] - x) ** 2) / 2).mean()
    cross_term = 2 * np.sqrt(np.pi) * np.exp(-(x**2) / 4).mean()
    return len(x) * (pair_term - cross_term + np.sqrt(2 * np.pi / 3))


def test_sigreg_matches_the_closed_form_epps_pulley_statistic():
    z = make_rng().normal(0.3, 0.6, (40, 3)).astype("f4")
    example_mask = np.arange(40) < 32
    directions = np.array([[1, 0, 0], [0.6, 0, -0.8]], "f4")
    sigreg = jax.jit(compute_sigreg)
    expected = np.mean([compute_epps_pulley(z[example_mask] @ unit) for unit in directions])
    assert sigreg(z, example_mask, directions) == pytest.approx(expected, rel=1e-3)
    collapsed = compute_epps_pulley(np.zeros(32))
    assert sigreg(0 * z, example_mask, directions) == pytest.approx(collapsed, rel=1e-3)


def test_forecast_loss_is_the_squared_error_plus_five_pinball_losses():
    target, forecast = make_rng().normal(size=(2, 50))
    pinball_loss = sum(mean_pinball_loss(target, forecast, alpha=float(q)) for q in QUANTILES)
    expected = np.mean((target - forecast) ** 2) + pinball_loss
    actual = jax.jit(compute_mse_and_pinball_loss)(target - forecast).mean()
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("window", [2, 7, 30])
def test_variability_is_the_mean_absolute_successive_difference(window):
    x = np.where(make_rng().random(24) < 0.3, np.nan, make_rng().normal(size=24))
    compute = jax.jit(compute_variability, static_argnums=(2, 3))
    variability, target_mask = compute(x, ~np.isnan(x), window, 4)
    for column in range(6):
        start = 4 * column + (4 - window) // 2
        differences = np.abs(np.diff(x[max(start, 0) : start + window]))
        assert target_mask[column] == np.isfinite(differences).any()
        if target_mask[column]:
            assert variability[column] == pytest.approx(np.nanmean(differences), rel=1e-4)


def test_koleo_uses_the_nearest_other_subject_within_each_view():
    z = make_rng().normal(size=(12, 4))
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    subject = np.repeat([0, 1, 2, 3, 0, 4], 2)
    outputs = {"projection": z, "subject": subject, "nonempty_mask": np.ones(12, bool)}
    with_koleo = jax.jit(Contrastive(None, koleo=0.2).loss)(outputs)
    without_koleo = jax.jit(Contrastive(None, koleo=0).loss)(outputs)
    same_subject_penalty = np.where(subject[::2, None] == subject[::2], np.inf, 0)
    distances = [(cdist(z[view::2], z[view::2]) + same_subject_penalty).min(1) for view in (0, 1)]
    assert with_koleo - without_koleo == pytest.approx(-0.2 * np.log(distances).mean(), abs=1e-5)


def test_supervised_tasks_have_equal_weight_despite_missing_labels():
    error = make_rng().random((9, 3))
    scored = np.ones((9, 3), bool)
    scored[2:, 0] = False
    loss = jax.jit(Supervised(None, outputs=3, tasks="0n 1c 1c").loss)
    expected = (error[:2, 0].mean() + error[:, 1:].mean()) / 2
    assert loss({"error": error * scored, "scored": scored}) == pytest.approx(expected)
    scored[:, 0] = False
    assert loss({"error": error * scored, "scored": scored}) == pytest.approx(error[:, 1:].mean())


@pytest.mark.slow
def test_sigreg_prevents_collapse_without_a_teacher(simulated_dataset, tmp_path):
    def train_jepa(run_name, sigreg_weight):
        settings = {
            "objective": "jepa",
            "objectives.jepa.sigreg": sigreg_weight,
            "model.patch": 60,
            "model.size": "4xs",
            "train.steps": 400,
            "train.lr": 0.01,
        }
        wfm_jax.pretrain("lsm2", simulated_dataset, tmp_path / run_name, set=settings)
        return read_metric_history(tmp_path / run_name)[-1]

    regularized = train_jepa("regularized", 0.05)
    collapsed = train_jepa("collapsed", 1e-9)
    assert collapsed["loss"] < 1e-3  # constant targets are predicted perfectly
    assert regularized["loss"] > 0.1
    assert regularized["rankme"] > collapsed["rankme"]
    assert not Run(tmp_path / "regularized").functions.abstract_state["teacher"]


@pytest.mark.slow
def test_step2heart_embedding_is_independent_of_heart_rate(tmp_path):
    wfm_jax.simulate("step2heart", 20, tmp_path / "data", days=1, channels=2)
    settings = {"model.size": "5xs", "train.steps": 2}
    wfm_jax.pretrain("step2heart", tmp_path / "data", tmp_path / "run", set=settings)
    model = wfm_jax.load(tmp_path / "run")
    assert model.channels == ["steps"]
    steps = make_rng().poisson(9, 128)

    def embed_with_heart_rate(resting_rate):
        return model.embed({"steps": steps, "heart_rate": resting_rate + steps}, 1 / 60)

    np.testing.assert_array_equal(embed_with_heart_rate(50), embed_with_heart_rate(150))
