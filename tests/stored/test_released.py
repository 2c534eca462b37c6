"""Files of every released format version must open. The samples contain simulated data.

Each archive has a dataset, an unfinished run and an export. Version 2 adds events and a risk model,
which version 1 did not have. Version 3 has the same kinds of files as version 2.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from wfm_jax.core.manifests import FORMAT_VERSION
from wfm_jax.data.dataset import Dataset

ARCHIVES = sorted(Path(__file__).parent.glob("version*.tar.gz"))
SETTINGS = {
    "model.size": "5xs",
    "model.patch": 2,
    "train.batch": 4,
    "train.steps": 6,
    "train.warmup": 2,
    "train.cooldown": 0,
}


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def sample_directory(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def read_json(path):
    return json.loads(path.read_text())


def test_every_format_version_has_a_sample():
    expected = [f"version{version}.tar.gz" for version in range(1, FORMAT_VERSION + 1)]
    assert [path.name for path in ARCHIVES] == expected


def test_dataset_run_and_export_open_and_the_run_resumes(sample_directory):
    expected = read_json(sample_directory / "expected.json")
    dataset = sample_directory / "dataset"
    run = sample_directory / "run"
    assert wfm_jax.inspect(dataset)["fingerprint"] == expected["fingerprint"]
    assert wfm_jax.inspect(run)["state_digest"] == expected["state_digest"]
    for model_path in (run, sample_directory / "export"):
        embedding = wfm_jax.load(model_path).embed(np.array(expected["array"]), rate=1 / 3600)
        np.testing.assert_allclose(embedding, expected["embedding"], atol=1e-5)

    # Equal `facts` include an equal validation set, so old and new runs pool in one fit.
    stored_facts = read_json(run / "run.json")["facts"]
    assert wfm_jax.pretrain("lsm2", dataset, run, set=SETTINGS)["step"] == 6
    assert read_json(run / "run.json")["facts"] == stored_facts


@pytest.mark.parametrize(
    "sample_directory", ARCHIVES[1:], indirect=True, ids=lambda path: path.name
)
def test_events_and_risk_model_open(sample_directory):
    expected = read_json(sample_directory / "expected.json")
    dataset = Dataset(sample_directory / "dataset")
    assert dataset.list_label_names() == expected["labels"]
    assert sum(map(len, dataset.get_events(np.arange(len(dataset))))) == expected["events"]

    wfm_jax.risk(
        model=sample_directory / "risk",
        features=sample_directory / "new_days.csv",
        labels=sample_directory / "new_people.csv",
        out=sample_directory / "scored",
    )
    risks = pd.read_parquet(sample_directory / "scored/scores.parquet").select_dtypes("number")
    np.testing.assert_allclose(risks, expected["risks"], atol=1e-4)


@pytest.mark.parametrize("kind", ["dataset", "run", "export"])
@pytest.mark.parametrize(
    ("version", "message"),
    [(FORMAT_VERSION + 1, "Upgrade wfm_jax"), ("2", "`version` must be an integer, got '2'")],
    ids=["newer", "invalid"],
)
def test_unsupported_format_version_raises_input_error(sample_directory, kind, version, message):
    manifest_path = sample_directory / kind / f"{kind}.json"
    manifest_path.write_text(json.dumps(read_json(manifest_path) | {"version": version}))
    open_directory = wfm_jax.inspect if kind == "dataset" else wfm_jax.load
    with pytest.raises(wfm_jax.InputError, match=message):
        open_directory(sample_directory / kind)
