import functools

import jax
import pytest

from wfm_jax.core.imports import instantiate
from wfm_jax.models.composed import build
from wfm_jax.models.route import Route
from wfm_jax.objectives.base import initialize_objective
from wfm_jax.objectives.masked import Masked
from wfm_jax.recipes import load_recipe
from wfm_jax.signals.preprocessing import Preprocessing
from wfm_jax.training.packing import make_abstract_batch
from wfm_jax.training.train_step import count_params


def get_param_shapes(recipe, channels, **model_options):
    config = load_recipe(recipe, {f"model.{key}": value for key, value in model_options.items()})
    samples = Preprocessing(**config["segments"]).samples
    encoder = instantiate(config["model"], channels=channels, samples=samples, route=Route())
    objective = Masked(encoder)
    initialize = functools.partial(initialize_objective, objective)
    params, _, _ = jax.eval_shape(initialize, jax.random.key(0), make_abstract_batch(objective, 1))
    return params


@pytest.mark.parametrize(
    ("size", "published_count"),
    [("xxs", 138_740), ("xs", 933_204), ("s", 7_290_068), ("b", 110_763_412)],
)
def test_parameter_count_equals_sensorfm(size, published_count):
    assert count_params(get_param_shapes("lsm2", 34, size=size, cyclic=True)) == published_count


def test_lsm2_parameter_count_is_near_25m_and_equals_openmhc_without_positions():
    params = get_param_shapes("lsm2", 26, size="paper", patch=10)
    assert count_params(params) == pytest.approx(25e6, rel=0.05)
    for module_name in ("encoder", "decoder"):
        del params[module_name]["positions"]
    assert count_params(params) == 24_559_498


@pytest.mark.parametrize("millions", [2, 7, 110, 328])
def test_lsm_parameter_count_matches_the_size_name(millions):
    param_count = count_params(get_param_shapes("lsm", 26, size=f"{millions}m"))
    assert param_count == pytest.approx(millions * 1e6, rel=0.05)


def test_jaxpr_size_is_independent_of_depth():
    def count_equations(depth):
        objective = Masked(build(2, 1440, Route(), "5xs", 60, depth=depth))
        trace = jax.make_jaxpr(lambda key, batch: objective.init_with_output(key, batch, None))
        return str(trace(jax.random.key(0), make_abstract_batch(objective, 1))).count(" = ")

    assert count_equations(3) == count_equations(48)
