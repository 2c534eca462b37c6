"""Time PaPaGei-S beside its authors' code, on the same simulated PPG and device.

Rates are windows a second. On a CPU, this also times embedding and the morphology targets, and
compares the embeddings of the authors' randomly initialized model with ours after `wfm import`.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import (
    BENCHMARK_DIRECTORY,
    print_rounded,
    run_measurement,
    select_device,
    time_fastest_call,
    time_pretraining,
)

BATCH_SIZE = 64
STEP_COUNTS = {"cpu": 120, "cuda": 1000}
WINDOW_COUNT = 1024
WINDOW_SECONDS = 10
RAW_SAMPLE_RATE_HZ = 250
RAW_HOURS = 48


def prepare_windows(directory: Path) -> dict[str, Any]:
    import numpy as np

    import wfm_jax
    from wfm_jax.data.dataset import Dataset

    wfm_jax.simulate("papagei-s", 200, directory / "data")
    dataset = Dataset(directory / "data")
    measures = dataset.get_measures(np.arange(len(dataset)))
    indices = np.flatnonzero(np.isfinite(measures).all(1))[:WINDOW_COUNT]
    values = dataset.read_segments(indices)
    np.savez(directory / "windows.npz", values=values, measures=measures[indices])
    return {}


def prepare_recordings(directory: Path) -> dict[str, Any]:
    import numpy as np

    import wfm_jax
    from wfm_jax.data.dataset import Dataset

    unfiltered = {"rate_hz": RAW_SAMPLE_RATE_HZ, "seconds": 300, "low_hz": 0, "high_hz": 0}
    wfm_jax.simulate("patch-ppg", RAW_HOURS, directory / "raw", set={"segments": unfiltered})
    dataset = Dataset(directory / "raw")
    recordings = dataset.read_segments(np.arange(len(dataset)))[:, 0]
    np.save(directory / "raw.npy", np.nan_to_num(recordings))
    return {}


def time_training(directory: Path) -> dict[str, Any]:
    """Our steps include reading and augmentation."""
    overrides = {
        "model.size": "paper",
        "train.batch": BATCH_SIZE,
        "train.steps": STEP_COUNTS[os.environ["JAX_PLATFORMS"]],
        "train.eval_every": 10**6,
        "train.save_every": 10**6,
        "train.cooldown": 0,
        "data.validation_segments": BATCH_SIZE,
    }
    run_directory = Path(tempfile.mkdtemp(dir=directory))
    return time_pretraining("papagei-s", directory / "data", run_directory, overrides)


def time_targets(directory: Path) -> dict[str, Any]:
    """Our targets are timed as a whole ingest, which also resamples, checks and writes."""
    from wfm_jax import ingest

    def ingest_recordings() -> None:
        out = tempfile.mkdtemp(dir=directory)
        ingest(directory / "raw.npy", "papagei-s", out, rate=RAW_SAMPLE_RATE_HZ, names="ppg")

    return {"targets": RAW_HOURS * 3600 / WINDOW_SECONDS / time_fastest_call(ingest_recordings)}


def time_embedding(directory: Path) -> dict[str, Any]:
    import numpy as np

    import wfm_jax
    from wfm_jax.inference.embedder import Embedder
    from wfm_jax.training.run import Run

    wfm_jax.import_weights(directory / "peer.pt", directory / "imported")
    embedder = Embedder.from_run(Run(directory / "imported"))
    values = np.load(directory / "windows.npz")["values"]
    expected = np.load(directory / "peer_embeddings.npy")
    return {
        "largest_difference": float(np.abs(embedder(values) - expected).max()),
        "embedding_sd": float(expected.std()),
        "embed": WINDOW_COUNT / time_fastest_call(lambda: embedder(values)),
    }


STAGES = {
    stage.__name__: stage
    for stage in (prepare_windows, prepare_recordings, time_training, time_targets, time_embedding)
}


def compare_with_peer(directory: str, arguments: argparse.Namespace) -> dict[str, Any]:
    def run_stage(stage: Any) -> dict[str, Any]:
        command = (sys.executable, __file__, stage.__name__, directory)
        return run_measurement(*command, XDG_CACHE_HOME=directory)

    run_stage(prepare_windows)
    result = {"first_run": run_stage(time_training), "second_run": run_stage(time_training)}
    ours = dict(result["second_run"])
    if not arguments.gpu:
        run_stage(prepare_recordings)
        result["targets"] = run_stage(time_targets)
        ours |= result["targets"]
    if not arguments.peer:
        return result

    peer_script = BENCHMARK_DIRECTORY / "papagei_peer.py"
    peer = run_measurement(arguments.peer_python, peer_script, arguments.peer, directory)
    if not arguments.gpu:
        result["embedding"] = run_stage(time_embedding)
        ours |= result["embedding"]
    ratios = {
        name: ours[name] / peer[name] for name in ("steps", "embed", "targets") if name in peer
    }
    return result | {"peer": peer, "ratios": ratios}


def main() -> None:
    if len(sys.argv) == 3 and sys.argv[1] in STAGES:
        print(json.dumps(STAGES[sys.argv[1]](Path(sys.argv[2]))))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a checkout of Nokia-Bell-Labs/papagei-foundation-model")
    parser.add_argument("--peer-python", default=sys.executable, help="see papagei_peer.py")
    parser.add_argument("--gpu", action="store_true", help="only training, on one GPU")
    arguments = parser.parse_args()
    select_device(arguments.gpu)
    with tempfile.TemporaryDirectory() as directory:
        print_rounded(compare_with_peer(directory, arguments))


if __name__ == "__main__":
    main()
