"""Print `wfm probe`'s macro-F1 for all subjects, and again without fold 0, used for tuning.

Usage: python score.py DATASET RUN...

Each difference is the first run's score minus that of the row.
"""

import sys
from pathlib import Path

import pandas as pd

from wfm_jax.data.dataset import Dataset
from wfm_jax.evaluation.bootstrap import compute_t_interval
from wfm_jax.evaluation.probe.cross_validation import (
    ProbeConfig,
    cross_validate_probes,
    get_bootstrap_count,
)
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.evaluation.targets import make_target
from wfm_jax.training.run import open_runs

dataset_path, *run_paths = sys.argv[1:]
dataset = Dataset(dataset_path)
target = make_target(dataset.read_labels(per_segment=True)["activity"])
feature_sets = {}
for run_path in map(Path, run_paths):
    run_features = RunFeatures([open_runs(run_path)], dataset, per_segment=True)
    feature_sets[run_path.name] = run_features.trained_features
    feature_sets[f"{run_path.name} untrained"] = run_features.compute_untrained_features()
cohort = run_features.embedded_cohort
feature_sets |= run_features.compute_baseline_features()

config = ProbeConfig(get_bootstrap_count([target]))
first_run_replicates = {}  # By subject count, which identifies the subset of subjects.
rows = []
for name, features in feature_sets.items():
    (predictions,) = cross_validate_probes(features, [target], cohort, config)
    for row_mask in (None, cohort.fold != 0):
        replicates = predictions.compute_scores(row_mask)["macro_f1"]
        subject_count = predictions.count_subjects(row_mask)
        reference = first_run_replicates.setdefault(subject_count, replicates)
        score = compute_t_interval(replicates, subject_count)
        difference = compute_t_interval(reference - replicates, subject_count)
        row = {"features": name, "people": subject_count, **score}
        rows.append(row | {f"difference_{key}": value for key, value in difference.items()})
print(pd.DataFrame(rows).round(4).to_csv(index=False), end="")
