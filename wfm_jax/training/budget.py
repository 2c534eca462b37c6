"""Convert a budget of tokens, passes or FLOPs into a number of steps."""

import math
from typing import NamedTuple

import numpy as np

from wfm_jax.core.schema import TrainConfig
from wfm_jax.training.flops import FlopCounter
from wfm_jax.training.token_statistics import TokenMasks


class StepCost(NamedTuple):
    """How much of each kind of budget one step is expected to use."""

    tokens: float
    passes: float
    flops: float


def estimate_step_cost(
    sample: TokenMasks, count_flops: FlopCounter, row_count: int, segment_count: int
) -> StepCost:
    """Return the mean cost of a step, estimated from the token masks in `sample`.

    Args:
        sample: The masks of a sample of the training segments.
        count_flops: The FLOPs of a batch, as a function of its token counts.
        row_count: The number of rows in a global batch.
        segment_count: The number of training segments.
    """
    sample_size = len(sample.observed)
    token_counts = sample.count_tokens()
    batches = np.resize(np.arange(sample_size), (math.ceil(sample_size / row_count), row_count))
    batch_flops = [
        count_flops({name: counts[rows] for name, counts in token_counts.items()})
        for rows in batches
    ]
    return StepCost(
        tokens=sample.observed.sum(1).mean() * row_count,
        passes=row_count / segment_count,
        flops=float(np.mean(batch_flops)),
    )


def convert_budget_to_steps(train: TrainConfig, step_cost: StepCost) -> int:
    """Return the number of steps that uses the one budget in `train`, at `step_cost` each."""
    ((name, budget),) = train.budgets.items()
    return max(1, round(budget / getattr(step_cost, name)))
