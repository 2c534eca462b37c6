"""Checks for a misleading risk study: errors before the slow part, and warnings around it."""

from collections.abc import Sequence
from typing import Any

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import normalize_name
from wfm_jax.data.outcomes.outcome_table import Outcomes
from wfm_jax.evaluation.risk.population import Population

_MIN_EVENTS_PER_BATCH = 3
_SUSPICIOUS_CONCORDANCE = 0.96

# Follow-up is taken to be in another unit, such as days for years, if it is many times longer than
# the model's horizon, and the two lie on either side of the longest plausible time in years.
_UNIT_MISMATCH_RATIO = 6
_MAX_YEARS = 50


def check_no_outcome_leak(population: Population, outcome_names: Sequence[str]) -> None:
    """Raise InputError if an input of `population` is named like one of `outcome_names`."""
    reserved_names = {"time", "event", *map(normalize_name, outcome_names)}
    inputs = {"feature": population.day_reader.feature_columns, "covariate": population.coding}
    for role, names in inputs.items():
        for name in names:
            if normalize_name(name) in reserved_names:
                raise InputError(f"The {role} '{name}' looks like an outcome. Remove or rename it.")


def check_same_time_unit(
    model_horizons: Sequence[float], default_horizons: Sequence[float]
) -> None:
    """Raise InputError if a new cohort's `default_horizons` dwarf the saved `model_horizons`."""
    if not (model_horizons and default_horizons):
        return
    horizon = model_horizons[-1]
    follow_up = default_horizons[-1]
    if follow_up > _UNIT_MISMATCH_RATIO * horizon and horizon < _MAX_YEARS <= follow_up:
        raise InputError(
            f"Follow-up runs to about {follow_up:g}, but the model's horizon is {horizon:g}. "
            "Give the times in the unit that it was fitted in."
        )


def get_training_warnings(
    population: Population, outcomes: Outcomes, batch_size: int, min_events: int
) -> list[str]:
    """Return warnings if `population` lacks age, or `outcomes` are too rare for `batch_size`.

    Outcomes with fewer than `min_events` events get no score, and so no warning.
    """
    warnings = []
    event_counts = outcomes.event[population.usable].sum(0)
    events_per_batch = event_counts * batch_size / population.usable.sum()
    is_too_rare = (event_counts >= min_events) & (events_per_batch < _MIN_EVENTS_PER_BATCH)
    if is_too_rare.any():
        warnings.append(
            f"{is_too_rare.sum()} outcomes have under {_MIN_EVENTS_PER_BATCH} events in a batch of "
            f"{batch_size}. Raise --set batch."
        )
    if not any("age" in name.lower() for name in population.coding):
        warnings.append(
            "Age is not among the covariates, so the scores and the shared axis may mostly reflect "
            "it. Name it with --covariates."
        )
    return warnings


def get_high_concordance_warnings(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Return a warning if the overall Harrell's C in any of the result `rows` suggests a leak."""
    outcome_names = []
    for row in rows:
        is_overall = row["metric"] == "harrell_c" and "washout" not in row and "group" not in row
        if is_overall and row["low"] is not None and row["low"] > _SUSPICIOUS_CONCORDANCE:
            outcome_names.append(row["outcome"])
    if not outcome_names:
        return []
    return [
        f"C is near 1 for {format_list(dict.fromkeys(outcome_names))}. Check that no input leaks "
        "the outcome."
    ]
