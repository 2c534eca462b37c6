"""The reader, the encoder and the objective in examples/, used as a user would use them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS, compute_relative_error, get_state_digest
from tests.recipes.helpers import read_metric
from tests.training.mesh_workers import STEP_COUNT, pretrain_on_four_devices
from wfm_jax.core.subprocesses import run_in_subprocess
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.simulation import minute_simulator

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def ingested_dataset(tmp_path_factory):
    """The recordings of `simulated_dataset`, written as JSON and read by the example reader."""
    input_directory = tmp_path_factory.mktemp("json_files")
    traits = minute_simulator.simulate_traits(60, 0)
    for recording in minute_simulator.simulate_recordings(traits, 3, 2, 0.3):
        content = {"start": str(recording.start)}
        for channel in recording.channels:
            values = np.where(np.isnan(channel.values), None, channel.values)
            content[channel.name] = values.tolist()
        (input_directory / f"{recording.subject}.json").write_text(json.dumps(content))

    dataset_path = tmp_path_factory.mktemp("ingested_dataset") / "data"
    reader = f"{EXAMPLES_DIRECTORY}/reader.py:read"
    wfm_jax.ingest(
        input_directory, "lsm2", dataset_path, reader=reader, subject_from=r"(sim[\d-]+)"
    )
    return dataset_path


def test_reader_returns_the_written_samples(ingested_dataset, simulated_dataset):
    segment_indices = np.arange(150)
    actual = Dataset(ingested_dataset).read_segments(segment_indices)
    expected = Dataset(simulated_dataset).read_segments(segment_indices)
    np.testing.assert_array_equal(actual, expected)


def test_each_example_is_shorter_than_60_lines():
    for path in EXAMPLES_DIRECTORY.glob("*.py"):
        assert len(path.read_text().splitlines()) < 60, path


@pytest.mark.slow
def test_export_ignores_later_edits_to_the_encoder_file(ingested_dataset, tmp_path):
    encoder_path = Path(shutil.copy(EXAMPLES_DIRECTORY / "encoder.py", tmp_path))
    wfm_jax.pretrain(encoder_path, ingested_dataset, tmp_path / "run", set=TINY_SETTINGS)
    wfm_jax.export(tmp_path / "run", tmp_path / "export")

    def embed_constant_day():
        return wfm_jax.load(tmp_path / "export", trust=True).embed(np.ones((2, 1440)), 1 / 60)

    expected = embed_constant_day()
    encoder_path.write_text(encoder_path.read_text().replace("nn.gelu", "nn.tanh"))
    np.testing.assert_array_equal(embed_constant_day(), expected)


@pytest.mark.slow
def test_encoder_and_objective_learn_resume_and_shard_in_a_study(ingested_dataset, tmp_path):
    recipe = str(EXAMPLES_DIRECTORY / "encoder.py")
    objectives = ["masked", f"{EXAMPLES_DIRECTORY}/objective.py:NextPatch"]
    settings = TINY_SETTINGS | {"train.steps": 200, "train.log_every": 1, "train.save_every": 100}
    study = {"recipe": recipe, "set": settings, "grid": {"objective": objectives}}
    (tmp_path / "study.py").write_text(f"def get_config():\n    return {study!r}\n")
    wfm_jax.study(tmp_path / "study.py", ingested_dataset, tmp_path / "study")

    runs = sorted((tmp_path / "study" / "runs").iterdir())
    assert len(runs) == 2
    for index, run in enumerate(runs):
        losses = read_metric(run, "loss")
        assert np.mean(losses[-50:]) < np.mean(losses[:20])

        run_settings = settings | {"objective": wfm_jax.inspect(run)["objective"]}
        resumed_run = shutil.copytree(run, tmp_path / f"resumed{index}")
        shutil.rmtree(resumed_run / "checkpoints" / "200")
        wfm_jax.pretrain(recipe, ingested_dataset, resumed_run, set=run_settings)
        assert get_state_digest(resumed_run) == get_state_digest(run)

        sharded_run = tmp_path / f"sharded{index}"
        run_in_subprocess(
            pretrain_on_four_devices, recipe, ingested_dataset, sharded_run, run_settings
        )
        assert compute_relative_error(read_metric(sharded_run, "loss"), losses[:STEP_COUNT]) < 1e-4
