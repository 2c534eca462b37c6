"""The time and peak memory of a whole `wfm risk` job on simulated day vectors."""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from wfm_jax.data.outcomes.outcome_table import Outcomes, write_outcomes

TRAIT_COUNT = 32
ROWS_PER_GROUP = 2**15
DEFAULT_SIZES = {"people": 97_696, "outcomes": 390, "days": 7, "width": 1536}


def write_simulated_tables(
    directory: Path, subject_count: int, outcome_count: int, day_count: int, feature_count: int
) -> None:
    """Write `features.parquet`, `labels.parquet` and `outcomes.parquet` to `directory`.

    Latent traits drive both the day vectors and the hazards. Prevalence runs from 0.3% to 15%.
    """
    rng = np.random.default_rng(0)

    def draw_normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    subject_ids = np.array([f"p{number:06d}" for number in range(subject_count)])
    traits = draw_normal(subject_count, TRAIT_COUNT)
    mixing = draw_normal(TRAIT_COUNT, feature_count)
    age = draw_normal(subject_count)

    day_subjects = np.arange(subject_count).repeat(day_count)
    fields = [(f"embedding_{index}", pa.float32()) for index in range(feature_count)]
    schema = pa.schema([("subject", pa.string()), *fields])
    path = directory / "features.parquet"
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression="none") as writer:
        for subjects in np.array_split(day_subjects, math.ceil(len(day_subjects) / ROWS_PER_GROUP)):
            day_traits = traits[subjects] + draw_normal(len(subjects), TRAIT_COUNT)
            features = day_traits @ mixing + 3 * draw_normal(len(subjects), feature_count)
            writer.write_table(pa.table([subject_ids[subjects], *features.T.copy()], schema=schema))

    labels = {
        "subject": subject_ids,
        "age": 60 + 8 * age,
        "sex": rng.choice(["f", "m"], subject_count),
        "bmi": 27 + 4 * draw_normal(subject_count),
    }
    pd.DataFrame(labels).to_parquet(directory / "labels.parquet")

    shared_risk = 0.5 * (traits[:, :1] + age[:, None])
    hazard_ratio = np.exp(shared_risk + 0.05 * traits @ draw_normal(TRAIT_COUNT, outcome_count))
    prevalence = np.geomspace(0.003, 0.15, outcome_count)
    hazard = hazard_ratio * prevalence / hazard_ratio.mean(0) / 8  # Over about 8 years.
    onset = rng.exponential(1 / hazard)
    censoring_time = rng.uniform(7, 9, (subject_count, 1))
    years = (np.ceil(np.minimum(onset, censoring_time) * 365) / 365).astype(np.float32)
    outcome_names = [f"o{index}" for index in range(outcome_count)]
    outcomes = Outcomes(list(subject_ids), outcome_names, years, onset < censoring_time)
    write_outcomes(outcomes, directory / "outcomes.parquet")


def main() -> None:
    """Run `wfm risk` in a subprocess, and print its cost and its mean concordances as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in DEFAULT_SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_simulated_tables(directory, sizes.people, sizes.outcomes, sizes.days, sizes.width)
        command = [sys.executable, "-m", "wfm_jax", "risk", f"--out={directory / 'out'}", "--json"]
        for name in ("features", "labels", "outcomes"):
            command.append(f"--{name}={directory / name}.parquet")
        start = time.perf_counter()
        result = json.loads(subprocess.check_output(command))
        seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    mean_concordances = {
        row["features"]: row["value"]
        for row in result["rows"]
        if (row["outcome"], row["metric"]) == ("mean", "harrell_c") and "washout" not in row
    }
    figures = {
        "minutes": seconds / 60,
        "cpu_minutes": (usage.ru_utime + usage.ru_stime) / 60,
        "peak_gb": usage.ru_maxrss / 2**20,
        "best_steps": [member["step"] for member in result["training"]],
        "mean_c": mean_concordances,
    }
    print(json.dumps(vars(sizes) | figures, indent=1))


if __name__ == "__main__":
    main()
