"""Work that 0.3.0 left unfinished must resume to the losses that 0.3.0 reached.

The archive has that release's `examples/`, a dataset from its example reader, an export, and runs
and a study that SIGTERM interrupted. `expected.json` has their commands' arguments and results, and
`generate.py` wrote it all. The data are random. `@ROOT@` stands for the archive's own directory.
"""

import json
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wfm_jax

ARCHIVE = Path(__file__).with_name("unfinished-0.3.0.tar.xz")
LOSS_TOLERANCE = 1e-5


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The contents of `expected.json`. The archive is extracted into the working directory."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace("@ROOT@", str(tmp_path.resolve())))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_losses_match(run, expected_run):
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses = [record["loss"] for record in records]
    assert losses == pytest.approx(expected_run["losses"], rel=LOSS_TOLERANCE)
    assert records[-1]["val_loss"] == pytest.approx(expected_run["val_loss"], rel=LOSS_TOLERANCE)


def test_example_reader_reproduces_the_stored_dataset(expected):
    wfm_jax.ingest("files", "lsm2", "new_dataset", **expected["ingest"])
    assert wfm_jax.inspect("dataset")["fingerprint"] == expected["fingerprint"]
    assert wfm_jax.inspect("new_dataset")["fingerprint"] == expected["fingerprint"]


def test_export_of_the_example_encoder_gives_the_stored_embedding(expected):
    embedding = wfm_jax.load("export", trust=True).embed(np.array(expected["array"]), 1 / 60)
    np.testing.assert_allclose(embedding, expected["embedding"], atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("name", ["objective", "encoder", "subclass"])
def test_run_of_user_code_resumes(expected, name, capsys):
    """`subclass` is `objective=mine.py:Mine`, a `MomentumContrast` without settings.

    It must keep the `hide_patches=0.5` that it inherited in 0.3.0, whatever the class default is.
    """
    expected_run = expected["runs"][name]
    run = Path("runs", name).resolve()
    summary = wfm_jax.inspect(run)
    assert summary["step"] == expected_run["step"] < expected_run["set"]["train.steps"]
    assert summary["state_digest"] == expected_run["state_digest"]

    wfm_jax.pretrain(expected_run["recipe"], "dataset", run, set=expected_run["set"])
    assert f"at step {expected_run['step']}" in capsys.readouterr().err
    assert_losses_match(run, expected_run)


@pytest.mark.long
def test_study_resumes(expected):
    """The 12-step run is finished. The 8-step run branched from it and was interrupted."""
    checkpoints = sorted(Path("study/runs").glob("*/checkpoints/*/_CHECKPOINT_METADATA"))
    finished_checkpoints = {
        path: path.read_bytes() for path in checkpoints if "steps=12" in path.parts
    }
    wfm_jax.study("study.py", "dataset", "study")

    assert finished_checkpoints
    assert all(path.read_bytes() == content for path, content in finished_checkpoints.items())
    for name, expected_run in expected["study"].items():
        assert_losses_match(Path("study/runs", name), expected_run)
    expected_table = pd.read_csv("finished_runs.csv")
    table = pd.read_csv("study/runs.csv")[expected_table.columns]
    pd.testing.assert_frame_equal(table, expected_table, rtol=1e-4)


@pytest.mark.long
def test_old_and_new_runs_pool_in_one_fit(expected):
    config = runpy.run_path("study.py")["get_config"]()
    wfm_jax.study(config | {"grid": {"train.steps": [6, 16, 24]}}, "dataset", "new_study")
    runs = pd.concat([pd.read_csv("finished_runs.csv"), pd.read_csv("new_study/runs.csv")])
    assert runs["validation"].nunique() == 1
    assert wfm_jax.fit(runs, law="power", x="tokens", draws=20)["runs"] == 5


@pytest.mark.long
def test_study_keeps_the_class_defaults_of_its_stored_runs(expected):
    expected_run = expected["runs"]["subclass"]
    overrides = dict(expected_run["set"])
    steps = overrides.pop("train.steps")
    run = Path("old_study/runs", f"steps={steps}")
    run.parent.mkdir(parents=True)
    Path("runs/subclass").rename(run)
    Path("study/study.json").rename("old_study/study.json")

    config = {"recipe": expected_run["recipe"], "set": overrides, "grid": {"train.steps": [steps]}}
    wfm_jax.study(config, "dataset", "old_study")
    assert_losses_match(run, expected_run)
