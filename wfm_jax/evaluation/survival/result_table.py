"""Result rows: each set of scores, the first set minus each other one, and means over outcomes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wfm_jax.evaluation.survival.estimates import UNDEFINED_INTERVAL, Estimate

MEAN_OUTCOME = "mean"
"""The `outcome` of the rows that average over outcomes."""


class MetricKey(NamedTuple):
    """A `metric`, with the `horizon`, `washout` and `group` that apply to it: keys of its rows."""

    metric: str
    horizon: float | None = None
    washout: float | None = None
    group: str | None = None


@dataclass
class _OutcomeTotals:
    """The running sums over outcomes for one metric. `subject_count` is the maximum."""

    estimates: dict[str, Estimate] = field(default_factory=dict)
    outcome_count: int = 0
    event_count: int = 0
    subject_count: int = 0


class ResultTable:
    """Collects estimates. An outcome with fewer than `min_events` events gets no score."""

    def __init__(self, min_events: int) -> None:
        self.min_events = max(min_events, 1)
        self._outcome_rows: list[dict[str, Any]] = []
        self._totals: dict[MetricKey, _OutcomeTotals] = defaultdict(_OutcomeTotals)

    def add_estimates(
        self,
        outcome: str,
        key: MetricKey,
        estimates: Mapping[str, Estimate | None],
        event_count: int,
        subject_count: int,
    ) -> None:
        """Add the rows of one metric of one outcome.

        Either every set of scores gets a value or none does, so that their means cover the same
        outcomes.

        Args:
            outcome: The name of the outcome.
            key: The metric.
            estimates: The estimate for each set of scores, or None where it was not computed.
            event_count: The number of events behind the estimates.
            subject_count: The number of subjects behind the estimates.
        """
        totals = self._totals[key]
        counts = {"events": event_count, "people": subject_count}
        defined = {
            name: estimate
            for name, estimate in estimates.items()
            if estimate is not None and np.isfinite(estimate.value)
        }
        if event_count < self.min_events or len(defined) < len(estimates):
            for name in estimates:
                self._outcome_rows.append(_make_row(name, outcome, key, UNDEFINED_INTERVAL, counts))
            return

        self._outcome_rows += _make_scored_rows(outcome, key, defined, counts)
        for name, estimate in defined.items():
            value, influence = totals.estimates.get(name, (0, 0))
            totals.estimates[name] = Estimate(
                value + estimate.value, influence + estimate.influence
            )
        totals.outcome_count += 1
        totals.event_count += event_count
        totals.subject_count = max(totals.subject_count, subject_count)

    def make_rows(self) -> list[dict[str, Any]]:
        """Return all rows, the means first. Their `events` is the sum over their `outcomes`."""
        mean_rows = []
        for key, totals in self._totals.items():
            count = totals.outcome_count
            if not count:
                continue
            means = {
                name: Estimate(total.value / count, total.influence / count)
                for name, total in totals.estimates.items()
            }
            counts = {
                "events": totals.event_count,
                "people": totals.subject_count,
                "outcomes": count,
            }
            mean_rows += _make_scored_rows(MEAN_OUTCOME, key, means, counts)
        return mean_rows + self._outcome_rows


def _make_row(
    features: str,
    outcome: str,
    key: MetricKey,
    interval: Mapping[str, float | None],
    counts: dict[str, int],
) -> dict[str, Any]:
    key_fields = {name: value for name, value in key._asdict().items() if value is not None}
    return {"features": features, "outcome": outcome, **key_fields, **interval, **counts}


def _make_scored_rows(
    outcome: str, key: MetricKey, estimates: Mapping[str, Estimate], counts: dict[str, int]
) -> list[dict[str, Any]]:
    event_count = counts["events"]
    is_fraction = key.metric != "calibration_slope"
    intervals = {
        name: estimate.compute_interval(event_count, is_fraction)
        for name, estimate in estimates.items()
    }
    (model_name, model), *baselines = estimates.items()
    for name, baseline in baselines:
        intervals[f"{model_name} minus {name}"] = (model - baseline).compute_interval(event_count)
    return [_make_row(name, outcome, key, interval, counts) for name, interval in intervals.items()]
