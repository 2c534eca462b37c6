"""The provenance that runs and exports record, and recovery from preemption."""

import json

import pandas as pd
import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS, read_metric_history
from wfm_jax.data.dataset import Dataset
from wfm_jax.scaling.study import scoring
from wfm_jax.training import trainer


class SimulatedKill(BaseException):
    """Like SIGKILL, this bypasses every handler that would save a checkpoint."""


def simulate_kill(*_):
    raise SimulatedKill


def test_run_and_export_record_objective_and_dataset(simulated_dataset, trained_run, tmp_path):
    dataset_info = {"fingerprint": Dataset(simulated_dataset).fingerprint, "simulated": True}
    summary = wfm_jax.inspect(trained_run)
    assert summary["objective"] == "masked"
    assert summary["step"] == 20
    assert summary["dataset"] == dataset_info
    assert summary["provenance"]["data"] == str(simulated_dataset)

    wfm_jax.export(trained_run, tmp_path)
    training = json.loads((tmp_path / "export.json").read_text())["training"]
    assert training.items() >= (dataset_info | {"objective": "masked", "step": 20}).items()
    card = " ".join((tmp_path / "README.md").read_text().split())
    assert "`masked` objective for 20 steps" in card
    assert dataset_info["fingerprint"] in card


def test_effective_rank_is_logged_at_every_evaluation(trained_run):
    ranks = {
        record["step"]: record["rankme"]
        for record in read_metric_history(trained_run)
        if "rankme" in record
    }
    assert list(ranks) == [10, 20]
    assert all(1 < rank <= 16 for rank in ranks.values())


def test_final_evaluation_is_repeated_after_preemption(
    simulated_dataset, trained_run, tmp_path, monkeypatch
):
    calls = iter([trainer.compute_validation_metrics, simulate_kill])
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(
            trainer, "compute_validation_metrics", lambda *arguments: next(calls)(*arguments)
        )
        wfm_jax.pretrain("lsm2", simulated_dataset, tmp_path, set=TINY_SETTINGS)
    assert [record["step"] for record in read_metric_history(tmp_path) if "val_loss" in record] == [
        10
    ]
    wfm_jax.pretrain("lsm2", simulated_dataset, tmp_path, set=TINY_SETTINGS)
    assert read_metric_history(tmp_path) == read_metric_history(trained_run)


@pytest.mark.slow
def test_study_preempted_during_scoring_scores_on_restart(simulated_dataset, tmp_path, monkeypatch):
    config = {"recipe": "lsm2", "set": TINY_SETTINGS, "grid": {"seed": [0, 1]}, "eval": ["age"]}
    wfm_jax.study(config, simulated_dataset, tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(scoring, "cross_validate_probes", simulate_kill)
        wfm_jax.study(config, simulated_dataset, tmp_path / "interrupted")
    wfm_jax.study(config, simulated_dataset, tmp_path / "interrupted")
    actual = pd.read_csv(tmp_path / "interrupted" / "runs.csv")
    expected = pd.read_csv(tmp_path / "uninterrupted" / "runs.csv")
    pd.testing.assert_frame_equal(actual, expected)
    assert actual["age_mae"].notna().all()


@pytest.mark.slow
def test_finetuned_export_records_pretraining_and_scratch_export_does_not(
    simulated_dataset, trained_run, tmp_path
):
    wfm_jax.simulate("lsm2", 60, tmp_path / "new", days=3, channels=2, seed=2)
    wfm_jax.finetune(trained_run, tmp_path / "new", "age", tmp_path / "run", set={"train.steps": 1})

    def export_run(run_name, export_name):
        directory = tmp_path / export_name
        wfm_jax.export(tmp_path / run_name, directory)
        training = json.loads((directory / "export.json").read_text())["training"]
        return training.get("earlier"), (directory / "README.md").read_text()

    earlier, card = export_run("run", "tuned")
    assert "`masked`" in card
    assert "`age`" in card
    stages = [(stage["objective"], stage["step"], stage["fingerprint"]) for stage in earlier]
    assert stages == [("masked", 20, Dataset(simulated_dataset).fingerprint)]
    earlier, card = export_run("run/scratch", "scratch")
    assert not earlier
    assert "`masked`" not in card
