"""Ablations: differences of probe scores, paired over subjects and seeds."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from wfm_jax.core.config import RUN_LENGTH_KEYS
from wfm_jax.scaling.laws.run_table import METRIC_SIGNS
from wfm_jax.scaling.study.grid import GridPoint, make_run_name
from wfm_jax.scaling.study.scoring import ScoresByColumn

_SCALE_AXES = ("model.size", "model.width", "data.people", "data.hours", *RUN_LENGTH_KEYS)
_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


class ScoredRun(NamedTuple):
    """A finished run: its grid `point`, its `row` of `runs.csv` and its probe `scores`."""

    point: GridPoint
    row: Mapping[str, Any]
    scores: ScoresByColumn


type _RunsBySeed = dict[int, ScoredRun]


def is_ablation_axis(axis: str) -> bool:
    """Return whether the config key `axis` is neither the seed nor a measure of scale."""
    return axis != "seed" and axis not in _SCALE_AXES


def compute_paired_interval(
    differences: Float[np.ndarray, "seeds 1+B"], subject_count: int
) -> dict[str, float]:
    """Compute a 95% t interval for a difference, over both subjects and seeds.

    The two variances are added, with Satterthwaite's degrees of freedom.

    Args:
        differences: For each seed, the difference of scores followed by its `B` replicates under
            the bootstrap over subjects.
        subject_count: The number of scored subjects.

    Returns:
        The mean `difference`, and its `low` and `high` limits.
    """
    seed_count = len(differences)
    mean = float(differences[:, 0].mean())
    # Each component is a variance of the mean, and its degrees of freedom.
    components = [(np.nanvar(differences[:, 1:].mean(0)), subject_count - 1)]
    if seed_count > 1:
        components.append((differences[:, 0].var(ddof=1) / seed_count, seed_count - 1))
    variance = sum(component for component, _ in components)
    degrees_of_freedom = 1
    if variance:
        denominator = sum(component**2 / count for component, count in components)
        degrees_of_freedom = variance**2 / denominator
    half_width = float(scipy.special.stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * variance**0.5)
    return {"difference": mean, "low": mean - half_width, "high": mean + half_width}


def compare_ablations(runs: Sequence[ScoredRun]) -> list[dict[str, Any]]:
    """Return the rows of `comparisons.csv` for `runs`.

    Each pair of values of each ablation axis is compared on each score, at every setting of the
    other axes.
    """
    rows = []
    axes = dict.fromkeys(axis for run in runs for axis in run.point)
    for axis in filter(is_ablation_axis, axes):
        for setting, arms in _group_into_arms(runs, axis).items():
            for a, b in itertools.combinations(arms, 2):
                description = {"axis": axis, "a": a, "b": b, "at": setting}
                rows += [description | row for row in _compare_arms(arms, a, b)]
    return rows


def _group_into_arms(runs: Sequence[ScoredRun], axis: str) -> dict[str, dict[str, _RunsBySeed]]:
    """Index `runs` by the setting of the other axes, then by the value of `axis`, then by seed."""
    groups: dict[str, dict[str, _RunsBySeed]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        if axis not in run.point:
            continue
        others = {key: value for key, value in run.point.items() if key not in (axis, "seed")}
        setting = make_run_name(others) if others else ""
        groups[setting][str(run.point[axis])][run.row["seed"]] = run
    return groups


def _compare_arms(arms: Mapping[str, _RunsBySeed], a: str, b: str) -> Iterator[dict[str, Any]]:
    """Yield arm `a` minus arm `b` for each score, over the seeds that both have."""
    pairs = [(run, arms[b][seed]) for seed, run in arms[a].items() if seed in arms[b]]
    if not pairs:
        return
    flops_ratios = [run_a.row["flops"] / run_b.row["flops"] for run_a, run_b in pairs]
    first_run, _ = pairs[0]
    for column, score in first_run.scores.items():
        differences = [
            np.subtract(run_a.scores[column]["model"], run_b.scores[column]["model"])
            for run_a, run_b in pairs
        ]
        interval = compute_paired_interval(np.array(differences), score["people"])
        better_arm = a if interval["difference"] * METRIC_SIGNS[score["metric"]] < 0 else b
        is_significant = interval["low"] > 0 or interval["high"] < 0
        yield {
            "score": column,
            **interval,
            "better": better_arm if is_significant else "cannot tell",
            "seeds": len(pairs),
            "flops_ratio": float(np.mean(flops_ratios)),
        }
