"""The guarantees of every recipe. `make test-long` checks one, and `make test-recipes` all."""

import dataclasses
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import compute_relative_error, get_state_digest, read_metric_history
from tests.recipes.helpers import (
    assert_loss_decreases,
    get_small_settings,
    read_metric,
    simulate_small_dataset,
)
from tests.training.mesh_workers import STEP_COUNT, pretrain_on_four_devices
from wfm_jax.core.subprocesses import run_in_subprocess
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.samplers import BatchIndices
from wfm_jax.recipes import RECIPE_NAMES, load_training_config
from wfm_jax.training.packing import SAFE_BUCKET_INDEX
from wfm_jax.training.setup import prepare_training
from wfm_jax.training.storage.checkpoints import restore_latest

FASTEST_RECIPE = "step2heart"
RECIPE_CASES = [
    pytest.param(name, marks=pytest.mark.long if name == FASTEST_RECIPE else pytest.mark.slow)
    for name in RECIPE_NAMES
]
FILL_VALUE = 77


@pytest.mark.parametrize("recipe", RECIPE_CASES)
def test_recipe_learns_resumes_shards_exports_and_masks(tmp_path, recipe):
    dataset_path = tmp_path / "data"
    run = tmp_path / "run"
    settings = get_small_settings(recipe)
    simulate_small_dataset(recipe, dataset_path)
    wfm_jax.pretrain(recipe, dataset_path, run, set=settings)

    assert_loss_decreases(run)
    assert_resumes_exactly(recipe, dataset_path, run, settings)
    assert_sharded_run_matches(recipe, dataset_path, run, settings)
    assert_export_matches(dataset_path, run)
    setup = prepare_training(load_training_config(recipe, settings), Dataset(dataset_path))
    assert_masked_values_and_padding_are_ignored(setup, run)


def assert_resumes_exactly(recipe, dataset_path, run, settings):
    resumed_run = shutil.copytree(run, run.with_name("resumed"))
    shutil.rmtree(resumed_run / "checkpoints" / str(settings["train.steps"]))
    wfm_jax.pretrain(recipe, dataset_path, resumed_run, set=settings)
    assert get_state_digest(resumed_run) == get_state_digest(run)
    assert read_metric_history(resumed_run) == read_metric_history(run)


def assert_sharded_run_matches(recipe, dataset_path, run, settings):
    sharded_run = run.with_name("sharded")
    run_in_subprocess(pretrain_on_four_devices, recipe, dataset_path, sharded_run, settings)
    for name, step_count in (("loss", STEP_COUNT), ("grad_norm", 1)):
        actual = read_metric(sharded_run, name)[:step_count]
        expected = read_metric(run, name)[:step_count]
        assert compute_relative_error(actual, expected) < 1e-4, name


def assert_export_matches(dataset_path, run):
    """Compare the export's embedding of one segment with the run's, which packs it among others."""
    segment_index = 5
    export_path = run.with_name("export")
    table_path = run.with_name("embeddings.parquet")
    wfm_jax.export(run, export_path)
    wfm_jax.embed(run, dataset_path, table_path)
    packed_embeddings = pd.read_parquet(table_path).filter(like="embedding_").to_numpy()

    model = wfm_jax.load(export_path)
    dataset = Dataset(dataset_path)
    channel_indices = [dataset.channel_names.index(name) for name in model.channels]
    values = dataset.read_segments(np.array([segment_index]))[:, channel_indices]
    embedding = model._embedder(model.inputs.normalisation.normalize_values(values))
    assert compute_relative_error(embedding[0], packed_embeddings[segment_index]) < 1e-4

    raw_embedding = model.embed(values[0], dataset.preprocessing.rate_hz)
    assert raw_embedding.shape == embedding.shape
    assert np.isfinite(raw_embedding).all()
    if not dataset.preprocessing.is_waveform:  # `embed` filters a stored waveform a second time.
        assert compute_relative_error(raw_embedding, embedding) < 1e-4


def assert_masked_values_and_padding_are_ignored(setup, run):
    functions = setup.functions
    state, _ = restore_latest(run, functions.abstract_state)
    indices = BatchIndices(*(np.resize(x, setup.row_count) for x in setup.validation_indices))
    values = setup.data.signal.read_segments(indices.segment_indices)
    sample_count = values.shape[-1]
    values[1::3, :, sample_count // 3 : sample_count // 2] = np.nan
    host_batch = setup.packer.make_host_batch(indices, values)
    batch = setup.packer.pack_batch(host_batch, host_batch.token_counts, SAFE_BUCKET_INDEX)
    expected = jax.device_get(functions.eval_step(state, batch))

    def evaluate_with_fill(batch, keep_mask):
        """Return the outputs for `batch`, with `FILL_VALUE` outside `keep_mask`."""
        filled = np.where(keep_mask, batch.values, FILL_VALUE).astype(np.float32)
        batch = dataclasses.replace(batch, values=jax.device_put(filled, batch.values.sharding))
        return jax.device_get(functions.eval_step(state, batch))

    # Missing samples affect no output.
    jax.tree.map(np.testing.assert_array_equal, evaluate_with_fill(batch, batch.observed), expected)

    # Masked samples do not reach the encoder.
    visible_mask = setup.objective.encoder.grid.compute_sample_mask(batch.tokens["visible"])
    outputs = evaluate_with_fill(batch, batch.observed & visible_mask)
    np.testing.assert_array_equal(outputs["embedding"], expected["embedding"])

    # The largest bucket only adds padding.
    padded_batch = setup.packer.pack_batch(host_batch, host_batch.token_counts, min_bucket_index=-1)
    outputs = evaluate_with_fill(padded_batch, batch.observed)
    assert compute_relative_error(outputs["embedding"], expected["embedding"]) < 1e-4
    expected_loss = float(functions.compute_loss(expected))
    assert float(functions.compute_loss(outputs)) == pytest.approx(expected_loss, rel=1e-4)
