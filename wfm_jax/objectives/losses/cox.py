"""Cox's negative log partial likelihood for many outcomes, with every tie accounted for.

A high score means an early event. Each outcome's loss is divided by its number of events, and
outcomes with no event are left out of the mean.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

Ties = Literal["efron", "breslow"]
"""The approximation for tied event times."""

_MAX_SCORE_MAGNITUDE = 1e30  # finite, so that the difference of two empty maxima is not NaN


def compute_cox_loss(
    scores: Float[ArrayLike, "B K"],
    targets: Float[ArrayLike, "B K"],
    levels: int,
    ties: Ties = "efron",
    damping: float = 0,
) -> Float[Array, ""]:
    """Compute the Cox loss of a batch from precomputed time codes, without sorting it.

    Args:
        scores: The log hazard of each subject for each of K outcomes.
        targets: Time codes from `wfm_jax.data.outcomes.time_codes.rank_outcomes`. An event at the
            g-th distinct event time is 2g - 1, and a censoring from that time until the next is
            2g. A code of 0 or NaN is in no risk set, and so serves as padding.
        levels: The second result of `rank_outcomes`. It must be static under `jax.jit`.
        ties: The approximation for tied event times.
        damping: An outcome with n events has the weight n / (n + `damping`) in the mean.

    Returns:
        The weighted mean over outcomes of the loss per event, or zero if there is no event.

    Raises:
        ValueError: If `ties` is unknown.
    """
    if ties not in ("efron", "breslow"):
        raise ValueError(f"ties must be 'efron' or 'breslow', got {ties!r}.")
    codes = jnp.nan_to_num(jnp.asarray(targets)).astype(jnp.int32)
    outcome_count = codes.shape[1]
    event = codes % 2 == 1
    level_index = ((codes + 1) // 2, jnp.arange(outcome_count))
    event_counts = jnp.zeros((levels, outcome_count), jnp.int32)
    event_counts = event_counts.at[level_index].add(event.astype(jnp.int32))
    last_risk_set = _scan_rows(jnp.add, event_counts, 0, reverse=False)[level_index]
    return _compute_risk_set_loss(scores, last_risk_set, event, ties, damping)


def _compute_risk_set_loss(
    scores: Float[ArrayLike, "B K"],
    last_risk_set: Int[Array, "B K"],
    event: Bool[Array, "B K"],
    ties: Ties,
    damping: float,
) -> Float[Array, ""]:
    """Return the loss, given the index of the last risk set that each subject belongs to.

    An outcome has one risk set for each event, numbered from 1 in time order. Index 0 holds the
    subjects who are in none.
    """
    subject_count, outcome_count = last_risk_set.shape
    subject_index = (last_risk_set, jnp.arange(outcome_count))
    risk_set = jnp.arange(subject_count + 1)[:, None]
    zeros = jnp.zeros((subject_count + 1, outcome_count), jnp.float32)
    scores = jnp.where(last_risk_set > 0, jnp.asarray(scores, jnp.float32), 0)

    # Each risk set is scaled by its own maximum score, so no range of scores causes an underflow.
    max_scores = (zeros - _MAX_SCORE_MAGNITUDE).at[subject_index].max(jax.lax.stop_gradient(scores))
    max_scores = _scan_rows(jnp.maximum, max_scores, -_MAX_SCORE_MAGNITUDE)
    scores = scores - max_scores[subject_index]
    hazard = jnp.exp(scores)
    rescale = jnp.exp(jnp.diff(max_scores, axis=0, append=max_scores[-1:]))
    exiting_hazard = zeros.at[subject_index].add(hazard)
    _, total_hazard = _scan_rows(_add_rescaled, (rescale, exiting_hazard), (1, 0))

    if ties == "efron":
        tie_count = zeros.at[subject_index].add(event.astype(jnp.float32))
        mean_tied_hazard = zeros.at[subject_index].add(hazard * event) / jnp.maximum(tie_count, 1)
        last_tied = jnp.where(tie_count > 0, risk_set, subject_count)
        last_tied = _scan_rows(jnp.minimum, last_tied, subject_count)
        total_hazard -= (last_tied - risk_set) * jnp.take_along_axis(mean_tied_hazard, last_tied, 0)

    event_count = event.sum(0)
    risk_set_mask = (risk_set > 0) & (risk_set <= event_count)
    log_normalizer = jnp.log(jnp.where(risk_set_mask, total_hazard, 1)).sum(0)
    outcome_losses = log_normalizer - jnp.where(event, scores, 0).sum(0)
    weight = (event_count > 0) / jnp.maximum(event_count + damping, 1)
    return (weight * outcome_losses).sum() / jnp.maximum((weight * event_count).sum(), 1e-9)


def _add_rescaled(later: tuple[Array, Array], current: tuple[Array, Array]) -> tuple[Array, Array]:
    """Combine two `(scale, sum)` pairs, converting the `later` sum to the `current` scale."""
    later_scale, later_sum = later
    scale, current_sum = current
    return later_scale * scale, current_sum + scale * later_sum


def _scan_rows(combine: Callable, rows: Any, identity: Any, reverse: bool = True) -> Any:
    """Return the inclusive scan of the associative `combine` along axis 0 of the pytree `rows`.

    On a CPU, a sequential loop compiles and runs faster than a parallel scan.
    """
    if jax.default_backend() != "cpu":
        return jax.lax.associative_scan(combine, rows, reverse=reverse)

    def accumulate_row(carry: Any, row: Any) -> tuple[Any, Any]:
        carry = combine(carry, row)
        return carry, carry

    initial = jax.tree.map(lambda x, value: jnp.full_like(x[0], value), rows, identity)
    return jax.lax.scan(accumulate_row, initial, rows, reverse=reverse)[1]
