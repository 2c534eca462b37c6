import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.helpers import compute_relative_error
from tests.models.helpers import jit_unoptimized, sample_weights
from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.models import mbconv, resnet
from wfm_jax.models.route import Route
from wfm_jax.recipes import load_training_config
from wfm_jax.signals.preprocessing import Preprocessing
from wfm_jax.training.build import build_objective
from wfm_jax.training.flops import get_weight_shapes
from wfm_jax.training.packing import make_batch
from wfm_jax.training.train_step import count_params


def get_param_shapes(recipe, size):
    config = load_training_config(recipe, {"model.size": size})
    input_spec = InputSpec([{"name": "a"}], Preprocessing(**config.segments), None)
    params, _, _ = get_weight_shapes(build_objective(config, input_spec, Route()))
    return params


def test_papagei_has_the_published_parameter_counts_minus_one_unused_norm():
    params = get_param_shapes("papagei-s", "paper")
    unused_count = 64
    assert count_params(params) == 5_785_612 - unused_count
    assert count_params(params["encoder"]) == 4_993_024 - unused_count
    assert list(get_param_shapes("papagei-p", "5xs")) == ["encoder"]


@pytest.mark.parametrize(
    ("recipe", "published_count"), [("apple-ppg", 3.3e6), ("apple-ecg", 2.5e6)]
)
def test_apple_style_encoders_have_the_published_size(recipe, published_count):
    encoder_params = get_param_shapes(recipe, "paper")["encoder"]
    assert count_params(encoder_params) == pytest.approx(published_count, rel=0.05)
    assert sum(name.startswith("block") for name in encoder_params) == 16


@pytest.mark.parametrize("architecture", [resnet, mbconv])
def test_masked_padding_does_not_change_outputs_or_batch_statistics(architecture):
    def encode_in_training_mode(values):
        encoder = architecture.build(1, values.shape[-1], Route(), "5xs", 32)
        token_mask = encoder.grid.compute_token_mask(values[0])[None]
        batch = make_batch(values, {"all": token_mask}, {"all": 16})
        batch = dataclasses.replace(batch, values=np.nan_to_num(values, nan=9e9))
        shapes = jax.eval_shape(encoder.init, jax.random.key(0), batch, batch.tokens["all"])
        variables = sample_weights(np.random.default_rng(1), shapes, 0.5)
        apply = jit_unoptimized(functools.partial(encoder.apply, mutable=["batch_stats"]))
        return apply(variables, batch, batch.tokens["all"])

    values = np.random.default_rng(0).normal(size=(1, 4, 1, 64)).astype("f4")
    padded_values = np.pad(values, ((0, 0), (0, 0), (0, 0), (0, 64)), constant_values=np.nan)
    expected = encode_in_training_mode(values)
    assert compute_relative_error(encode_in_training_mode(padded_values), expected) < 1e-4
