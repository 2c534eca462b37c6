"""What the benchmarks share: timing, separate processes, and JSON output."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

BENCHMARK_DIRECTORY = Path(__file__).parent
_MAXRSS_UNITS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


def run_measurement(*command: Any, **environment: str) -> dict[str, Any]:
    """Run `command` with `environment` added, and return its JSON output and its `peak_mb`."""
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, env=os.environ | environment
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[1]} failed.")
    return json.loads(output) | {"peak_mb": usage.ru_maxrss / _MAXRSS_UNITS_PER_MB}


def time_fastest_call(function: Callable[[], Any], repeat_count: int = 3) -> float:
    """Return the seconds that the fastest of `repeat_count` calls of `function` takes."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def select_device(use_gpu: bool) -> None:
    """Make child processes, ours and the peer's, use one GPU if `use_gpu`, or else the CPU."""
    os.environ["JAX_PLATFORMS"] = "cuda" if use_gpu else "cpu"
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")


def is_gpu_selected() -> bool:
    """Return whether `select_device` chose the GPU, in this process or its parent."""
    return os.environ["JAX_PLATFORMS"] == "cuda"


def time_pretraining(recipe: str, data: Path, out: Path, overrides: dict[str, Any]) -> dict:
    """Pretrain `recipe` on `data` with `overrides`, in the run directory `out`.

    Returns:
        `whole_run`: examples a second, with start-up, compilation, validation and checkpoints.
        `steps`: the same after the first log record, which includes compilation. On a GPU, where
        a later bucket's compilation would dominate, it covers the second half of the steps.
        `input_wait` and `mfu` cover the same steps.
    """
    import numpy as np

    from wfm_jax import pretrain

    seconds = time_fastest_call(lambda: pretrain(recipe, data, out, set=overrides), 1)
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    example_counts = np.diff([0] + [record["examples"] for record in records])
    durations = example_counts / [record["examples_per_s"] for record in records]
    start = len(records) // 2 if is_gpu_selected() else 1
    result = {
        "whole_run": records[-1]["examples"] / seconds,
        "steps": example_counts[start:].sum() / durations[start:].sum(),
    }
    for name in records[-1].keys() & {"input_wait", "mfu"}:
        values = [record[name] for record in records[start:]]
        result[name] = np.average(values, weights=durations[start:])
    return result


def print_rounded(result: dict[str, Any]) -> None:
    """Print `result` as one line of JSON, with four significant digits."""
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(rounded), flush=True)
