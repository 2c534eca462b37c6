"""Capacity planning: compile the training step for a target accelerator on virtual CPU devices."""

from collections import Counter
from typing import Any

import jax

from wfm_jax.core.schema import RunConfig
from wfm_jax.data.mixture import open_segment_source
from wfm_jax.scaling.cluster.collectives import parse_collectives
from wfm_jax.training.build import build_objective, build_optimizer
from wfm_jax.training.devices.accelerators import Accelerator
from wfm_jax.training.devices.kernels import select_kernels
from wfm_jax.training.devices.sharding import get_batch_sharding
from wfm_jax.training.metadata import compute_metadata
from wfm_jax.training.packing import SAFE_BUCKET_INDEX, make_abstract_batch
from wfm_jax.training.setup import TrainingSetup, prepare_training
from wfm_jax.training.train_step import TrainFunctions

ASSUMED_MFU = 0.35
USABLE_MEMORY_FRACTION = 0.9
_STATE_BYTES_PER_PARAM = 16  # in float32: the parameter, its gradient and two Adam moments
_MEMORY_TO_STATE_RATIO = 5  # a suggested mesh shards the state to a fifth of the usable memory


def estimate_capacity(
    config: RunConfig, dataset_path: str, accelerator: Accelerator, device_count: int
) -> dict[str, Any]:
    """Estimate the memory, communication and duration of a run.

    This configures the JAX backend, so it must be the first use of JAX in its process.

    Args:
        config: The run's config.
        dataset_path: The dataset or mixture that gives the input shape and token counts.
        accelerator: The target accelerator type.
        device_count: The number of accelerators.

    Returns:
        The result of `wfm_jax.plan`.
    """
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    setup = prepare_training(config, open_segment_source(dataset_path))
    estimate = _estimate_step_cost(setup, accelerator)
    result = {"params": compute_metadata(setup).params, **estimate}
    if not estimate["fits"]:
        suggestion = _find_overrides_that_fit(setup, accelerator)
        result["suggestion"] = suggestion or "Nothing fits: use more chips, or mesh.tensor."
    if accelerator.platform == "tpu":
        result["tpu_kernels_lowered"] = _count_lowered_tpu_kernels(setup)
    result["assumptions"] = [
        "This is an estimate: nothing ran on the accelerator.",
        f"Compute runs at {ASSUMED_MFU:.0%} of {accelerator.flops / 1e12:g} TFLOP/s, "
        "and communication does not overlap it.",
        f"Each chip sends {accelerator.link / 1e9:g} GB/s, "
        f"and can use {USABLE_MEMORY_FRACTION:.0%} of its {accelerator.memory / 1e9:g} GB.",
        "Memory and communication are overestimates: they come from XLA's CPU compiler, which "
        "upcasts some bfloat16 arrays.",
    ]
    return result


def _build_abstract_step(setup: TrainingSetup, platform: str) -> tuple[Any, tuple[Any, ...]]:
    """Return the jitted training step with the kernels of `platform`, and abstract arguments."""
    train_config = setup.config.train
    route = select_kernels(setup.mesh, train_config.dtype, train_config.remat, platform)
    objective = build_objective(setup.config, setup.inputs, route)
    optimizer = build_optimizer(train_config)
    functions = TrainFunctions(objective, optimizer, setup.mesh, train_config.accumulate)

    rows_per_pack = setup.row_count // setup.pack_count
    packed_lengths = setup.packer.bucket_sizes[SAFE_BUCKET_INDEX]
    batch = make_abstract_batch(objective, setup.pack_count, rows_per_pack, packed_lengths)
    sharding = get_batch_sharding(setup.mesh)
    sharded_batch = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), batch
    )
    arguments = (functions.abstract_state, sharded_batch, functions.get_learning_rates(0))
    return functions.train_step, arguments


def _estimate_step_cost(setup: TrainingSetup, accelerator: Accelerator) -> dict[str, Any]:
    """Compile the training step, and return its memory, communication and time per device."""
    # Tiled CPU attention substitutes for cuDNN and splash: none materializes the score matrix.
    train_step, arguments = _build_abstract_step(setup, "stand-in")
    compiled = train_step.lower(*arguments).compile()
    memory = compiled.memory_analysis()
    memory_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    sent_bytes = Counter[str]()
    for collective in parse_collectives(compiled.as_text(), setup.mesh.size):
        sent_bytes[collective.kind] += round(collective.sent_bytes)

    flops_per_step = setup.step_cost.flops
    compute_seconds = flops_per_step / (setup.mesh.size * accelerator.flops * ASSUMED_MFU)
    step_seconds = compute_seconds + sent_bytes.total() / accelerator.link
    return {
        "mesh": dict(setup.mesh.shape),
        "batch": setup.config.train.batch,
        "state_bytes_per_chip": memory.alias_size_in_bytes,
        "memory_bytes_per_chip": memory_bytes,
        "fits": memory_bytes <= USABLE_MEMORY_FRACTION * accelerator.memory,
        "traffic_bytes_per_chip": sent_bytes.total(),
        "traffic": dict(sent_bytes),
        "flops_per_step": flops_per_step,
        "seconds_per_step": step_seconds,
        "examples_per_s": setup.row_count / step_seconds,
        "share_computing": compute_seconds / step_seconds,
        "hours": setup.schedule.steps * step_seconds / 3600,
    }


def _count_lowered_tpu_kernels(setup: TrainingSetup) -> int:
    """Lower the training step for a TPU, and return the number of its splash kernel calls."""
    train_step, arguments = _build_abstract_step(setup, "tpu")
    exported = jax.export.export(train_step, platforms=["tpu"])(*arguments)
    return exported.mlir_module().count("tpu_custom_call")


def _find_overrides_that_fit(
    setup: TrainingSetup, accelerator: Accelerator
) -> dict[str, Any] | None:
    """Return overrides under which the step fits in memory, with their estimates, or None.

    The search enables FSDP and remat, and then increases gradient accumulation. It compiles each
    candidate.
    """
    mesh_shape = setup.mesh.shape
    batch_shards = mesh_shape["data"] * mesh_shape["fsdp"]
    batch_per_shard = setup.config.train.batch // batch_shards
    usable_bytes = USABLE_MEMORY_FRACTION * accelerator.memory
    state_bytes = _STATE_BYTES_PER_PARAM * compute_metadata(setup).params / mesh_shape["tensor"]
    min_fsdp = max(mesh_shape["fsdp"], _MEMORY_TO_STATE_RATIO * state_bytes / usable_bytes)
    fsdp = _find_smallest_divisor(batch_shards, min_fsdp)
    overrides = {"mesh.data": batch_shards // fsdp, "mesh.fsdp": fsdp, "train.remat": True}

    microbatch_count = setup.config.train.accumulate
    while True:
        candidate = prepare_training(setup.config.apply_overrides(overrides), setup.dataset)
        estimate = _estimate_step_cost(candidate, accelerator)
        memory_bytes = estimate["memory_bytes_per_chip"]
        if estimate["fits"]:
            return {
                "set": overrides,
                "memory_bytes_per_chip": memory_bytes,
                "seconds_per_step": estimate["seconds_per_step"],
            }
        # Accumulation would change the statistics of a model with batch normalization.
        if microbatch_count == batch_per_shard or setup.functions.abstract_state["buffers"]:
            return None
        min_count = max(microbatch_count + 1, microbatch_count * memory_bytes / usable_bytes)
        microbatch_count = _find_smallest_divisor(batch_per_shard, min_count)
        overrides["train.accumulate"] = microbatch_count


def _find_smallest_divisor(number: int, minimum: float) -> int:
    """Return the smallest divisor of `number` that is at least `minimum`, or else `number`."""
    divisors = (candidate for candidate in range(1, number + 1) if number % candidate == 0)
    return next((divisor for divisor in divisors if divisor >= minimum), number)
