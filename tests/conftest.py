"""Fixtures and environment that all tests share."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import wfm_jax

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

# Keep tests out of the user's compilation cache. Subprocesses inherit these variables.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Two pytest workers already fill two cores, so more parallel code generation only adds work.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=2")


@pytest.fixture(scope="session")
def simulated_dataset(tmp_path_factory):
    """Path of a dataset of 60 simulated subjects, each with 3 days of 2 channels."""
    path = tmp_path_factory.mktemp("simulated_dataset") / "data"
    wfm_jax.simulate("lsm2", 60, path, days=3, channels=2)
    return path


@pytest.fixture(scope="session")
def trained_run(simulated_dataset, tmp_path_factory):
    """Path of a finished `lsm2` run on `simulated_dataset`, with `TINY_SETTINGS`."""
    from tests.helpers import TINY_SETTINGS  # Imports JAX, which must follow the variables above.

    path = tmp_path_factory.mktemp("trained_run") / "run"
    wfm_jax.pretrain("lsm2", simulated_dataset, path, set=TINY_SETTINGS)
    return path


@pytest.fixture(scope="session")
def public_data_directory():
    """The directory of public datasets in `$WFM_TEST_DATA`. Skips the test if that is unset."""
    if not os.environ.get("WFM_TEST_DATA"):
        pytest.skip("WFM_TEST_DATA is not set to the directory of the public datasets")
    return Path(os.environ["WFM_TEST_DATA"])
