"""Under muP, width changes neither the scale of activations nor the best learning rate."""

import jax
import numpy as np
import pytest

import wfm_jax
from tests.training.helpers import prepare_tiny_run
from wfm_jax.training.devices.compilation import jit_for_platform
from wfm_jax.training.input_pipeline import iterate_batches
from wfm_jax.training.optimizer import Optimizer
from wfm_jax.training.train_step import compute_loss_and_grads


def compute_rms(x):
    return float(np.sqrt(np.mean(np.square(x))))


def measure_activation_scales(dataset_path, width):
    """Return [layers, 2]: the RMS of each output after five steps, and of its change in them.

    The last layer is the readout.
    """
    setup = prepare_tiny_run(dataset_path, {"model.width": width})
    batches = [step_input.batch for step_input in iterate_batches(setup, 0, 5)]
    optimizer = Optimizer(weight_decay=0)
    learning_rates = setup.functions.get_learning_rates(0.002)

    def compute_activations(params):
        _, collections = setup.objective.apply(
            {"params": params}, batches[0], None, capture_intermediates=True
        )
        intermediates = collections["intermediates"]
        decoder = intermediates["decoder"]
        layers = [decoder["last"][name] for name in ("query", "out", "up", "down")]
        layers += [decoder["bridge"], intermediates["head"]]
        return [layer["__call__"][0] for layer in layers]

    def apply_train_step(state, batch):
        _, grads = compute_loss_and_grads(setup.objective, state, batch)
        params, moments, _ = optimizer.apply_gradients(
            state["params"], grads, state["moments"], learning_rates
        )
        return state | {"params": params, "moments": moments}, None

    def train_and_compute_activations(state, stacked_batches):
        final_state, _ = jax.lax.scan(apply_train_step, state, stacked_batches)
        return compute_activations(state["params"]), compute_activations(final_state["params"])

    jitted = jit_for_platform(setup.mesh, train_and_compute_activations, runs_once=True)
    stacked_batches = jax.tree.map(lambda *leaves: np.stack(leaves), *batches)
    initial, final = jitted(setup.functions.create_state(np.uint32(0)), stacked_batches)
    return np.array(
        [
            [compute_rms(after), compute_rms(np.subtract(after, before))]
            for before, after in zip(initial, final, strict=True)
        ]
    )


@pytest.mark.long
def test_activation_scales_are_stable_at_eight_times_the_width(simulated_dataset):
    wide_scales = measure_activation_scales(simulated_dataset, width=256)
    narrow_scales = measure_activation_scales(simulated_dataset, width=32)
    ratios = wide_scales / narrow_scales
    assert ratios[:-1].min() > 0.5, ratios  # The readout shrinks with width by design.
    assert ratios.max() < 1.5, ratios


@pytest.mark.slow
def test_best_learning_rate_shifts_by_at_most_a_factor_of_two(tmp_path):
    wfm_jax.simulate("lsm2", 400, tmp_path / "data", days=3, channels=2)
    learning_rates = [0.001 * 2**exponent for exponent in range(6)]
    widths = [32, 64, 128, 256]
    study = {
        "recipe": "lsm2",
        "set": {"model.size": "5xs", "model.patch": 60, "train.steps": 200, "train.warmup": 30},
        "grid": {"model.width": widths, "train.lr": learning_rates},
    }
    rows = wfm_jax.study(study, tmp_path / "data", tmp_path / "study")["runs"]
    losses = np.reshape([row["loss"] for row in rows], (len(widths), -1))
    print(losses.round(4))

    best_indices = np.nanargmin(losses, axis=1)
    assert np.ptp(best_indices) <= 1, losses
    # An optimum at an end of the grid could lie beyond it.
    assert best_indices.min() > 0, losses
    assert best_indices.max() < len(learning_rates) - 1, losses
