"""Benchmark AcceleRest against its authors' code, on the same simulated data and cores.

The authors' weights are copied into our model, to compare the outputs and the losses too.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import BENCHMARK_DIRECTORY, run_measurement

BATCH_SIZE = 8
PATCH_LENGTH = 900
DEPTH = 12
HEAD_COUNT = 8
VISIBLE_PATCH_COUNT = 102  # of 256 in a row
MAX_STILL_STD = 0.015
INPUT_NAMES = ("still", "day")
REPEAT_COUNT = 3


def measure_min_seconds(functions: Iterable[Callable[[], Any]]) -> float:
    """Return the duration of the fastest of `functions`.

    With WFM_CPU_TIME=1 it is CPU time, which suits one core of a busy machine.
    """
    read_clock = time.process_time if os.environ.get("WFM_CPU_TIME") else time.perf_counter
    durations = []
    for function in functions:
        start = read_clock()
        function()
        durations.append(read_clock() - start)
    return min(durations)


def write_inputs(directory: Path) -> dict[str, Any]:
    """Save a batch of sleep, a batch that spans a simulated day, and their mask in `directory`."""
    import wfm_jax
    from wfm_jax.data.dataset import Dataset

    wfm_jax.simulate("accelerest", 4, directory / "data", segments=BATCH_SIZE, days=1)
    day = np.nan_to_num(Dataset(directory / "data").read_segments(np.arange(BATCH_SIZE)))
    patches = day.reshape(BATCH_SIZE, 3, -1, PATCH_LENGTH).swapaxes(1, 2)
    is_still = patches.std(-1, ddof=1).max(-1) < MAX_STILL_STD
    rng = np.random.default_rng(0)
    still_patches = patches[is_still][rng.integers(is_still.sum(), size=is_still.shape)]
    still = still_patches.swapaxes(1, 2).reshape(day.shape)
    masked = rng.random(is_still.shape).argsort() >= VISIBLE_PATCH_COUNT
    np.savez(directory / "inputs.npz", day=day, still=still, masked=masked)
    return {"still_patches_in_day": is_still.mean(), "rows_with_any": is_still.any(1).mean()}


def convert_peer_weights(weights: Any) -> dict[str, Any]:
    """Return the authors' state dict `weights` as our parameters.

    Their rotary pairs are adjacent dimensions, and ours are half a head apart. Our residual and
    head multipliers are divided out.
    """
    import jax

    def convert_linear(name: str, scale: float = 1, rows: Any = slice(None)) -> dict[str, Any]:
        return {
            "kernel": (scale * weights[f"{name}.weight"][rows]).T,
            "bias": scale * weights[f"{name}.bias"][rows],
        }

    width = weights["mask_token"].size
    rotary_order = np.arange(width).reshape(HEAD_COUNT, -1, 2).swapaxes(1, 2).ravel()

    def convert_block(prefix: str) -> dict[str, Any]:
        qkv = f"{prefix}.attention.w_qkv"
        return {
            "attention_norm": {"scale": weights[f"{prefix}.attention_norm.weight"]},
            "query": convert_linear(qkv, rows=rotary_order),
            "key": convert_linear(qkv, rows=width + rotary_order),
            "value": convert_linear(qkv, rows=slice(2 * width, None)),
            "out": convert_linear(f"{prefix}.attention.w_o", scale=DEPTH / 2),
            "mlp_norm": {"scale": weights[f"{prefix}.ffnn_norm.weight"]},
            "gate": convert_linear(f"{prefix}.ffnn.w1"),
            "up": convert_linear(f"{prefix}.ffnn.w_gate"),
            "down": convert_linear(f"{prefix}.ffnn.w2", scale=DEPTH / 2),
        }

    *blocks, last_block = (convert_block(f"encoder.encoder_blocks.{i}") for i in range(DEPTH))
    embedding = convert_linear("patch_embedding.embed")
    return {
        "encoder": {
            "embedding": embedding["kernel"],
            "embedding_bias": embedding["bias"],
            "blocks": jax.tree.map(lambda *leaves: np.stack(leaves), *blocks),
            "last": last_block,
            "norm": {"scale": weights["norm.weight"]},
        },
        "mask_token": weights["mask_token"].ravel(),
        "head": convert_linear("reconstruction_head.linear", scale=1e-3),
    }


def load_peer_state(path: Path, abstract_state: Any) -> Any:
    """Return a training state like `abstract_state`, with the authors' weights from `path`."""
    import jax

    state = jax.tree.map(
        lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype), leaf.sharding), abstract_state
    )
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state["params"])
    state["params"] = jax.device_put(convert_peer_weights(np.load(path)), shardings)
    return state


def benchmark_ours(directory: Path) -> dict[str, Any]:
    """Return our rows per second and losses, on the inputs in `directory`.

    Training is the trainer's step with its narrowing and packing, on batches already in memory.
    """
    import jax

    from wfm_jax.core.allocator import retain_freed_memory
    from wfm_jax.data.dataset import Dataset
    from wfm_jax.inference.embedder import Embedder
    from wfm_jax.recipes import load_training_config
    from wfm_jax.training.devices.sharding import shard_batch
    from wfm_jax.training.packing import make_batch
    from wfm_jax.training.setup import prepare_training
    from wfm_jax.training.train_step import count_params

    config = load_training_config("accelerest", {"model.size": "paper", "data.holdout": -1})
    setup = prepare_training(config, Dataset(directory / "data"))
    inputs = dict(np.load(directory / "inputs.npz"))
    has_peer = (directory / "weights.npz").exists()
    if has_peer:
        state = load_peer_state(directory / "weights.npz", setup.functions.abstract_state)
    else:
        state = setup.functions.create_state(np.uint32(config.seed))
    result: dict[str, Any] = {"parameters": count_params(state["params"])}

    embedder = Embedder.from_variables(config, setup.inputs, {"params": state["params"]})
    all_rows = np.concatenate([inputs[name] for name in INPUT_NAMES])
    embed_all_rows = partial(embedder.embed_patches, all_rows)
    outputs = embed_all_rows()
    result["embed"] = len(all_rows) / measure_min_seconds([embed_all_rows] * REPEAT_COUNT)
    if has_peer:
        peer_outputs = np.load(directory / "outputs.npy")
        result["largest_difference"] = abs(outputs - peer_outputs).max()
        result["output_sd"] = peer_outputs.std()

    def run_train_step(values: np.ndarray) -> float:
        nonlocal state
        observed = setup.objective.encoder.grid.compute_token_mask(values)
        masks = {
            "visible": observed & ~inputs["masked"],
            "scored": observed & inputs["masked"],
            "observed": observed,
        }
        masks = setup.objective.narrow(masks, values)
        packed_lengths = {name: 32 * -(-mask.sum() // 32) for name, mask in masks.items()}
        pack_masks = {name: mask[None] for name, mask in masks.items()}
        batch = shard_batch(setup.mesh, make_batch(values[None], pack_masks, packed_lengths), 1)
        # A learning rate of 0 leaves the weights unchanged, at the same cost.
        learning_rates = setup.functions.get_learning_rates(0)
        state, metrics = setup.functions.train_step(state, batch, learning_rates)
        jax.block_until_ready(state)
        return float(metrics["loss"])

    with retain_freed_memory(True):
        for name in INPUT_NAMES:
            run_step = partial(run_train_step, inputs[name])
            result[f"loss_{name}"] = run_step()
            result[f"train_{name}"] = BATCH_SIZE / measure_min_seconds([run_step] * REPEAT_COUNT)
    return result


def main() -> None:
    """Run each stage in its own process, and print the results as JSON."""
    stages = {"inputs": write_inputs, "ours": benchmark_ours}
    if len(sys.argv) == 3 and sys.argv[1] in stages:
        print(json.dumps(stages[sys.argv[1]](Path(sys.argv[2])), default=float))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a checkout of NielsRLorenzen/AcceleRest")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with torch")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = {"inputs": run_measurement(sys.executable, __file__, "inputs", directory)}
        if arguments.peer:
            peer_script = BENCHMARK_DIRECTORY / "accelerest_peer.py"
            result["peer"] = run_measurement(
                arguments.peer_python, peer_script, arguments.peer, directory
            )
        result["ours"] = run_measurement(sys.executable, __file__, "ours", directory)
    if arguments.peer:
        ours, peer = result["ours"], result["peer"]
        result["ratios"] = {name: ours[name] / peer[name] for name in ours if name in peer}
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.7g}"))
    print(json.dumps(rounded))


if __name__ == "__main__":
    main()
