"""Benchmark one Mamba-2 mixer against the pure-PyTorch one in `transformers`.

Both use the same weights, inputs and cores, and their outputs and input gradients must agree.
Times are in milliseconds.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import BENCHMARK_DIRECTORY, run_measurement

WIDTH = 256
ROW_COUNT_BY_LENGTH = {168: 32, 5000: 1}
SCALING_LENGTHS = (1250, 5000, 20000)
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
RETAIN_MEMORY_ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
}


def measure_min_ms(function: Callable[[], Any], clock: str, min_seconds: float = 1.0) -> float:
    """Return the fastest time of `function` on `clock`, after one warm-up call.

    It is called at least twice more, and until the calls total `min_seconds`.
    """
    function()
    read_clock = CLOCKS[clock]
    durations: list[float] = []
    while len(durations) < 2 or sum(durations) < min_seconds:
        start = read_clock()
        function()
        durations.append(read_clock() - start)
    return 1000 * min(durations)


def convert_to_peer_weights(params: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return the `params` of a `MambaMixer` as the state dict of the peer's `Mamba2Mixer`."""

    def concatenate_params(layer_names: tuple[str, ...], param_name: str) -> np.ndarray:
        return np.concatenate([params[name][param_name] for name in layer_names], -1)

    convolutions = ("value_taps", "select_taps")
    return {
        "in_proj.weight": concatenate_params(("up", "value", "select"), "kernel").T,
        "conv1d.weight": concatenate_params(convolutions, "taps")[::-1].T[:, None],
        "conv1d.bias": concatenate_params(convolutions, "bias"),
        "dt_bias": params["step_bias"],
        "A_log": params["log_rate"],
        "D": params["skip"],
        "norm.weight": params["norm"]["scale"],
        "out_proj.weight": params["out"]["kernel"].T,
    }


def benchmark_ours(directory: Path, clock: str) -> dict[str, Any]:
    """Time our mixer on `clock`, and save its weights, inputs and results in `directory`.

    The rows of a batch share one pack, as they do in training on one device.
    """
    import jax

    from wfm_jax.models.layers.mamba import MambaMixer
    from wfm_jax.models.route import Route
    from wfm_jax.training.devices.compilation import jit_for_platform
    from wfm_jax.training.devices.sharding import DATA_PARALLEL, make_mesh

    mixer = MambaMixer(Route())
    mesh = make_mesh(DATA_PARALLEL, jax.devices()[:1])

    def make_inputs(row_count: int, length: int) -> tuple[Any, ...]:
        shape = (2, 1, row_count * length, WIDTH)
        x, cotangent = np.random.default_rng(0).standard_normal(shape, "float32")
        row = np.arange(row_count).repeat(length)[None]
        return jax.device_put((x, row, cotangent))

    def compute_output_and_gradients(variables: Any, x: Any, row: Any, cotangent: Any) -> Any:
        y, vjp = jax.vjp(lambda variables, x: mixer.apply(variables, x, row), variables, x)
        return y, vjp(cotangent)

    x, row, _ = make_inputs(1, 8)
    variables = jit_for_platform(mesh, mixer.init, runs_once=True)(jax.random.key(0), x, row)
    np.savez(directory / "weights.npz", **convert_to_peer_weights(variables["params"]))
    forward = jit_for_platform(mesh, mixer.apply)
    forward_and_backward = jit_for_platform(mesh, compute_output_and_gradients)

    def measure_call(function: Any, *inputs: Any) -> float:
        return measure_min_ms(lambda: jax.block_until_ready(function(variables, *inputs)), clock)

    result: dict[Any, Any] = {}
    for length, row_count in ROW_COUNT_BY_LENGTH.items():
        x, row, cotangent = make_inputs(row_count, length)
        y, (_, gradient) = forward_and_backward(variables, x, row, cotangent)
        arrays = {"x": x, "cotangent": cotangent, "y": y, "gradient": gradient}
        unpacked = {name: array.reshape(row_count, length, WIDTH) for name, array in arrays.items()}
        np.savez(directory / f"{length}.npz", **unpacked)
        result[length] = {
            "forward": measure_call(forward, x, row),
            "train": measure_call(forward_and_backward, x, row, cotangent),
        }
    result["train_by_length"] = {
        length: measure_call(forward_and_backward, *make_inputs(1, length))
        for length in SCALING_LENGTHS
    }
    return result


def compute_speedups(ours: dict[str, Any], peer: dict[str, Any]) -> dict[str, float]:
    """Return the times of `peer`, at its default and best chunk sizes, over those of `ours`."""
    speedups = {}
    for length in map(str, ROW_COUNT_BY_LENGTH):
        for task in ("forward", "train"):
            for chunk in ("default", "best"):
                speedups[f"{length} {task} {chunk}"] = (
                    peer[length][task][chunk] / ours[length][task]
                )
    return speedups


def main() -> None:
    """Run each side in its own process, and print the results as JSON."""
    if len(sys.argv) == 4 and sys.argv[1] == "ours":
        print(json.dumps(benchmark_ours(Path(sys.argv[2]), sys.argv[3])))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python with torch and transformers")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="use cpu on a busy machine")
    parser.add_argument(
        "--reuse-memory", action="store_true", help="make glibc retain freed memory, on both sides"
    )
    arguments = parser.parse_args()
    if arguments.reuse_memory:
        os.environ.update(RETAIN_MEMORY_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as directory:
        command = (sys.executable, __file__, "ours", directory, arguments.clock)
        result = {"ours": run_measurement(*command, XDG_CACHE_HOME=directory)}
        if arguments.peer_python:
            command = (
                arguments.peer_python,
                BENCHMARK_DIRECTORY / "mamba_peer.py",
                directory,
                arguments.clock,
            )
            result["peer"] = run_measurement(*command, HF_HUB_OFFLINE="1")
            result["ratios"] = compute_speedups(result["ours"], result["peer"])
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(rounded))


if __name__ == "__main__":
    main()
