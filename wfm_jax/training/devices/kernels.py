"""Select the attention kernel, the precision and the remat policy for a platform."""

import functools
from dataclasses import replace

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from wfm_jax.models.attention.cpu_tiled import tiled_attention
from wfm_jax.models.attention.padded import padded_attention
from wfm_jax.models.attention.reference import AttentionFunction
from wfm_jax.models.attention.tpu_splash import splash_attention
from wfm_jax.models.packing import TokenSet
from wfm_jax.models.route import Route
from wfm_jax.training.devices.sharding import BATCH_AXES, get_batch_sharding, get_platform

# Elementwise operations cost less to recompute than to store. On a CPU, so does the MLP's first
# matmul.
_ACCELERATOR_ROUTE = Route(padded_attention, "bfloat16", remat_policy="matmuls")
_ROUTES = {
    "cpu": Route(
        tiled_attention, remat_policy="attention", reduction_splits=8, unroll_depthwise_conv=True
    ),
    "gpu": replace(_ACCELERATOR_ROUTE, attention=functools.partial(padded_attention, cudnn=True)),
    "tpu": replace(_ACCELERATOR_ROUTE, attention=splash_attention),
    # An accelerator's settings with a kernel that compiles for a CPU, for `wfm plan`.
    "stand-in": replace(_ACCELERATOR_ROUTE, attention=tiled_attention),
}


@functools.cache  # Equal routes must be one object, so that models compare equal and compile once.
def select_kernels(
    mesh: Mesh, dtype: str = "auto", remat: bool = False, platform: str = ""
) -> Route:
    """Return the fastest route on `mesh`.

    Args:
        mesh: The devices that the model runs on.
        dtype: The dtype of activations, or `auto` for the platform's default.
        remat: Whether blocks save only their inputs for the backward pass.
        platform: The platform that `mesh` stands in for. By default, its own.
    """
    route = _ROUTES.get(platform or get_platform(mesh), _ACCELERATOR_ROUTE)
    if dtype != "auto":
        route = replace(route, dtype=dtype)
    if remat:
        route = replace(route, remat_policy="input")
    if mesh.size == 1:
        return route
    return replace(
        route,
        attention=_shard_attention(route.attention, mesh),
        constrain_sharding=lambda x: jax.lax.with_sharding_constraint(x, get_batch_sharding(mesh)),
        reduction_splits=1,
    )


def _shard_attention(attention: AttentionFunction, mesh: Mesh) -> AttentionFunction:
    """Run `attention` on each device. Outside `shard_map`, its loops would gather the batch."""

    def attend_locally(q: Array, k: Array, v: Array, token_sets: tuple[TokenSet, ...]) -> Array:
        return attention(q, k, v, token_sets[0], token_sets[-1])

    def attend_sharded(q: Array, k: Array, v: Array, queries: TokenSet, keys: TokenSet) -> Array:
        head_axis = None if q.shape[2] % mesh.shape["tensor"] else "tensor"
        spec = P(BATCH_AXES, None, head_axis)
        # Self-attention passes its token set once, so that the kernel can still recognize it.
        token_sets = (queries,) if queries is keys else (queries, keys)
        return jax.shard_map(
            attend_locally,
            mesh=mesh,
            in_specs=(spec, spec, spec, P(BATCH_AXES)),
            out_specs=spec,
            check_vma=False,
        )(q, k, v, token_sets)

    return attend_sharded
