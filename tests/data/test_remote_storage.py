"""The code for `gs://` paths, on a local directory that is treated as remote."""

import time

import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS, get_state_digest, read_metric_history
from tools.benchmarks import storage
from wfm_jax.core import locking, paths
from wfm_jax.core.locking import lock_directory
from wfm_jax.core.paths import to_path


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "REMOTE_PATH_MARKER", str(tmp_path))
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.1)
    return to_path(tmp_path)


def test_bucket_gives_the_same_dataset_and_run(trained_run, bucket):
    wfm_jax.simulate("lsm2", 60, bucket / "data", days=3, channels=2)
    wfm_jax.pretrain("lsm2", bucket / "data", bucket / "run", set=TINY_SETTINGS)
    assert get_state_digest(bucket / "run") == get_state_digest(trained_run)
    assert read_metric_history(bucket / "run") == read_metric_history(trained_run)


def test_active_lease_blocks_and_expired_lease_is_acquired(bucket):
    with lock_directory(bucket, "run"):
        time.sleep(0.05)
        with pytest.raises(wfm_jax.InputError, match="another job"), lock_directory(bucket, "run"):
            pass
    (bucket / ".lock").write_text("left by a killed job")
    with lock_directory(bucket, "run"):
        assert (bucket / ".lock").read_text() != "left by a killed job"


def test_url_is_not_converted_to_a_local_path():
    assert str(to_path("gs://name/a") / "b") == "gs://name/a/b"


@pytest.mark.parametrize("sampler", ["single", "pair"])
def test_large_dataset_requires_few_requests_per_step(sampler):
    result = storage.measure_reads(sampler, step_count=256, latency_seconds=0)
    assert result["requests_per_step"] < result["segments_per_step"] / 8
