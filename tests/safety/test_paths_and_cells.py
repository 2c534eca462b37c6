"""Special characters in output paths, CSV cells and label names."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS
from wfm_jax.core.table_io import format_csv


@pytest.mark.parametrize("name", ["lr [2]", "a\\b", "a**b"])
def test_path_that_breaks_checkpointing_is_rejected_before_training(
    name, simulated_dataset, tmp_path
):
    with pytest.raises(wfm_jax.InputError, match="Choose another --out"):
        wfm_jax.pretrain("lsm2", simulated_dataset, tmp_path / name, set=TINY_SETTINGS)
    assert not list(tmp_path.iterdir())


def test_carriage_return_in_a_cell_does_not_start_a_row():
    text = format_csv(pd.DataFrame({"a": ["x\r=1+1"], "b": [1]}))
    assert list(csv.reader(io.StringIO(text, newline=""))) == [["a", "b"], ["x\r=1+1", "1"]]


def test_label_with_a_comma_is_one_target_and_missing_seen_column_warns():
    subjects = pd.DataFrame({"subject": [f"p{index}" for index in range(60)]})
    values = np.sqrt(np.arange(60))
    name = "pressure, automated"
    labels = subjects.assign(**{name: values})
    result = wfm_jax.probe(features=subjects.assign(e=np.sin(values)), labels=labels, target=[name])
    assert {row["target"] for row in result["rows"]} == {name}
    assert "no `seen` column" in result["warnings"][0]


def test_labels_that_would_share_a_study_column_are_rejected(tmp_path):
    dataset = tmp_path / "data"
    wfm_jax.simulate("lsm2", 30, dataset, days=1, channels=2)
    labels = pd.read_parquet(dataset / "subjects.parquet")[["subject"]]
    labels["CD4+"] = np.arange(30) ** 0.5
    labels["CD4-"] = np.arange(30) / 7
    wfm_jax.label(dataset, labels)
    config = {"recipe": "lsm2", "grid": {"seed": [0]}, "eval": ["CD4+", "CD4-"]}
    with pytest.raises(wfm_jax.InputError, match="share a column"):
        wfm_jax.study(config, dataset, tmp_path / "study")
