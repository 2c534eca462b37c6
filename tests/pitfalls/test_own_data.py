"""Users' own data: plain arrays, a single channel, long recordings and corrupt files."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.device_files import write_cwa, write_gt3x
from tests.helpers import TINY_SETTINGS, get_state_digest, make_raw_table, run_cli
from wfm_jax.cli.main import main
from wfm_jax.data.dataset import Dataset
from wfm_jax.recipes import load_training_config
from wfm_jax.training.setup import prepare_training


def make_raw_arrays(subject_count):
    """Return ids and `[subjects, channels, samples]` values like those of `simulated_dataset`."""
    table = make_raw_table(subject_count)
    values = table[["heart_rate", "steps"]].to_numpy().reshape(subject_count, -1, 2).swapaxes(1, 2)
    return table["subject"].unique().to_numpy(str), values


@pytest.mark.slow
def test_one_array_and_labels_suffice_to_pretrain_and_finetune(tmp_path):
    _, values = make_raw_arrays(60)
    np.save(tmp_path / "x.npy", values)
    mean_heart_rate = pd.DataFrame(values[:, 0]).mean(axis=1)
    dataset = tmp_path / "data"
    run = tmp_path / "run"
    labels = pd.DataFrame({"subject": [f"x-{index}" for index in range(60)], "y": mean_heart_rate})
    wfm_jax.ingest(tmp_path / "x.npy", "lsm2", dataset, labels, rate=1 / 60)
    wfm_jax.pretrain("lsm2", dataset, run, set=TINY_SETTINGS)
    settings = {"train.steps": 300, "train.warmup": 10, "train.lr": 0.01}
    rows = wfm_jax.finetune(run, dataset, "y", tmp_path / "tuned", set=settings)["rows"]
    mae = {row["features"]: row["value"] for row in rows if row["metric"] == "mae"}
    assert mae["model"] < 0.7 * mae["constant"]


def test_undated_arrays_train_the_same_weights_as_their_source_dataset(trained_run, tmp_path):
    subject_ids, values = make_raw_arrays(60)
    np.savez(tmp_path / "x.npz", heart_rate=values[:, 0], steps=values[:, 1], id=subject_ids)
    wfm_jax.ingest(tmp_path / "x.npz", "lsm2", tmp_path / "data", rate=1 / 60, subject="id")
    wfm_jax.pretrain("lsm2", tmp_path / "data", tmp_path / "run", set=TINY_SETTINGS)
    assert get_state_digest(tmp_path / "run") == get_state_digest(trained_run)


@pytest.mark.slow
def test_model_trains_on_one_lead_of_several(tmp_path):
    rng = np.random.default_rng(0)
    phase = 2 * np.pi * rng.uniform(1, 2, (30, 1)) * np.arange(2500) / 125
    leads = {name: np.sin(phase) + rng.normal(0, 0.1, phase.shape) for name in ("I", "II", "V5")}
    np.savez(tmp_path / "x.npz", **leads)
    dataset = tmp_path / "data"
    run = tmp_path / "run"
    wfm_jax.ingest(tmp_path / "x.npz", "patch-ecg", dataset, rate=125, channels="V5")
    wfm_jax.pretrain("patch-ecg", dataset, run, set={"model.size": "5xs", "train.steps": 2})

    model = wfm_jax.load(run)
    single_lead_embedding = model.embed(leads["V5"][:1], 125)
    assert model.channels == ["v5"]
    assert np.isfinite(single_lead_embedding).all()
    all_leads = {name: values[0] for name, values in leads.items()}
    np.testing.assert_array_equal(model.embed(all_leads, 125), single_lead_embedding)


def test_batch_of_small_records_is_read_in_one_call(simulated_dataset):
    dataset = Dataset(simulated_dataset)
    config = load_training_config("lsm2", TINY_SETTINGS)
    load_host_batch = prepare_training(config, dataset).load_host_batch
    with mock.patch.object(dataset, "read_segments", wraps=dataset.read_segments) as read_segments:
        load_host_batch(3)
    read_sizes = [len(call.args[0]) for call in read_segments.call_args_list]
    assert read_sizes == [TINY_SETTINGS["train.batch"]]


def test_long_recording_is_windowed_from_its_start_and_averaged(trained_run):
    model = wfm_jax.load(trained_run)
    rng = np.random.default_rng(0)
    recording = rng.uniform(50, 90, (2, 3 * 1440 + 720))
    recording[:, 1440:2880] = np.nan
    expected = np.vstack(
        [model.embed(recording[:, start : start + 1440], 1 / 60) for start in (0, 2880, 4320)]
    )

    windows = model.embed(recording, 1 / 60)
    assert np.isnan(windows[1]).all()
    np.testing.assert_allclose(windows[[0, 2, 3]], expected, atol=1e-5)
    np.testing.assert_allclose(model.embed(recording[None], 1 / 60), [expected.mean(0)], atol=1e-5)


def test_ingest_reports_corrupt_blocks_and_idle_sleep_and_leaves_gaps(tmp_path, capsys):
    raw = tmp_path / "raw"
    dataset = tmp_path / "data"
    raw.mkdir()
    motion = np.random.default_rng(0).normal(0, 0.3, (3600, 3))
    content = bytearray(write_cwa(raw / "corrupt.cwa", motion[:3000]).read_bytes())
    for block in (10, 11):  # 12 s to 14.4 s
        content[1024 + 512 * block + 100] ^= 0x55
    (raw / "corrupt.cwa").write_bytes(content)
    motion[360:450] = np.nan  # 12 s to 15 s
    write_gt3x(raw / "idle.gt3x", motion[:900])

    command = ["ingest", raw, "--for", "patch-acc", "--out", dataset]
    assert main([*map(str, command), "--set", "segments.min_seconds=5"]) == 0
    stdout = capsys.readouterr().out
    assert "corrupt.cwa: damaged blocks 2" in stdout
    assert "idle.gt3x: seconds of idle sleep 3" in stdout
    assert len(run_cli(capsys, "inspect", dataset)["lost"]) == 2

    x_axes = Dataset(dataset).read_segments(np.arange(6))[:, 0].reshape(2, -1)
    seconds = np.arange(x_axes.shape[1]) / 30
    for values, gap_end in zip(x_axes, (14.4, 15), strict=True):
        gap = seconds[np.isnan(values) & (seconds < 29)]
        assert [gap[0], gap[-1], len(gap) / 30] == pytest.approx(
            [12, gap_end, gap_end - 12], abs=0.1
        )
