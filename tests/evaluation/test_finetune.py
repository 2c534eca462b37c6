import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import compute_relative_error, get_state_digest
from wfm_jax import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.training.run import Run

EARLY_STOPPING_SETTINGS = {
    "train.steps": 2000,
    "train.eval_every": 10,
    "train.patience": 2,
    "train.lr": 0.01,
}


def load_encoder_params(run_path):
    return Run(run_path).load_variables()["params"]["encoder"]


@pytest.mark.long
def test_fine_tuning_keeps_its_best_step_and_is_compared_with_scratch(
    simulated_dataset, trained_run, tmp_path
):
    def finetune_on(target):
        return wfm_jax.finetune(
            trained_run, simulated_dataset, target, tmp_path, set=EARLY_STOPPING_SETTINGS
        )

    rows = finetune_on("resting_heart_rate")["rows"]
    mae = {row["features"]: row["value"] for row in rows if row["metric"] == "mae"}
    assert {"model", "scratch", "frozen", "engineered", "demographics", "constant"} <= mae.keys()
    assert mae["model"] < mae["constant"]

    run = Run(tmp_path)
    records = run.read_metrics()
    losses = {record["step"]: record["val_loss"] for record in records if "val_loss" in record}
    assert run.best_step == min(losses, key=losses.get) == max(losses) - 20
    state_digest = get_state_digest(tmp_path)
    assert finetune_on("resting_heart_rate")["rows"] == rows
    assert get_state_digest(tmp_path) == state_digest
    with pytest.raises(InputError, match="starting weights and labels"):
        finetune_on("age")
    with pytest.raises(InputError, match="not seen in pretraining"):
        wfm_jax.finetune(trained_run, simulated_dataset, "age", tmp_path / "other", holdout=1)


def test_fine_tuning_inherits_the_encoder_weights_and_training_subjects(
    trained_run, simulated_dataset, tmp_path
):
    wfm_jax.simulate("lsm2", 60, tmp_path / "new", days=3, channels=2, seed=2)
    settings = EARLY_STOPPING_SETTINGS | {"train.steps": 1, "train.lr": 0}
    wfm_jax.finetune(trained_run, tmp_path / "new", "age", tmp_path / "run", set=settings)
    pretrained = load_encoder_params(trained_run)
    assert compute_relative_error(load_encoder_params(tmp_path / "run"), pretrained) == 0
    assert compute_relative_error(load_encoder_params(tmp_path / "run/scratch"), pretrained) > 0
    expected_seen_count = wfm_jax.probe(trained_run, simulated_dataset, "age")["seen"]
    assert wfm_jax.probe(tmp_path / "run", simulated_dataset, "age")["seen"] == expected_seen_count


@pytest.mark.parametrize(
    ("options", "message"),
    [({"set": {"model.patch": 30}}, "keeps the model"), ({"holdout": -1}, "held-out fold")],
)
def test_changed_model_or_no_holdout_raises(
    trained_run, simulated_dataset, tmp_path, options, message
):
    with pytest.raises(InputError, match=message):
        wfm_jax.finetune(trained_run, simulated_dataset, "age", tmp_path, **options)


@pytest.mark.slow
def test_several_targets_with_missing_labels_train_jointly(tmp_path):
    data = tmp_path / "data"
    wfm_jax.simulate("deepheart", 200, data, days=7)
    resting = Dataset(data).read_labels()["resting_heart_rate"]
    labels = pd.DataFrame({"rate": resting, "fast": np.where(resting > 63, "yes", "no")})
    is_missing = np.random.default_rng(0).random(labels.shape) < 0.4
    wfm_jax.label(data, labels.mask(is_missing).reset_index())
    settings = {"model.size": "5xs", "train.steps": 40, "objective": "variability"}
    wfm_jax.pretrain("deepheart", data, tmp_path / "run", set=settings)
    result = wfm_jax.finetune(
        tmp_path / "run", data, ["rate", "fast"], tmp_path / "tuned", set={"train.steps": 300}
    )
    scores = {(row["features"], row["metric"]): row["value"] for row in result["rows"]}
    assert scores["model", "auroc"] > 0.85
    assert scores["model", "mae"] < 0.6 * scores["constant", "mae"]
    wfm_jax.export(tmp_path / "tuned", tmp_path / "export")
