import itertools

import jax
import numpy as np
import pytest

from tests.helpers import compute_relative_error
from tests.models.helpers import jit_unoptimized, sample_weights
from wfm_jax import InputError
from wfm_jax.models.backbones import BACKBONES
from wfm_jax.models.composed import build
from wfm_jax.models.route import Route
from wfm_jax.models.tokenizers import TOKENIZERS
from wfm_jax.training.packing import make_batch

FAST_COMBINATIONS = [("mtan", "rotary"), ("event", "mamba")]
COMBINATIONS = [
    pytest.param(*combination, marks=[] if combination in FAST_COMBINATIONS else [pytest.mark.slow])
    for combination in itertools.product(TOKENIZERS, BACKBONES)
]


def make_single_pack(values, token_mask):
    return make_batch(values[None].astype("f4"), {"visible": token_mask[None]}, {"visible": 64})


@pytest.mark.parametrize(("tokenizer", "backbone"), COMBINATIONS)
def test_row_embedding_depends_only_on_its_visible_samples(tokenizer, backbone):
    model = build(3, 24, Route(), "5xs", 4, tokenizer=tokenizer, backbone=backbone, depth=2)
    grid = model.grid
    rng = np.random.default_rng(0)
    values = np.where(rng.random((3, 3, 24)) < 0.2, np.nan, rng.normal(size=(3, 3, 24)))
    visible = grid.compute_token_mask(values) & (rng.random((3, grid.positions)) < 0.7)
    batch = make_single_pack(values, visible)
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch, batch.tokens["visible"])
    variables = sample_weights(rng, shapes, 0.3)

    @jit_unoptimized
    def embed_rows(batch):
        return model.apply(variables, batch, batch.tokens["visible"]).pooled[0]

    # Move the middle row to the front, overwrite its masked samples, and drop the other rows.
    masked_samples = grid.from_patches(np.repeat(~visible[..., None], grid.size, -1))
    order = [1, 0, 2]
    first_row_only = np.array([[True], [False], [False]])
    isolated_batch = make_single_pack(
        np.where(masked_samples, 99, values)[order], visible[order] & first_row_only
    )
    expected = embed_rows(batch)
    assert compute_relative_error(embed_rows(isolated_batch)[0], expected[1]) < 1e-5
    shifted_batch = make_single_pack(values + 1, visible)
    assert compute_relative_error(embed_rows(shifted_batch), expected) > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "tst", "filled": True}, "model.filled requires model.tokenizer=patch"),
        ({"tokenizer": "event", "height": 2}, "one channel per token, got model.height=2"),
        ({"relative": True}, "order of its tokens"),
        ({"relative": True, "backbone": "gru"}, "3 channels indistinguishable"),
        ({"backbone": "rotary", "sizes": {"5xs": "12/1/4+12/1/1"}}, "even head dimension, got 3"),
        ({"backbone": "mambo"}, "mamba"),
        ({"kernels": [3, 0]}, r"model.kernels must be positive integers.*got \[3, 0\]"),
        ({"sizes": {"5xs": "12/1/4"}}, "model.sizes.5xs must give width/depth/heads"),
        ({"width": 18}, "model.width must be divisible by 4.*got 18"),
    ],
)
def test_invalid_options_raise_with_the_cause(options, message):
    with pytest.raises(InputError, match=message):
        build(3, 24, Route(), "5xs", 4, **options)
