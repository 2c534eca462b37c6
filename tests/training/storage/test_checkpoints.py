"""Corrupt checkpoints and failed writes lose no progress."""

import shutil
import time

import numpy as np
import pytest
from orbax.checkpoint._src.futures import future

from tests.helpers import get_state_digest, read_metric_history
from tests.training.helpers import pretrain_tiny_run, pretrain_until_sigterm
from wfm_jax.core.errors import WfmError
from wfm_jax.core.paths import to_path
from wfm_jax.training.storage import checkpoints

WRITER_DELAY_SECONDS = 0.3


@pytest.mark.parametrize("kept_bytes", [100, None], ids=["truncated", "flipped_bits"])
def test_corrupt_checkpoint_falls_back_to_the_previous_one(
    simulated_dataset, trained_run, tmp_path, capsys, kept_bytes
):
    run = shutil.copytree(trained_run, tmp_path / "run")
    # How arrays are grouped into files varies from run to run, and some bytes are never read.
    for path in (run / "checkpoints/20/state").glob("ocdbt.*/d/*"):
        content = np.frombuffer(path.read_bytes(), np.uint8).copy()
        content[150::150] ^= 1
        path.write_bytes(content[:kept_bytes].tobytes())

    pretrain_tiny_run(simulated_dataset, run)
    assert "step 20 is corrupt" in capsys.readouterr().err
    assert get_state_digest(run) == get_state_digest(trained_run)
    assert read_metric_history(run) == read_metric_history(trained_run)


def test_failed_save_keeps_earlier_checkpoints(
    simulated_dataset, trained_run, tmp_path, monkeypatch
):
    pretrain_until_sigterm(simulated_dataset, tmp_path, signal_step=6)
    saved_steps = checkpoints.list_saved_steps(to_path(tmp_path))
    run_thread = future._SignalingThread.run

    def run_thread_after_delay(thread):
        time.sleep(WRITER_DELAY_SECONDS)
        run_thread(thread)

    async def raise_disk_full(*arguments, **options):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(future._SignalingThread, "run", run_thread_after_delay)
        patch.setattr(checkpoints.ocp.JsonCheckpointHandler, "async_save", raise_disk_full)
        with pytest.raises(WfmError, match="No space left"):
            pretrain_tiny_run(simulated_dataset, tmp_path)

    # A writer thread that outlived the error would race the retry.
    paths = sorted(tmp_path.rglob("*"))
    time.sleep(2 * WRITER_DELAY_SECONDS)
    assert sorted(tmp_path.rglob("*")) == paths
    assert checkpoints.list_saved_steps(to_path(tmp_path)) == saved_steps

    pretrain_tiny_run(simulated_dataset, tmp_path)
    assert get_state_digest(tmp_path) == get_state_digest(trained_run)
