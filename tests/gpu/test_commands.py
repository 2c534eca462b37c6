"""Training and embedding on a GPU, with the same command on a CPU as the reference."""

import os
import shutil

import pandas as pd
import pytest

import wfm_jax
from tests.helpers import (
    TINY_SETTINGS,
    compute_relative_error,
    get_state_digest,
    read_metric_history,
    start_cli_process,
    to_set_flags,
)
from tests.recipes.helpers import assert_loss_decreases, get_small_settings, simulate_small_dataset
from wfm_jax.recipes import RECIPE_NAMES

pytestmark = pytest.mark.gpu

CPU_ENVIRONMENT = {"JAX_PLATFORMS": "cpu"}
DETERMINISTIC_ENVIRONMENT = {"XLA_FLAGS": "--xla_gpu_deterministic_ops=true"}


def run_cli_process(arguments, environment):
    """Run a `wfm` command with the variables in `environment`, and assert that it succeeds."""
    assert start_cli_process(*arguments, env=os.environ | environment).wait() == 0


def pretrain_in_subprocess(dataset_path, run, environment):
    flags = to_set_flags(TINY_SETTINGS)
    run_cli_process(["pretrain", "lsm2", "--data", dataset_path, "--out", run, *flags], environment)


def read_embeddings(path):
    return pd.read_parquet(path).filter(like="embedding_").to_numpy()


def read_first_losses_and_grad_norms(run):
    return [[record["loss"], record["grad_norm"]] for record in read_metric_history(run)[:3]]


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_recipe_learns_and_its_embeddings_match_a_cpu(tmp_path, recipe):
    dataset_path = tmp_path / "data"
    run = tmp_path / "run"
    simulate_small_dataset(recipe, dataset_path)
    wfm_jax.pretrain(recipe, dataset_path, run, set=get_small_settings(recipe))
    assert_loss_decreases(run)

    gpu_table = tmp_path / "gpu.parquet"
    cpu_table = tmp_path / "cpu.parquet"
    wfm_jax.embed(run, dataset_path, gpu_table)
    run_cli_process(["embed", run, dataset_path, "--out", cpu_table], CPU_ENVIRONMENT)
    assert compute_relative_error(read_embeddings(gpu_table), read_embeddings(cpu_table)) < 0.03


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_losses_and_gradient_norms_match_a_cpu(tmp_path, simulated_dataset, dtype, tolerance):
    gpu_run = tmp_path / "gpu"
    cpu_run = tmp_path / "cpu"
    wfm_jax.pretrain("lsm2", simulated_dataset, gpu_run, set=TINY_SETTINGS | {"train.dtype": dtype})
    pretrain_in_subprocess(simulated_dataset, cpu_run, CPU_ENVIRONMENT)
    actual = read_first_losses_and_grad_norms(gpu_run)
    expected = read_first_losses_and_grad_norms(cpu_run)
    assert compute_relative_error(actual, expected) < tolerance


def test_run_resumes_exactly_with_deterministic_ops(tmp_path, simulated_dataset):
    reference_run = tmp_path / "reference"
    pretrain_in_subprocess(simulated_dataset, reference_run, DETERMINISTIC_ENVIRONMENT)
    resumed_run = shutil.copytree(reference_run, tmp_path / "resumed")
    shutil.rmtree(resumed_run / "checkpoints" / str(TINY_SETTINGS["train.steps"]))
    pretrain_in_subprocess(simulated_dataset, resumed_run, DETERMINISTIC_ENVIRONMENT)
    assert get_state_digest(resumed_run) == get_state_digest(reference_run)
