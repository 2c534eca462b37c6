import html
import re
import shutil

import pandas as pd
import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS, get_state_digest
from wfm_jax import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.recipes import load_training_config
from wfm_jax.scaling.study.planner import plan_runs
from wfm_jax.training import trainer
from wfm_jax.training.input_pipeline import iterate_batches


def make_study_config(grid, **entries):
    overrides = TINY_SETTINGS | {"train.save_every": 1000}
    return {"recipe": "lsm2", "set": overrides, "grid": grid, **entries}


def test_branches_cost_less_and_equal_independent_runs(
    simulated_dataset, trained_run, tmp_path, monkeypatch
):
    config = make_study_config({"train.steps": [10, 20, 40, 80]})
    output_directory = tmp_path / "study"
    estimate = wfm_jax.study(config, simulated_dataset, output_directory, dry_run=True)
    assert not output_directory.exists()
    assert estimate["seconds"] > 0

    step_flops = []

    def iterate_and_count_flops(*arguments):
        for step_input in iterate_batches(*arguments):
            step_flops.append(step_input.flops)
            yield step_input

    monkeypatch.setattr(trainer, "iterate_batches", iterate_and_count_flops)
    rows = pd.DataFrame(wfm_jax.study(config, simulated_dataset, output_directory)["runs"])
    assert rows["flops"].sum() / sum(step_flops) > 1.5
    assert estimate["flops_to_spend"] == pytest.approx(sum(step_flops), rel=0.03)
    assert get_state_digest(output_directory / "runs/steps=20") == get_state_digest(trained_run)
    assert rows["trunk"].nunique() == 1


def test_study_survives_divergence_skips_ended_runs_and_reports(
    simulated_dataset, tmp_path, monkeypatch
):
    config = make_study_config({"train.lr": [1e30, 0.001, 0.01], "seed": [0, 1]})
    directory = tmp_path / "<script>alert(1)"
    result = wfm_jax.study(config, simulated_dataset, directory, eval=f"{simulated_dataset}:age")
    table_text = (directory / "runs.csv").read_text()
    rows = pd.read_csv(directory / "runs.csv")
    assert rows["status"].tolist() == ["diverged"] * 2 + ["finished"] * 4
    assert rows["validation"].nunique() == 1

    run_directory = directory / "runs" / rows["run"][3]
    probe_rows = wfm_jax.probe(run_directory, simulated_dataset, "age")["rows"]
    study_scores = rows.loc[3, ["age_mae", "age_mae_untrained"]].tolist()
    assert [row["value"] for row in probe_rows[:2]] == pytest.approx(study_scores)
    (comparison,) = result["comparisons"]
    expected_difference = rows["age_mae"][2:4].mean() - rows["age_mae"][4:].mean()
    assert comparison["difference"] == pytest.approx(expected_difference)

    monkeypatch.setattr(trainer, "run_training_loop", None)  # any further training fails
    wfm_jax.study(config, simulated_dataset, directory, eval="age")
    assert (directory / "runs.csv").read_text() == table_text
    with pytest.raises(InputError, match=r"train\.warmup: 4 -> 5"):
        wfm_jax.study(config, simulated_dataset, directory, set={"train.warmup": 5})

    wfm_jax.report(directory)
    page = (directory / "report.html").read_text()
    assert html.escape(directory.name) in page
    assert "<script" not in page
    assert all(uri.startswith("data:") for uri in re.findall(r'(?:src|href)="([^"]*)', page))
    for phrase in ("simulated", "diverged", "by objective", "Reconstruction"):
        assert phrase in page


def test_sweep_selects_the_learning_rate_of_all_runs(simulated_dataset, tmp_path):
    config = make_study_config({"data.people": [10, 20]}, rates=[1e-6, 0.01, 1e30])
    rows = wfm_jax.study(config, simulated_dataset, tmp_path)["runs"]
    assert pd.read_csv(tmp_path / "sweep.csv")["chosen"].tolist() == [False, True, False]
    assert [(row["people"], row["lr"]) for row in rows] == [(10, 0.01), (20, 0.01)]


def test_invalid_run_is_rejected_before_any_training(simulated_dataset, tmp_path):
    config = make_study_config({"data.people": [10, 999]})
    with pytest.raises(InputError, match=r"data\.people=999, but only 40 subjects"):
        wfm_jax.study(config, simulated_dataset, tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_axes_with_the_same_leaf_are_distinct_and_steps_replace_a_budget(simulated_dataset):
    config = load_training_config("lsm2", TINY_SETTINGS).apply_overrides({"train.passes": 50})
    points = [{"train.clip": 2}, {"data.clip": 2}, {"train.steps": 7}]
    runs = plan_runs(config, points, Dataset(simulated_dataset))
    assert [run.name for run in runs] == ["train.clip=2", "data.clip=2", "steps=7"]
    assert runs[2].setup.schedule.steps == 7 < runs[0].setup.schedule.steps
    with pytest.raises(InputError, match="both set the run's length"):
        config.apply_overrides({"train.steps": 5, "train.flops": 1e9})


def test_corrupt_final_checkpoint_is_not_scored_and_the_table_keeps_its_rows(
    simulated_dataset, tmp_path
):
    config = make_study_config({"seed": [0, 1, 2]})
    wfm_jax.study(config, simulated_dataset, tmp_path)
    shutil.rmtree(tmp_path / "runs/seed=1/checkpoints/20/state")
    with pytest.raises(InputError, match="only to step 16 of 20"):
        wfm_jax.study(config, simulated_dataset, tmp_path, eval="age")
    assert len(pd.read_csv(tmp_path / "runs.csv")) == 3
