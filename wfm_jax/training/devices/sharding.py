"""The device mesh, and the rules that shard arrays over it. Models know about neither."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wfm_jax.core.errors import InputError
from wfm_jax.core.schema import MeshConfig

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")
DATA_PARALLEL = MeshConfig(data=-1, fsdp=1, tensor=1)

# As in Megatron: a block's first matmuls are split by output, and its last by input.
_TENSOR_RULES = ((r"/(query|key|value|up|gate)/kernel$", -1), (r"/(out|down)/kernel$", -2))


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Return a mesh with the axis sizes in `config`, over `devices` or by default all of them."""
    devices = jax.devices() if devices is None else devices
    requested_shape = [config.data, config.fsdp, config.tensor]
    shape = requested_shape.copy()
    if shape.count(-1) == 1 and 0 not in shape:
        fixed_size = math.prod(size for size in shape if size != -1)
        shape[shape.index(-1)] = len(devices) // fixed_size
    if min(shape) < 1 or math.prod(shape) != len(devices):
        raise InputError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {' x '.join(map(str, requested_shape))}, "
            f"but there are {len(devices)} devices. Make them equal, or set one axis to -1."
        )

    slice_count = len({getattr(device, "slice_index", 0) for device in devices})
    if slice_count > 1 and devices[0].platform == "tpu":
        if shape[0] % slice_count:
            raise InputError(
                f"mesh.data must be a multiple of the {slice_count} TPU slices, got {shape[0]}."
            )
        # Only the data axis, and so only gradients, cross between slices.
        slice_shape = [shape[0] // slice_count, *shape[1:]]
        grid = mesh_utils.create_hybrid_device_mesh(slice_shape, [slice_count, 1, 1], devices)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def get_platform(mesh: Mesh) -> str:
    """Return the platform of `mesh`: `cpu`, `gpu` or `tpu`."""
    return mesh.devices.flat[0].platform


def is_single_cpu(mesh: Mesh) -> bool:
    """Return whether `mesh` is one CPU, on which several threads may call jitted functions."""
    return mesh.size == 1 and get_platform(mesh) == "cpu"


def count_batch_shards(mesh: Mesh) -> int:
    """Return the number of parts into which `mesh` splits a batch."""
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Return the sharding that splits an array's first axis, the pack, over `mesh`."""
    return NamedSharding(mesh, P(BATCH_AXES))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Return the sharding that copies an array to every device of `mesh`."""
    return NamedSharding(mesh, P())


def format_tree_path(path: tuple[Any, ...]) -> str:
    """Return a pytree's key `path` in the form `encoder/blocks/up/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def get_state_shardings(mesh: Mesh, state: Any) -> Any:
    """Return the sharding on `mesh` of each leaf of `state`.

    A `kernel` is split by the tensor-parallel rules, and then by FSDP along its largest free axis.
    Every other leaf is replicated.
    """

    def get_leaf_sharding(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
        name = format_tree_path(path)
        if not name.endswith("/kernel"):
            return get_replicated_sharding(mesh)
        spec: list[str | None] = [None] * leaf.ndim
        for pattern, axis in _TENSOR_RULES:
            if re.search(pattern, name) and leaf.shape[axis] % mesh.shape["tensor"] == 0:
                spec[axis] = "tensor"
        free_axes = [
            axis
            for axis in (-2, -1)
            if spec[axis] is None and leaf.shape[axis] % mesh.shape["fsdp"] == 0
        ]
        if free_axes:
            spec[max(free_axes, key=lambda axis: leaf.shape[axis])] = "fsdp"
        return NamedSharding(mesh, P(*spec))

    return jax.tree.map_with_path(get_leaf_sharding, state)


@functools.cache
def get_local_pack_indices(mesh: Mesh, pack_count: int) -> np.ndarray:
    """Return which of a global batch's `pack_count` packs this host's devices in `mesh` hold."""
    device_slices = get_batch_sharding(mesh).addressable_devices_indices_map((pack_count,))
    pack_indices = np.arange(pack_count)
    return np.unique(np.concatenate([pack_indices[index] for index in device_slices.values()]))


def shard_batch(mesh: Mesh, local_batch: Any, pack_count: int) -> Any:
    """Return global arrays of `pack_count` packs on `mesh`, from this host's in `local_batch`."""
    sharding = get_batch_sharding(mesh)
    if not mesh.is_multi_process:
        return jax.device_put(local_batch, sharding)
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, x, (pack_count, *x.shape[1:])),
        local_batch,
    )
