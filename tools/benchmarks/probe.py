"""The whole probe protocol, against the usual GridSearchCV loop on the same folds and penalties.

5 folds, 10 penalties and 20 targets, on 10,000 simulated subjects by 512 correlated features. The
loop's cost is the same for each target, so it runs `--loop-targets` of them and is extrapolated.
"""

import argparse
import json
import time

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.probe.cross_validation import ProbeConfig, cross_validate_probes
from wfm_jax.evaluation.probe.linear_models import LOGISTIC_PENALTIES, RIDGE_PENALTIES
from wfm_jax.evaluation.targets import make_target

SUBJECT_COUNT = 10_000
FEATURE_COUNT = 512
TARGET_COUNT = 20
FOLD_COUNT = 5


def simulate_data() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return correlated features, noisy linear targets and the fold of each subject."""
    rng = np.random.default_rng(0)
    latent = (
        rng.normal(size=(SUBJECT_COUNT, FEATURE_COUNT)) / np.arange(1, FEATURE_COUNT + 1) ** 0.5
    )
    rotation, _ = np.linalg.qr(rng.normal(size=(FEATURE_COUNT, FEATURE_COUNT)))
    signal = latent @ rng.normal(size=(FEATURE_COUNT, TARGET_COUNT))
    noise = 3 * rng.normal(size=(SUBJECT_COUNT, TARGET_COUNT))
    return latent @ rotation, signal + noise, rng.integers(FOLD_COUNT, size=SUBJECT_COUNT)


def predict_with_sklearn(
    features: np.ndarray, y: np.ndarray, fold: np.ndarray, logistic: bool
) -> np.ndarray:
    """Return out-of-fold values or logits for `y`, from a grid search in each `fold`."""
    if logistic:
        model = LogisticRegression(max_iter=1000)
        grid = {"logisticregression__alpha": LOGISTIC_PENALTIES}
        scoring = "neg_log_loss"
    else:
        model = Ridge()
        grid = {"ridge__alpha": RIDGE_PENALTIES}
        scoring = "neg_mean_squared_error"
    outputs = np.empty(len(y))
    for test_fold in range(FOLD_COUNT):
        training = fold != test_fold
        pipeline = make_pipeline(StandardScaler(), model)
        search = GridSearchCV(pipeline, grid, scoring=scoring, cv=PredefinedSplit(fold[training]))
        search.fit(features[training], y[training])
        predict = search.decision_function if logistic else search.predict
        outputs[~training] = predict(features[~training])
    return outputs


def main() -> None:
    """Print one JSON line of timings for ridge heads, and one for logistic heads."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loop-targets", type=int, default=1)
    loop_target_count = parser.parse_args().loop_targets
    features, values, fold = simulate_data()
    cohort = Cohort.from_folds(fold)
    for head, y in (("ridge", values), ("logistic", (values > 0).astype(float))):
        targets = [make_target(pd.Series(column, name=k)) for k, column in enumerate(y.T)]
        start = time.perf_counter()
        predictions = cross_validate_probes(
            features, targets, cohort, ProbeConfig(bootstrap_count=0)
        )
        probe_seconds = time.perf_counter() - start

        start = time.perf_counter()
        references = [
            predict_with_sklearn(features, y[:, k], fold, logistic=head == "logistic")
            for k in range(loop_target_count)
        ]
        loop_seconds = (time.perf_counter() - start) * TARGET_COUNT / loop_target_count

        first = predictions[0]
        figures = {
            "ours_s": probe_seconds,
            "loop_s": loop_seconds,
            "ratio": loop_seconds / probe_seconds,
            "largest_gap": np.abs(first.outputs[:, 0, 0] - references[0][first.rows]).max(),
        }
        rounded = {name: float(f"{value:.3g}") for name, value in figures.items()}
        print(json.dumps({"head": head, **rounded}), flush=True)


if __name__ == "__main__":
    main()
