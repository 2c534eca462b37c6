"""Times every command and its Python function, per recipe, on small and large simulated input.

Each is timed as a subprocess, and then as a call in this process, whose imports are complete. The
compilation cache is cleared before each recipe, so its first commands compile. The output is a
table of seconds.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import wfm_jax
from wfm_jax.recipes import RECIPE_NAMES

SIZES = ("small", "large")
SUBJECT_COUNTS = {"small": 70, "large": 500}
STEP_COUNTS = {"small": 5, "large": 50}
ROW_COUNTS = {"small": 10**4, "large": 10**6}
CHIP_COUNTS = {"small": 8, "large": 64}
MINUTES_PER_SUBJECT = 2500
_FUNCTION_NAMES = {"recipes": "list_recipes"}
_FEW_LONG_SEGMENTS = {"segments": 3, "set": {"segments.seconds": 960}}
_SIMULATE_OPTIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("ha", "accelerest"), _FEW_LONG_SEGMENTS),
    **{name: {"days": 2} for name in ("lsm", "lsm2", "sensorlm", "step2heart")},
    **{name: {"segments": 3} for name in RECIPE_NAMES if "-" in name},
}


class Invocation(NamedTuple):
    """A command, with its positional `arguments` and its keyword `options`."""

    command: str
    arguments: list[Any]
    options: dict[str, Any]


def make_invocation(command: str, *arguments: Any, **options: Any) -> Invocation:
    """Return the invocation of `command` whose Python function takes `arguments` and `options`."""
    return Invocation(command, list(arguments), options)


def list_recipe_invocations(recipe: str, size: str, directory: Path) -> Iterator[Invocation]:
    """Yield the commands that apply to `recipe`, in dependency order, with files in `directory`."""
    data = directory / "data"
    run = directory / "run"
    overrides = {"train.steps": STEP_COUNTS[size], "train.batch": 8}
    simulate_options = {"subjects": SUBJECT_COUNTS[size], **_SIMULATE_OPTIONS.get(recipe, {})}
    yield make_invocation("simulate", recipe=recipe, out=data, **simulate_options)
    yield make_invocation("pretrain", recipe, data=data, out=run, set=overrides)
    yield make_invocation("embed", run, data, out=directory / "embeddings.parquet")
    yield make_invocation("probe", run, data=data, target="age")
    yield make_invocation(
        "finetune", run, data=data, target="age", out=directory / "tuned", set=overrides
    )
    yield make_invocation("export", run, out=directory / "export")
    if recipe == "lsm2":
        yield make_invocation("inspect", run)
        yield make_invocation("report", run)
        yield make_invocation("mix", [data], out=directory / "mixture")
        yield make_invocation("plan", recipe, chip="v5e", chips=CHIP_COUNTS[size])
        config_path = write_study_config(directory, overrides)
        yield make_invocation("study", config_path, data=data, out=directory / "study")
        yield make_invocation("impute", run, data=data)
    if recipe == "sensorlm":
        yield make_invocation("classify", run, data, prompt="running")
        yield make_invocation("retrieve", run, data)
        yield make_invocation("caption", run, data)
    if recipe == "ha":
        yield make_invocation("risk", run, data=data, outcomes=data / "outcomes.csv", min_events=2)


def write_study_config(directory: Path, overrides: dict[str, int]) -> Path:
    """Write a study of two seeds with `overrides` in `directory`, and return its path."""
    config = {"recipe": "lsm2", "set": overrides, "grid": {"seed": [0, 1]}}
    path = directory / "study.py"
    path.write_text(f"def get_config():\n    return {config!r}\n")
    return path


def write_input_tables(row_count: int, directory: Path) -> dict[str, Path]:
    """Write CSV files of up to `row_count` rows in `directory`, and return their paths by name."""
    rng = np.random.default_rng(7)

    def draw_dates(first_day: int, last_day: int, count: int) -> np.ndarray:
        return np.datetime64("2015-01-01") + rng.integers(first_day, last_day, count)

    subject_ids = np.array([f"p{index}" for index in range(row_count // MINUTES_PER_SUBJECT)])
    times = pd.date_range("2024-05-01", periods=MINUTES_PER_SUBJECT, freq="min")
    run_count = int(row_count**0.5) // 4
    params, tokens = 10 ** rng.uniform([5, 7], [8, 10], (run_count, 2)).T
    losses = 0.5 + 9 / params**0.3 + 70 / tokens**0.3
    patient_ids = np.arange(row_count // 10)
    tables = {
        "minutes": {
            "subject": subject_ids.repeat(MINUTES_PER_SUBJECT),
            "time": np.tile(times, len(subject_ids)),
            "heart_rate": rng.normal(70, 9, row_count).round(1),
            "steps": rng.poisson(20, row_count),
        },
        "labels": {"subject": subject_ids, "age": rng.integers(20, 80, len(subject_ids))},
        "diagnoses": {
            "subject": rng.choice(patient_ids, row_count),
            "code": np.char.add("I", rng.integers(10, 99, row_count).astype(str)),
            "date": draw_dates(-2000, 3000, row_count),
        },
        "mapping": {"code": [f"I{number}" for number in range(10, 99)], "outcome": range(89)},
        "follow_up": {"subject": patient_ids, "wear_date": draw_dates(0, 300, len(patient_ids))},
        "runs": {
            "params": params,
            "tokens": tokens,
            "loss": losses * rng.normal(1, 0.01, run_count),
        },
    }
    paths = {name: directory / f"{name}.csv" for name in tables}
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(paths[name], index=False)
    return paths


def list_table_invocations(size: str, directory: Path) -> Iterator[Invocation]:
    """Yield the commands whose time does not depend on a recipe, with files in `directory`."""
    paths = write_input_tables(ROW_COUNTS[size], directory)
    yield make_invocation("recipes")
    yield make_invocation("inspect", paths["minutes"])
    yield make_invocation("ingest", paths["minutes"], recipe="lsm2", out=directory / "data")
    yield make_invocation("label", directory / "data", paths["labels"])
    yield make_invocation("fit", paths["runs"])
    yield make_invocation(
        "outcomes",
        paths["diagnoses"],
        mapping=paths["mapping"],
        people=paths["follow_up"],
        censor="2024-01-01",
        out=directory / "outcomes.parquet",
    )
    yield make_invocation("jobset", ["recipes"], image="wfm", chip="h100", chips=8)


def run_as_subprocess(invocation: Invocation) -> None:
    """Run `invocation` through the command line."""
    argv = [sys.executable, "-m", "wfm_jax", invocation.command]
    for argument in invocation.arguments:
        argv += argument if isinstance(argument, list) else [argument]
    for name, value in invocation.options.items():
        if name == "set":
            for key, override in value.items():
                argv += ["--set", f"{key}={override}"]
        else:
            flag = "--for" if name == "recipe" else f"--{name.replace('_', '-')}"
            argv += [flag, value]
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def run_as_function(invocation: Invocation) -> None:
    """Run `invocation` in this process, discarding its log."""
    function = getattr(wfm_jax, _FUNCTION_NAMES.get(invocation.command, invocation.command))
    with open(os.devnull, "w") as devnull, contextlib.redirect_stderr(devnull):
        function(*invocation.arguments, **invocation.options)


def measure_recipe(recipe: str, root: Path) -> Iterator[dict[str, Any]]:
    """Yield the timings of `recipe`, or of the table commands for `tables`, using `root`."""
    for cached_program in (root / "cache/wfm_jax").glob("*"):
        cached_program.unlink()
    for size, run_invocation in itertools.product(SIZES, (run_as_subprocess, run_as_function)):
        directory = Path(tempfile.mkdtemp(dir=root))
        if recipe == "tables":
            invocations = list_table_invocations(size, directory)
        else:
            invocations = list_recipe_invocations(recipe, size, directory)
        for invocation in invocations:
            start_time = time.perf_counter()
            run_invocation(invocation)
            seconds = round(time.perf_counter() - start_time, 1)
            yield {
                "recipe": recipe,
                "command": invocation.command,
                "size": size,
                "seconds": seconds,
            }
        shutil.rmtree(directory)


def main() -> None:
    """Print each command's seconds as `subprocess/function`, for the small and the large input."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["tables", *RECIPE_NAMES])
    recipes = parser.parse_args().recipes
    for name in wfm_jax.__all__:
        getattr(wfm_jax, name)  # imports the function's module
    rows = []
    with tempfile.TemporaryDirectory() as root:
        os.environ["XDG_CACHE_HOME"] = os.path.join(root, "cache")
        for recipe in recipes:
            for row in measure_recipe(recipe, Path(root)):
                print(json.dumps(row), file=sys.stderr, flush=True)
                rows.append(row)
    timings = pd.DataFrame(rows).groupby(["recipe", "command"], sort=False)["seconds"]
    print(timings.agg(lambda seconds: "{}/{}, {}/{}".format(*seconds)).to_string())


if __name__ == "__main__":
    main()
