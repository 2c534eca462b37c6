"""Ingest of in-memory arrays and data frames."""

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import make_minute_table
from wfm_jax.data.dataset import Dataset

DAYS = np.arange(2 * 1440.0).reshape(2, 1440) % 97
DAYS_WITH_GAPS = np.where(DAYS == 5, np.nan, DAYS)


def test_data_frame_and_dictionary_match_the_equivalent_file(tmp_path):
    table = make_minute_table(minutes=1440)
    table.to_csv(tmp_path / "a.csv", index=False)
    wfm_jax.ingest(tmp_path / "a.csv", "lsm2", tmp_path / "file")
    expected = Dataset(tmp_path / "file")
    frames = [
        table,
        table.set_index(["subject", "time"]),
        table.set_index("time").rename_axis(None).set_index("subject", drop=False, append=True),
    ]
    for index, frame in enumerate(frames):
        summary = wfm_jax.ingest(frame, "lsm2", tmp_path / f"frame{index}")
        assert summary["fingerprint"] == expected.fingerprint

    arrays = {name: table[name].to_numpy().reshape(2, -1) for name in ("heart_rate", "steps")}
    arrays |= {"subject": pd.Series(["007", "008"]), "y": [7.5, np.nan]}
    wfm_jax.ingest(arrays, "lsm2", tmp_path / "arrays", rate=1 / 60, label_columns="y")
    dataset = Dataset(tmp_path / "arrays")
    indices = np.arange(2)
    np.testing.assert_array_equal(dataset.read_segments(indices), expected.read_segments(indices))
    assert dataset.read_labels()["y"].dropna().to_dict() == {"007": 7.5}


def test_embedding_of_arrays_matches_the_loaded_model(trained_run, tmp_path):
    model = wfm_jax.load(trained_run)
    values = np.random.default_rng(0).uniform(50, 90, (3, 2, 1440))
    arrays = dict(zip(model.channels, values.swapaxes(0, 1), strict=True))
    wfm_jax.embed(trained_run, arrays | {"subject": [1, 2, 3]}, tmp_path / "e.parquet", rate=1 / 60)
    embeddings = pd.read_parquet(tmp_path / "e.parquet").filter(like="embedding_")
    np.testing.assert_allclose(embeddings, model.embed(values, 1 / 60), atol=1e-5)


def test_error_for_a_bare_array_shows_the_dictionary_form(tmp_path):
    values = np.ones((3, 1440))
    labels = pd.DataFrame({"subject": ["a"], "y": 1})
    for call in (
        lambda: wfm_jax.ingest(values, "lsm2", tmp_path / "data", rate=1 / 60),
        lambda: wfm_jax.ingest(values[0], "lsm2", tmp_path / "data", rate=1 / 60),
        lambda: wfm_jax.pretrain("lsm2", values, tmp_path / "run"),
        lambda: wfm_jax.probe(features=values, labels=labels, target="y"),
    ):
        with pytest.raises(wfm_jax.InputError, match='"subject": ids'):
            call()


@pytest.mark.parametrize(
    "signal",
    [
        np.ma.masked_equal(DAYS, 5),
        pd.Series(list(DAYS_WITH_GAPS)),
        np.where(DAYS == 5, None, DAYS).tolist(),
    ],
    ids=["masked", "series_of_arrays", "none"],
)
def test_gaps_are_preserved_and_a_scalar_id_applies_to_every_row(signal, tmp_path):
    arrays = {"file": signal, "subject": "a"}
    summary = wfm_jax.ingest(arrays, "lsm2", tmp_path / "data", rate=1 / 60)
    values = Dataset(tmp_path / "data").read_segments(np.arange(2))[:, 0]
    assert summary["subjects"] == 1
    np.testing.assert_array_equal(values[values[:, 0].argsort()], DAYS_WITH_GAPS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"hr": DAYS, "subject_id": ["a", "b"]}, "no 'subject'"),
        ({"hr": DAYS, "subject": ["a", "b", "c"]}, "one id for each row"),
        ({"hr": DAYS[0], "subject": np.arange(1440) // 720}, "one id for each row"),
        ({"hr": DAYS, "subject": ["a", np.nan]}, "empty"),
        (pd.concat(dict.fromkeys("ab", pd.DataFrame({"hr": DAYS[0]}))), "no 'subject'"),
    ],
)
def test_missing_or_misaligned_subject_ids_raise(data, message, tmp_path):
    with pytest.raises(wfm_jax.InputError, match=message):
        wfm_jax.ingest(data, "lsm2", tmp_path / "data", rate=1 / 60)
