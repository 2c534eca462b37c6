"""The peer's side of mamba.py: `Mamba2Mixer`, which is pure PyTorch on a CPU.

Its Python needs torch and transformers. Each length is timed at the default chunk size and at
several others, and both the default and the best time are reported.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from mamba import WIDTH, measure_min_ms
from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

DEFAULT_CHUNK_SIZE = Mamba2Config().chunk_size
CHUNK_SIZES_BY_LENGTH = {168: (12, 24, 42), 5000: (20, 32, 40)}


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Return the arrays of the .npz file at `path` as tensors."""
    return {name: torch.tensor(array) for name, array in np.load(path).items()}


def benchmark_chunk_size(
    directory: Path, length: int, chunk_size: int, clock: str
) -> dict[str, float]:
    """Check the peer against our results in `directory`, and return its times on `clock`."""
    weights = load_tensors(directory / "weights.npz")
    case = load_tensors(directory / f"{length}.npz")
    config = Mamba2Config(
        hidden_size=WIDTH,
        num_heads=len(weights["D"]),
        state_size=16,
        n_groups=1,
        chunk_size=chunk_size,
    )
    mixer = Mamba2Mixer(config, 0)
    mixer.load_state_dict(weights)
    x = case["x"].requires_grad_()

    def compute_output() -> torch.Tensor:
        with torch.inference_mode():
            return mixer(x)

    def compute_gradients() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(mixer(x), (x, *mixer.parameters()), case["cotangent"])

    pairs = ((compute_output(), case["y"]), (compute_gradients()[0], case["gradient"]))
    difference = max(float((peer - ours).abs().max() / peer.abs().max()) for peer, ours in pairs)
    assert difference < 1e-4, f"The mixers differ by {difference} at length {length}."
    return {
        "forward": measure_min_ms(compute_output, clock, min_seconds=0.5),
        "train": measure_min_ms(compute_gradients, clock, min_seconds=0.5),
        "difference": difference,
    }


def benchmark_length(directory: Path, length: int, clock: str) -> dict[str, Any]:
    """Return the peer's times for rows of `length` at each chunk size, and its largest error."""
    results = {
        chunk_size: benchmark_chunk_size(directory, length, chunk_size, clock)
        for chunk_size in (*CHUNK_SIZES_BY_LENGTH[length], DEFAULT_CHUNK_SIZE)
    }
    summary: dict[str, Any] = {"difference": max(row["difference"] for row in results.values())}
    for task in ("forward", "train"):
        times = {chunk_size: row[task] for chunk_size, row in results.items()}
        summary[task] = {
            "default": times[DEFAULT_CHUNK_SIZE],
            "best": min(times.values()),
            "by_chunk": times,
        }
    return summary


def main() -> None:
    """Print the results as JSON, for the directory and the clock on the command line."""
    directory, clock = sys.argv[1:]
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    results = {
        length: benchmark_length(Path(directory), length, clock) for length in CHUNK_SIZES_BY_LENGTH
    }
    print(json.dumps(results | {"transformers": transformers.__version__}))


if __name__ == "__main__":
    main()
