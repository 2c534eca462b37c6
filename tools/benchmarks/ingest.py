"""Time `wfm ingest` on simulated files: against actipy, at 1x and 10x, and with a large index."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[2]))  # for the tests' writers of device files

from tests.device_files import write_cwa
from tests.export_files import write_apple_export

WFM_COMMAND = (sys.executable, "-m", "wfm_jax")
ACTIPY_SCRIPT = """
import sys, actipy
actipy.read_device(sys.argv[1], lowpass_hz=15, calibrate_gravity=True, detect_nonwear=True,
                   resample_hz=30, verbose=False)
"""
FIRST_BATCH_SCRIPT = """
import sys
from wfm_jax.data.dataset import Dataset
from wfm_jax.recipes import load_training_config
from wfm_jax.training.setup import prepare_training
prepare_training(load_training_config("lsm2"), Dataset(sys.argv[1])).load_host_batch(0)
"""


def measure_command(*command: Any) -> dict[str, float]:
    """Run `command`, and return its wall time and the peak memory of its largest process."""
    start_time = time.perf_counter()
    process = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed with wait status {status}.")
    return {"s": round(time.perf_counter() - start_time, 1), "peak_mb": usage.ru_maxrss >> 10}


def run_in_child(function: Callable[..., Any], *arguments: Any) -> None:
    """Call `function` in a fork, since later children would inherit this process's peak memory."""
    pid = os.fork()
    if pid == 0:
        function(*arguments)
        os._exit(0)
    os.waitpid(pid, 0)


def measure_ingest(directory: Path, source: Path, recipe: str) -> dict[str, float]:
    output = directory / "data"
    shutil.rmtree(output, ignore_errors=True)
    return measure_command(*WFM_COMMAND, "ingest", source, "--for", recipe, "--out", output)


def simulate_acceleration(hours: float) -> Iterator[np.ndarray]:
    """Yield minutes of rest and of movement in random poses, from a miscalibrated device."""
    rng = np.random.default_rng(0)
    for _ in range(round(hours * 6)):
        poses = rng.normal(size=(10, 1, 3))
        noise_sd = np.where(rng.random((10, 1, 1)) < 0.4, 0.004, 0.2).astype("f4")
        gravity = poses / np.linalg.norm(poses, axis=2, keepdims=True)
        acceleration = gravity + noise_sd * rng.standard_normal((10, 5910, 3), "f4")
        yield acceleration.reshape(-1, 3) * [1.03, 0.98, 1.01] + [0.04, -0.02, 0.03]


def write_acceleration(path: Path, hours: float) -> None:
    write_cwa(path, simulate_acceleration(hours), true_rate=98.5)


def write_table(path: Path, subject_indices: range, day_count: int = 14) -> None:
    minutes = pd.date_range("2024-03-01", periods=day_count * 1440, freq="min")
    times = minutes.strftime("%Y-%m-%d %H:%M")
    with path.open("w") as file:
        for index in subject_indices:
            rng = np.random.default_rng(index)
            columns = {name: rng.poisson(60, len(times)) for name in ("heart_rate", "steps")}
            table = pd.DataFrame({"subject": f"p{index}", "time": times, **columns})
            table.to_csv(file, index=False, header=index == subject_indices[0])


def write_tables(directory: Path, subject_count: int) -> None:
    directory.mkdir()
    for index in range(subject_count):
        write_table(directory / f"p{index}.csv", range(index, index + 1))


def measure_cwa(directory: Path, actipy_python: str | None) -> dict[str, Any]:
    path = directory / "week.cwa"
    run_in_child(write_acceleration, path, 168)
    result: dict[str, Any] = {"ours": measure_ingest(directory, path, "patch-acc")}
    result["notes"] = json.loads((directory / "data/dataset.json").read_text())["notes"]
    if actipy_python:
        result["actipy"] = measure_command(actipy_python, "-c", ACTIPY_SCRIPT, path)
        result["ratio"] = round(result["actipy"]["s"] / result["ours"]["s"], 1)
    return result


def measure_apple_export(directory: Path) -> dict[str, Any]:
    path = directory / "export.xml"
    run_in_child(write_apple_export, path, 2_500_000)
    return {"file_mb": path.stat().st_size // 10**6, **measure_ingest(directory, path, "lsm2")}


def measure_scaling(directory: Path) -> dict[str, Any]:
    """Measure each kind of source at its base size and at ten times that."""
    cases = {
        "a.cwa": (lambda path, scale: write_acceleration(path, 16.8 * scale), "patch-acc"),
        "a.csv": (lambda path, scale: write_table(path, range(50 * scale)), "lsm2"),
        "files": (lambda path, scale: write_tables(path, 50 * scale), "lsm2"),
    }
    result = {}
    for name, (write_source, recipe) in cases.items():
        for scale in (1, 10):
            path = directory / f"{scale}{name}"
            run_in_child(write_source, path, scale)
            result[f"{name} x{scale}"] = measure_ingest(directory, path, recipe)
    return result


def enlarge_dataset(directory: Path, subject_count: int, segments_per_subject: int) -> None:
    """Repeat a small dataset's index rows and its one shard. Each subject gets a new signature."""
    from wfm_jax.data.leakage import write_signatures

    segment_count = subject_count * segments_per_subject
    index_path = directory / "index.parquet"
    rows = pq.read_table(index_path)
    with pq.ParquetWriter(index_path, rows.schema) as writer:
        for start in range(0, segment_count, len(rows)):
            row_subjects = (start + np.arange(len(rows))) // segments_per_subject
            table = rows.set_column(0, "subject", pa.array(row_subjects).cast(pa.string()))
            writer.write_table(table[: segment_count - start], 4096)
    full_shard_count, remainder = divmod(segment_count, len(rows))
    for shard in range(1, full_shard_count + 1):
        (directory / f"records-{shard:05d}.array_record").symlink_to("records-00000.array_record")

    indices = np.arange(subject_count)
    subjects = pd.read_parquet(directory / "subjects.parquet").sample(subject_count, replace=True)
    subjects = subjects.assign(
        subject=indices.astype(str),
        first_row=indices * segments_per_subject,
        rows=segments_per_subject,
        fold=indices % 5,
    )
    subjects.to_parquet(directory / "subjects.parquet", index=False)
    rng = np.random.default_rng(0)
    signatures = (rng.integers(2**63, size=144, dtype=np.uint64) for _ in indices)
    write_signatures(directory, ((hashes[:16], [hashes[16:]]) for hashes in signatures))

    manifest = json.loads((directory / "dataset.json").read_text())
    shards = [len(rows)] * full_shard_count + [remainder]
    manifest |= {"subjects": subject_count, "segments": segment_count, "shards": shards}
    (directory / "dataset.json").write_text(json.dumps(manifest))


def measure_large_index(directory: Path) -> dict[str, Any]:
    """Measure a cold start to the first batch, and a one-step run, on 1 million subjects."""
    dataset = directory / "data"
    options = ("--subjects", 512, "--days", 32, "--channels", 2, "--set", "segments.min_seconds=0")
    measure_command(*WFM_COMMAND, "simulate", "--for", "lsm2", *options, "--out", dataset)
    run_in_child(enlarge_dataset, dataset, 10**6, 100)
    pretrain = ("pretrain", "lsm2", "--data", dataset, "--out", directory / "run")
    return {
        "index_mb": (dataset / "index.parquet").stat().st_size // 10**6,
        "first_batch": measure_command(sys.executable, "-c", FIRST_BATCH_SCRIPT, dataset),
        "one_step_run": measure_command(*WFM_COMMAND, *pretrain, "--set", "train.steps=1"),
    }


def main() -> None:
    cases = {
        "cwa": lambda directory: measure_cwa(directory, arguments.actipy_python),
        "apple": measure_apple_export,
        "tenfold": measure_scaling,
        "index": measure_large_index,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=cases, help="default: all")
    parser.add_argument("--actipy-python", help="a Python that has actipy, which requires Java")
    arguments = parser.parse_args()
    for name in arguments.case or cases:
        with tempfile.TemporaryDirectory() as directory:
            result = cases[name](Path(directory))
        print(json.dumps({"case": name, **result}), flush=True)


if __name__ == "__main__":
    main()
