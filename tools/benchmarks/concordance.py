"""Harrell's C for 97,696 simulated subjects by 390 outcomes, against lifelines.

Prevalence runs from 0.3% to 30%, evenly on a log scale, and times are whole days. Ours scores every
outcome. lifelines scores `--sample` outcomes, from the rarest to the most common, and is
extrapolated. So is our slower function, which also gives an interval. All run on one core, and are
measured in CPU time.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from lifelines.utils import concordance_index
from threadpoolctl import threadpool_limits

from wfm_jax.evaluation.survival.concordance import estimate_concordance
from wfm_jax.evaluation.survival.harrell import compute_harrell_c

SUBJECT_COUNT = 97_696
OUTCOME_COUNT = 390


def simulate_outcome(prevalence: float, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return the scores, times in days and event flags of an outcome with this `prevalence`."""
    scores = rng.normal(size=SUBJECT_COUNT).astype(np.float32)
    onset = rng.exponential(size=SUBJECT_COUNT) / np.exp(0.7 * scores)
    censoring_time = rng.uniform(2500, 3300, SUBJECT_COUNT)
    onset *= censoring_time.mean() / np.quantile(onset, prevalence)
    days = np.ceil(np.minimum(onset, censoring_time)).astype(np.float32)
    return scores, days, onset <= censoring_time


def time_call(durations: list[float], function: Callable[..., Any], *arguments: np.ndarray) -> Any:
    """Return `function(*arguments)`, and append its CPU seconds to `durations`."""
    start = time.process_time()
    result = function(*arguments)
    durations.append(time.process_time() - start)
    return result


def main() -> None:
    """Print the timings, their ratios and the largest disagreement as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=14)
    sampled_outcomes = np.linspace(0, OUTCOME_COUNT - 1, parser.parse_args().sample).round()
    rng = np.random.default_rng(0)
    our_seconds = []
    lifelines_seconds = []
    interval_seconds = []
    differences = []
    for index, prevalence in enumerate(np.geomspace(0.003, 0.3, OUTCOME_COUNT)):
        scores, days, event = simulate_outcome(prevalence, rng)
        value = time_call(our_seconds, compute_harrell_c, scores, days, event)
        if index in sampled_outcomes:
            reference = time_call(lifelines_seconds, concordance_index, days, -scores, event)
            estimate = time_call(interval_seconds, estimate_concordance, scores, days, event)
            differences += [abs(reference - value), abs(estimate.value - value)]
    figures = {
        "ours_s": sum(our_seconds),
        "lifelines_s": np.mean(lifelines_seconds) * OUTCOME_COUNT,
        "lifelines_outcomes": len(lifelines_seconds),
        "ratio": np.mean(lifelines_seconds) / np.mean(our_seconds),
        "ratio_rarest": lifelines_seconds[0] / np.mean(our_seconds[:3]),
        "ratio_commonest": lifelines_seconds[-1] / np.mean(our_seconds[-3:]),
        "ratio_with_interval": sum(lifelines_seconds) / sum(interval_seconds),
        "largest_gap": max(differences),
    }
    print(json.dumps({name: float(f"{value:.3g}") for name, value in figures.items()}))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
