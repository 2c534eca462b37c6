"""Functions for `run_in_subprocess`, since virtual devices must be set before JAX starts."""

import math

import jax
import numpy as np

import wfm_jax
from tests.training.helpers import prepare_tiny_run
from wfm_jax.core.schema import MeshConfig
from wfm_jax.scaling.cluster.collectives import parse_collectives
from wfm_jax.training.devices.sharding import make_mesh
from wfm_jax.training.input_pipeline import iterate_batches

SHARDABLE_SETTINGS = {"model.size": "xs", "model.width": 128, "model.depth": 1, "train.batch": 16}
STEP_COUNT = 5


def train_on_meshes(dataset_path, objective, variants):
    """Return the result of `measure_training` for each `(mesh shape, overrides)` in `variants`."""
    jax.config.update("jax_num_cpu_devices", 8)
    results = []
    for shape, overrides in variants:
        data, fsdp, tensor = shape
        devices = jax.devices()[: math.prod(shape)]
        mesh = make_mesh(MeshConfig(data=data, fsdp=fsdp, tensor=tensor), devices)
        settings = SHARDABLE_SETTINGS | {"objective": objective} | overrides
        results.append(measure_training(prepare_tiny_run(dataset_path, settings, mesh)))
    return results


def measure_training(setup):
    """Train `setup` for `STEP_COUNT` steps, and return what must not depend on its mesh.

    The result also has the size of the state on one device, and the train step's collectives.
    """
    del setup.packer.bucket_sizes[:-1]  # With one bucket, one executable serves every step.
    functions = setup.functions
    state = functions.create_state(np.uint32(0))
    bytes_per_device = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    step_inputs = list(iterate_batches(setup, 0, STEP_COUNT))
    learning_rates = functions.get_learning_rates(1e-3)
    train_step = functions.train_step.lower(state, step_inputs[0].batch, learning_rates).compile()

    losses = []
    first_grads = None
    for step_input in step_inputs:
        state, metrics = train_step(state, step_input.batch, learning_rates)
        losses.append(float(metrics["loss"]))
        if first_grads is None:
            first_grads = recover_first_gradients(state, float(metrics["grad_norm"]))
    return {
        "losses": losses,
        "grads": first_grads,
        "flops": step_inputs[-1].flops,
        "bytes_per_device": bytes_per_device,
        "collectives": parse_collectives(train_step.as_text(), setup.mesh.size),
    }


def recover_first_gradients(state, grad_norm):
    """Invert Adam's first moment, which after one step is 0.1 of the gradient clipped to norm 1."""
    scale = 10 * max(1, grad_norm)
    return jax.tree.map(lambda moment: np.array(moment) * scale, state["moments"]["mu"])


def pretrain_on_four_devices(recipe, dataset_path, run_directory, settings):
    """Train the first `STEP_COUNT` steps of `recipe` with FSDP and tensor parallelism."""
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = {"mesh.data": 1, "mesh.fsdp": 2, "mesh.tensor": 2}
    length = {"train.steps": STEP_COUNT, "train.cooldown": 0}
    wfm_jax.pretrain(recipe, dataset_path, run_directory, set=settings | mesh | length)
