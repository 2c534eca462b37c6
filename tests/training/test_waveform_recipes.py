"""Waveform recipes with other objectives than their own, and training with paired channels."""

import jax
import numpy as np
import pytest

import wfm_jax
from tests.helpers import get_state_digest, read_metric_history
from wfm_jax import InputError
from wfm_jax.models import resnet
from wfm_jax.models.route import Route
from wfm_jax.objectives.base import apply_objective, initialize_objective
from wfm_jax.objectives.cross_modal import CrossModal
from wfm_jax.training.packing import make_batch
from wfm_jax.training.run import Run

SMALL_SETTINGS = {
    "model.size": "5xs",
    "train": {"batch": 16, "steps": 150, "warmup": 10, "lr": 0.01, "log_every": 25},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "objective"), [("papagei-s", "measures"), ("patch-ecg", "jepa")]
)
def test_loss_decreases_and_a_branch_equals_its_parent(tmp_path, recipe, objective):
    dataset_path = tmp_path / "data"
    parent = tmp_path / "parent"
    branch = tmp_path / "branch"
    settings = SMALL_SETTINGS | {"objective": objective}
    wfm_jax.simulate(recipe, 40, dataset_path, segments=6)
    wfm_jax.pretrain(recipe, dataset_path, parent, set=settings)
    wfm_jax.pretrain(recipe, dataset_path, branch, branch_from=parent, set=settings)

    records = read_metric_history(parent)
    assert records[-1]["loss"] < 0.95 * records[0]["loss"]
    assert records[-1]["rankme"] > 1
    assert records[-1]["dispersion"] > 0
    assert get_state_digest(branch) == get_state_digest(parent)


@pytest.mark.parametrize(
    ("recipe", "objective", "key"),
    [
        ("papagei-s", "masked", "model.backbone"),
        ("lsm2", "morphology", "segments.measures"),
        ("lsm2", "cross_modal", "data.paired"),
    ],
)
def test_incompatible_objective_names_the_key_to_change(
    simulated_dataset, tmp_path, recipe, objective, key
):
    settings = {"objective": objective, "model.patch": 60}
    with pytest.raises(InputError, match=key):
        wfm_jax.pretrain(recipe, simulated_dataset, tmp_path, set=settings)


@pytest.mark.slow
def test_cross_modal_objective_learns_from_a_frozen_partner(tmp_path):
    dataset_path = tmp_path / "data"
    ecg_run = tmp_path / "ecg"
    ppg_run = tmp_path / "ppg"
    settings = SMALL_SETTINGS | {
        "objective": "cross_modal",
        "train.lr": 0.002,
        "model": {"width": 8, "depth": 8, "dropout": 0},
    }
    wfm_jax.simulate("papagei-p", 40, dataset_path, set={"segments.signal": ""})
    wfm_jax.pretrain("papagei-p", dataset_path, ecg_run, set=settings | {"data.paired": "ppg"})
    frozen_settings = settings | {"data.paired_run": ecg_run}
    wfm_jax.pretrain("papagei-p", dataset_path, ppg_run, set=frozen_settings)

    for run, channel_name in ((ecg_run, "ecg"), (ppg_run, "ppg")):
        assert Run(run).inputs.channel_names == [channel_name]
        records = read_metric_history(run)
        assert records[-1]["loss"] < 0.95 * records[0]["loss"]

    ecg_variables = Run(ecg_run).load_variables()
    ppg_variables = Run(ppg_run).load_variables()
    for collection in ("params", "batch_stats"):
        partner = ppg_variables[collection]["partner"]
        jax.tree.map(np.testing.assert_array_equal, partner, ecg_variables[collection]["encoder"])

    rows = wfm_jax.probe(ppg_run, dataset_path, "heart_rate")["rows"]
    assert {"model", "engineered", "random convolutions"} <= {row["features"] for row in rows}


def test_recordings_too_short_for_morphology_are_refused(tmp_path):
    np.savez(tmp_path / "clips.npz", ppg=np.random.default_rng(0).normal(size=(20, 300)))
    wfm_jax.ingest(tmp_path / "clips.npz", "papagei-s", tmp_path / "data", rate=125)
    with pytest.raises(InputError, match="no window has the measures"):
        wfm_jax.pretrain("papagei-s", tmp_path / "data", tmp_path / "run")


def test_encoder_and_partner_draw_different_dropout_masks():
    def build_encoder():
        return resnet.build(1, 32, Route(), "5xs", 32, depth=1)

    objective = CrossModal(build_encoder(), partner=build_encoder(), projection=2)
    values = np.random.default_rng(0).normal(size=(1, 4, 1, 32)).astype(np.float32)
    batch = make_batch(
        values,
        token_masks={"visible": np.ones((1, 4, 1), bool)},
        bucket={"visible": 4},
        keys=np.arange(4, dtype=np.uint32)[None],
        paired=values,
    )

    @jax.jit
    def compute_max_differences(batch):
        """With equal inputs and weights, only dropout can make the two projections differ."""
        params, buffers, _ = initialize_objective(objective, jax.random.key(0), batch)
        params["partner"] = params["encoder"]
        params["partner_projector"] = params["projector"]
        params["partner_head"] = params["head"]
        differences = []
        for training in (True, False):
            outputs, _ = apply_objective(objective, params, buffers, {}, batch, training)
            differences.append(abs(outputs["projection"] - outputs["partner_projection"]).max())
        return differences

    train_difference, eval_difference = compute_max_differences(batch)
    assert train_difference > 1e-3
    assert eval_difference < 1e-5
