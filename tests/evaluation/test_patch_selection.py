"""Per-patch labels, embeddings and probes."""

import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wfm_jax
from tests.helpers import run_cli
from wfm_jax.core.errors import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.labels import events
from wfm_jax.evaluation import patch_selection
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.training.run import Run

# A label, a start and a duration in seconds.
SPAN = st.tuples(st.sampled_from("abc"), st.integers(0, 120), st.integers(0, 40))


@given(st.lists(SPAN, min_size=1, max_size=8), st.lists(st.booleans(), min_size=12, max_size=12))
def test_patch_labels_match_a_count_of_covered_seconds(tmp_path, spans, query_mask):
    labels = np.array([label for label, _, _ in spans])
    times = np.array([(start, start + duration) for _, start, duration in spans], float)
    clipped = events.clip_intervals(labels, times, np.arange(4) * 40.0, 40)
    rows = [(segment, "doing", *interval) for segment, *interval in clipped]
    events.replace_events(tmp_path, pd.DataFrame(rows, columns=events.SCHEMA.names), ["doing"])

    is_active = np.zeros((3, 160), bool)
    for label, start, duration in spans:
        is_active["abc".index(label), start : start + duration] = True
    covers_patch = is_active.reshape(3, 16, 10).sum(-1) >= 8
    patch_indices = np.flatnonzero(query_mask)
    expected = [
        "abc"[covering.argmax()] if covering.sum() == 1 else ""
        for covering in covers_patch.T[patch_indices]
    ]
    actual = events.PatchLabels(tmp_path, 40, 4).get_labels("doing", *np.divmod(patch_indices, 4))
    assert [label if isinstance(label, str) else "" for label in actual] == expected


@pytest.fixture(scope="module")
def dataset_with_events(simulated_dataset, tmp_path_factory):
    """Each subject's second day has a night, an afternoon, and 30 minutes that cover no patch."""
    path = shutil.copytree(simulated_dataset, tmp_path_factory.mktemp("events") / "data")
    hours = pd.DataFrame(
        {"part": ["night", "day", "day"], "start": [0.9, 12, 20], "end": [5, 16, 20.5]}
    )
    intervals = Dataset(path).subjects[["subject"]].merge(hours, "cross")
    for column in ("start", "end"):
        intervals[column] = pd.Timestamp("2024-01-02") + pd.to_timedelta(intervals[column], "h")
    wfm_jax.label(path, intervals)
    return path


def test_embeddings_have_each_observed_patch_with_its_time_and_label(
    trained_run, simulated_dataset, dataset_with_events, tmp_path, capsys
):
    output_path = tmp_path / "p.parquet"
    datasets = [dataset_with_events, simulated_dataset]
    run_cli(capsys, "embed", trained_run, *datasets, "--per", "patch", "--out", output_path)
    both_datasets = pd.read_parquet(output_path)
    table = both_datasets[: len(both_datasets) // 2]
    assert both_datasets[len(table) :]["label_part"].isna().all()
    assert table["embedding_0"].notna().all()

    dataset = Dataset(dataset_with_events)
    observed = (dataset.count_observed_samples(np.arange(len(dataset)), 60) >= 30).any(1)
    segment_index, hour = np.nonzero(observed)
    start_seconds = dataset.get_start_times(segment_index, True) + 3600 * hour
    assert (table["start"] == pd.to_datetime(start_seconds, unit="s")).all()
    label_by_hour = dict.fromkeys(range(1, 5), "night") | dict.fromkeys(range(12, 16), "day")
    expected = table["start"].dt.hour.map(label_by_hour).where(table["start"].dt.day == 2)
    assert table["label_part"].fillna("").tolist() == expected.fillna("").tolist()

    run = Run(trained_run)
    patches = patch_selection.select_patches(dataset, [run], ["part"])
    features = RunFeatures([[run]], dataset, patches=patches)
    labeled = table.dropna(subset="label_part")
    assert patches.labels["part"].tolist() == labeled["label_part"].tolist()
    embeddings = labeled.filter(like="embedding")
    np.testing.assert_allclose(features.trained_features[0], embeddings, atol=1e-5)
    assert (features.embedded_cohort.scorable == ~labeled["seen"]).all()
    samples = dataset.read_segments(patches.segment_index).reshape(len(labeled), 2, 24, 60)
    observed_fractions = np.isfinite(samples[np.arange(len(labeled)), :, patches.column]).mean(-1)
    engineered = features.compute_baseline_features()["engineered"]
    np.testing.assert_array_equal(engineered[:, :2], observed_fractions)


def test_probe_samples_patches_evenly_and_scores_unseen_subjects(
    trained_run, dataset_with_events, monkeypatch
):
    monkeypatch.setattr(patch_selection, "MAX_PATCHES", 240)
    dataset = Dataset(dataset_with_events)
    patches = patch_selection.select_patches(dataset, [Run(trained_run)], ["age"])
    assert set(patches.labels.index.value_counts()) == {4}

    result = wfm_jax.probe(trained_run, dataset_with_events, "Part", covariates=())
    rows = {row["features"]: row for row in result["rows"]}
    assert result["per"] == "patch"
    assert "A random 240 of" in result["warnings"][0]
    assert rows["model"]["people"] <= (dataset.subjects["fold"] == 0).sum() < result["seen"]
    assert rows["engineered"]["value"] > 0.9
    assert rows["constant"]["value"] == 0.5
    for per in ("subject", "segment"):
        with pytest.raises(InputError, match=f"patches. Drop --per {per}"):
            wfm_jax.probe(trained_run, dataset_with_events, "part", per=per)


def test_long_waveform_segments_keep_sleep_stages_given_as_codes(tmp_path):
    data = tmp_path / "data"
    wfm_jax.simulate("accelerest", 1, data, days=1, segments=1, set={"segments.seconds": 120})
    stages = pd.DataFrame({"subject": "sim0-00000", "stage": [0, 2, 2, 3]})
    start = pd.date_range("2014-01-06 12:00", periods=4, freq="30s")
    wfm_jax.label(data, stages.assign(start=start, end=start + pd.Timedelta("30s")))
    labels = events.PatchLabels(data, 120, 4).get_labels("stage", np.zeros(4, int), np.arange(4))
    assert labels.tolist() == ["0", "2", "2", "3"]
