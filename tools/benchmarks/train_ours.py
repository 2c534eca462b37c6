"""Our side of train.py: simulate the days, or train on them."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from harness import is_gpu_selected, time_pretraining

import wfm_jax
from wfm_jax.data.dataset import Dataset
from wfm_jax.recipes import load_training_config
from wfm_jax.training.setup import prepare_training


def prepare_data(directory: Path, case: dict[str, Any], overrides: dict[str, Any]) -> dict:
    """Write the dataset and the peer's batches, and return the shapes that the peer must use."""
    wfm_jax.simulate(
        "lsm2",
        80,
        directory / "data",
        channels=case["channels"],
        missing=case["missing"],
        set={"segments.min_seconds": 0},
    )
    setup = prepare_training(load_training_config("lsm2", overrides), Dataset(directory / "data"))
    steps = range(case["peer_steps"] + 1)
    batches = [setup.load_host_batch(step).values[0] for step in steps]
    np.save(directory / "batches.npy", batches)
    encoder = setup.objective.encoder
    return {
        "encoder": vars(encoder.shape),
        "decoder": vars(encoder.decoder_shape),
        "missing": 1 - setup.token_sample.observed.mean(),
    }


def main(action: str, directory_name: str, case_json: str) -> None:
    case = json.loads(case_json)
    directory = Path(directory_name)
    overrides = {
        "model.size": case["size"],
        "model.patch": case["patch"],
        "train.batch": case["batch"],
        "train.steps": case["steps"],
        "train.log_every": max(2, case["steps"] // 20),
        "data.validation_segments": case["batch"],
    }
    if is_gpu_selected():  # A checkpoint at the start of the cooldown would dominate the steps.
        overrides["train.cooldown"] = 0
    if action == "prepare":
        result = prepare_data(directory, case, overrides)
    else:
        result = time_pretraining("lsm2", directory / "data", directory / action, overrides)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
