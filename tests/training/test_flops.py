"""FLOPs counted from the jaxpr equal closed-form counts."""

import numpy as np
import pytest

from wfm_jax.models.composed import build
from wfm_jax.models.route import Route
from wfm_jax.objectives.contrastive import Contrastive
from wfm_jax.objectives.jepa import Jepa
from wfm_jax.objectives.masked import Masked
from wfm_jax.training.flops import make_flop_counter

CHANNELS = 26
SAMPLES = 1440
PATCH = 20
POSITIONS = CHANNELS * SAMPLES // PATCH

# Model size `s`, whose decoder has 2 layers.
WIDTH = 256
DEPTH = 8
DECODER_WIDTH = 192
PROJECTION_SIZE = 64

# The token counts of each row.
VISIBLE = np.array([400, 13, 0, 900])
SCORED = np.array([600, 50, 700, 0])
OBSERVED = VISIBLE + SCORED
ROW_COUNT = len(VISIBLE)


def count_layer_flops(query_count, key_count, width):
    projections_and_mlp = 20 * query_count * width**2 + 4 * key_count * width**2
    return projections_and_mlp + 4 * query_count * key_count * width


def count_encoder_flops(token_count):
    return DEPTH * count_layer_flops(token_count, token_count, WIDTH)


def count_expected_flops(objective_class):
    """Return the FLOPs of a step. With its gradients, a matmul costs 3 times its forward pass."""
    embedding_flops = 2 * PATCH * WIDTH
    # The patch embedding costs only 2 times, since its input needs no gradient.
    row_flops = 3 * count_encoder_flops(VISIBLE) + 2 * embedding_flops * VISIBLE
    if objective_class is Contrastive:
        projector_flops = 2 * (WIDTH + PROJECTION_SIZE) * 2 * WIDTH
        similarity_flops = 2 * ROW_COUNT * ROW_COUNT * PROJECTION_SIZE
        return (row_flops + 3 * projector_flops).sum() + 3 * similarity_flops

    decoder_flops = (
        2 * VISIBLE * WIDTH * DECODER_WIDTH
        + count_layer_flops(POSITIONS, POSITIONS, DECODER_WIDTH)
        + count_layer_flops(SCORED, POSITIONS, DECODER_WIDTH)
    )
    output_size = PATCH if objective_class is Masked else WIDTH
    row_flops += 3 * (decoder_flops + 2 * SCORED * DECODER_WIDTH * output_size)
    if objective_class is Jepa:  # The teacher has no backward pass.
        row_flops += count_encoder_flops(OBSERVED) + embedding_flops * OBSERVED
    return row_flops.sum()


@pytest.mark.parametrize("objective_class", [Masked, Contrastive, Jepa])
def test_flop_count_equals_the_closed_form(objective_class):
    objective = objective_class(build(CHANNELS, SAMPLES, Route(), "s", PATCH))
    count_flops = make_flop_counter(objective, ROW_COUNT)
    token_counts = {"visible": VISIBLE, "scored": SCORED, "observed": OBSERVED}
    assert count_flops(token_counts) == count_expected_flops(objective_class)
