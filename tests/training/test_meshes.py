"""Sharding, gradient accumulation and remat change memory and communication, but no result."""

import math

import jax
import pytest

from tests.helpers import CENTERED_OBJECTIVE, compute_relative_error
from tests.training.mesh_workers import train_on_meshes
from wfm_jax.core.subprocesses import run_in_subprocess

# A variant is a mesh shape, as (data, fsdp, tensor), and config overrides. Every case starts with
# one device and with pure data parallelism.
FEW = [((1, 1, 1), {}), ((8, 1, 1), {}), ((2, 2, 2), {"train.accumulate": 2, "train.remat": True})]
ALL = [
    *FEW,
    ((1, 8, 1), {}),
    ((2, 2, 2), {}),
    ((1, 1, 1), {"train.accumulate": 4}),
    ((1, 1, 1), {"train.remat": True}),
]
CASES = [
    pytest.param("contrastive", FEW, marks=pytest.mark.long, id="few"),
    pytest.param("masked", [*FEW[:2], ((1, 8, 1), {})], marks=pytest.mark.long, id="fsdp"),
    pytest.param("masked", ALL, marks=pytest.mark.slow, id="masked"),
    pytest.param("contrastive", ALL, marks=pytest.mark.slow, id="contrastive"),
    pytest.param("jepa", ALL, marks=pytest.mark.slow, id="jepa"),
    pytest.param(
        CENTERED_OBJECTIVE, [*FEW[:2], ((2, 2, 2), {})], marks=pytest.mark.slow, id="buffers"
    ),
]


@pytest.mark.parametrize(("objective", "variants"), CASES)
def test_results_do_not_depend_on_the_mesh(simulated_dataset, objective, variants):
    results = run_in_subprocess(train_on_meshes, simulated_dataset, objective, variants)
    single_device, data_parallel = results[:2]
    for ((_, fsdp_size, _), _), result in zip(variants, results, strict=True):
        assert compute_relative_error(result["losses"], single_device["losses"]) < 1e-5
        assert compute_relative_error(result["grads"], single_device["grads"]) < 1e-5
        assert result["flops"] == single_device["flops"]
        # Vectors and small tables are replicated, and the tensor rules do not shard a projector.
        max_fraction = 1 / fsdp_size + 0.06
        assert result["bytes_per_device"] < single_device["bytes_per_device"] * max_fraction

    # Data-parallel devices exchange gradients, and at most a pooled embedding for each row.
    collectives = data_parallel["collectives"]
    gradient_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(single_device["grads"]))
    all_reduce_bytes = sum(op.sent_bytes for op in collectives if op.kind == "all-reduce")
    assert all_reduce_bytes == pytest.approx(2 * 7 / 8 * gradient_bytes, rel=0.06)
    other_shapes = [shape for op in collectives if op.kind != "all-reduce" for shape in op.shapes]
    assert all(math.prod(shape) <= 32 * 64 for shape in other_shapes), other_shapes
