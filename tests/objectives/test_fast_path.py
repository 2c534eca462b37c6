"""Packing, tiled attention and skipped outputs must not change the loss or its gradient."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from tests import reference_losses
from tests.helpers import compute_relative_error
from tests.models.helpers import sample_weights
from wfm_jax.core.hashing import fold_in
from wfm_jax.core.schema import MeshConfig
from wfm_jax.models.composed import ComposedEncoder
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.transformer import TransformerConfig
from wfm_jax.objectives.base import Objective, initialize_objective
from wfm_jax.objectives.contrastive import Contrastive
from wfm_jax.objectives.jepa import Jepa
from wfm_jax.objectives.masked import Masked
from wfm_jax.training.devices.compilation import jit_for_platform
from wfm_jax.training.devices.kernels import select_kernels
from wfm_jax.training.devices.sharding import make_mesh
from wfm_jax.training.packing import make_abstract_batch, make_batch
from wfm_jax.training.train_step import compute_loss_and_grads

GRID = PatchGrid(channels=3, samples=200, patch=5)
ROW_COUNT = 8
SUBJECTS = np.array([0, 0, 1, 1, 0, 0, 2, 2])  # subject 0 is sampled twice
OBJECTIVES = {"masked": Masked, "contrastive": Contrastive, "jepa": Jepa}
OBJECTIVE_NAMES = [
    "masked",
    pytest.param("contrastive", marks=pytest.mark.long),
    pytest.param("jepa", marks=pytest.mark.long),
]


class CompiledObjective(NamedTuple):
    objective: Objective
    state: dict
    mesh: Mesh
    compute_loss_and_grads: Callable


@functools.cache
def compile_objective(name):
    mesh = make_mesh(MeshConfig(data=1, fsdp=1, tensor=1))
    decoder_depth = 2 if name == "masked" else 1  # covers both branches of the decoder
    encoder = ComposedEncoder(
        GRID,
        select_kernels(mesh),
        shape=TransformerConfig(16, 3, 2),
        decoder_shape=TransformerConfig(8, decoder_depth, 2),
    )
    objective = OBJECTIVES[name](encoder)
    initialize = functools.partial(initialize_objective, objective)
    shapes = jax.eval_shape(initialize, jax.random.key(0), make_abstract_batch(objective, 1))
    params, _, teacher = sample_weights(np.random.default_rng(0), shapes, 0.3)
    state = {"params": params, "buffers": {}, "teacher": teacher}
    compiled = jit_for_platform(
        mesh, functools.partial(compute_loss_and_grads, objective), runs_once=True
    )
    return CompiledObjective(objective, state, mesh, functools.partial(compiled, state))


def sample_values_and_masks(objective, missing_fraction):
    rng = np.random.default_rng(1)
    patches = rng.normal(size=(ROW_COUNT, GRID.positions, GRID.patch)).astype("f4")
    patches[rng.random(patches.shape[:2]) < missing_fraction] = np.nan
    if missing_fraction:
        patches[rng.random(patches.shape) < 0.1] = np.nan
        patches[-1] = np.nan
    observed = GRID.compute_token_mask_from_counts(np.isfinite(patches).sum(-1))
    masks = objective.select(observed, fold_in(0, np.arange(ROW_COUNT)))
    return patches.reshape(ROW_COUNT, GRID.channels, -1), masks


def make_single_pack(values, masks, packed_length=ROW_COUNT * GRID.positions):
    pack_masks = {name: mask[None] for name, mask in masks.items()}
    return make_batch(values[None], pack_masks, dict.fromkeys(masks, packed_length), SUBJECTS[None])


@pytest.mark.parametrize("name", OBJECTIVE_NAMES)
def test_loss_and_gradients_match_the_dense_reference(name):
    objective, state, mesh, compute_packed = compile_objective(name)

    def compute_reference(values, masks):
        def compute_loss(params):
            return reference_losses.compute_loss(
                name, objective.encoder, params, state["teacher"], values, masks, SUBJECTS
            )

        return jax.value_and_grad(compute_loss)(state["params"])

    jit_once = functools.partial(jit_for_platform, mesh, runs_once=True)
    compiled_reference = jit_once(compute_reference)
    for missing_fraction in (0, 0.5, 0.95):
        values, masks = sample_values_and_masks(objective, missing_fraction)
        (loss, _), grads = compute_packed(make_single_pack(values, masks))
        if name == "contrastive":  # its Python loop needs the masks at trace time
            reference = jit_once(functools.partial(compute_reference, masks=masks))(values)
        else:
            reference = compiled_reference(values, masks)
        expected_loss, expected_grads = reference
        assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
        assert compute_relative_error(grads, expected_grads) < 1e-5


@pytest.mark.parametrize("name", OBJECTIVE_NAMES)
def test_values_of_missing_samples_have_no_effect(name):
    objective, _, _, compute_packed = compile_objective(name)
    batch = make_single_pack(*sample_values_and_masks(objective, 0.5))
    expected = compute_packed(batch)
    for fill_value in (0.0, 1e30, np.inf):
        values = np.where(batch.observed, batch.values, np.float32(fill_value))
        assert compute_relative_error(compute_packed(batch.replace(values=values)), expected) == 0


@pytest.mark.long
def test_packed_length_has_no_effect():
    objective, _, _, compute_packed = compile_objective("masked")
    values, masks = sample_values_and_masks(objective, 0.5)
    min_length = max(mask.sum() for mask in masks.values())
    actual = compute_packed(make_single_pack(values, masks, min_length))
    assert compute_relative_error(actual, compute_packed(make_single_pack(values, masks))) < 1e-6
