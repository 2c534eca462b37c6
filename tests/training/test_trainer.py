"""The trainer: its output directory, divergence, precision, and user-defined objectives."""

import json

import jax
import numpy as np
import pytest

import wfm_jax
from tests.helpers import CENTERED_OBJECTIVE, TINY_SETTINGS
from tests.training.helpers import pretrain_tiny_run
from wfm_jax.core.errors import DivergenceError, InputError
from wfm_jax.core.locking import lock_directory
from wfm_jax.core.paths import to_path
from wfm_jax.training import trainer
from wfm_jax.training.input_pipeline import iterate_batches
from wfm_jax.training.run import Run
from wfm_jax.training.storage.metrics import read_metrics

INVALID_OBJECTIVE_TEMPLATE = """
from wfm_jax.objectives.base import Objective

class Invalid(Objective):
    def __call__(self, batch, teacher):
        x = self.encoder(batch, batch.tokens["visible"]).pooled
        return {outputs}
"""


def test_unrelated_files_are_never_overwritten(simulated_dataset, tmp_path):
    (tmp_path / "run.json").write_text('{"unrelated": 1}')
    with pytest.raises(InputError, match="would be overwritten"):
        pretrain_tiny_run(simulated_dataset, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_locked_run_directory_is_refused(simulated_dataset, tmp_path):
    with lock_directory(to_path(tmp_path), "run"), pytest.raises(InputError, match="another job"):
        pretrain_tiny_run(simulated_dataset, tmp_path)


def test_non_finite_loss_stops_and_keeps_the_last_finite_checkpoint(
    simulated_dataset, tmp_path, monkeypatch
):
    def iterate_batches_with_infinity(*arguments):
        for step, step_input in enumerate(iterate_batches(*arguments), 1):
            values = step_input.batch.values * (np.inf if step == 10 else 1)
            yield step_input._replace(batch=step_input.batch.replace(values=values))

    monkeypatch.setattr(trainer, "iterate_batches", iterate_batches_with_infinity)
    with pytest.raises(DivergenceError, match="step 10"):
        pretrain_tiny_run(simulated_dataset, tmp_path)
    assert wfm_jax.inspect(tmp_path)["step"] == 5
    assert "NaN" not in json.dumps(read_metrics(tmp_path))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [("{'error': x.sum(), 'scored': x}", r"lead with \[packs, rows\]"), ("{'x': x}", "a `loss`")],
)
def test_invalid_objective_outputs_are_reported(simulated_dataset, tmp_path, outputs, message):
    source_path = tmp_path / "invalid.py"
    source_path.write_text(INVALID_OBJECTIVE_TEMPLATE.format(outputs=outputs))
    settings = TINY_SETTINGS | {"objective": f"{source_path}:Invalid", "train.flops": 1e9}
    del settings["train.steps"]
    with pytest.raises(InputError, match=message):
        wfm_jax.pretrain("lsm2", simulated_dataset, tmp_path / "run", set=settings)


@pytest.mark.long
def test_bfloat16_keeps_float32_weights_and_a_similar_loss(
    simulated_dataset, trained_run, tmp_path
):
    record = pretrain_tiny_run(simulated_dataset, tmp_path, {"train.dtype": "bfloat16"})
    float32_loss = read_metrics(trained_run)[-1]["val_loss"]
    assert 0 < abs(record["val_loss"] / float32_loss - 1) < 0.02
    variables = Run(tmp_path).load_variables()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}


@pytest.mark.long
def test_objective_from_a_file_updates_its_batch_statistics(simulated_dataset, tmp_path):
    overrides = {"objective": CENTERED_OBJECTIVE}
    with pytest.raises(InputError, match="cannot be exact with batch statistics"):
        pretrain_tiny_run(simulated_dataset, tmp_path, overrides | {"train.accumulate": 2})

    pretrain_tiny_run(simulated_dataset, tmp_path, overrides)
    losses = [record["loss"] for record in read_metrics(tmp_path)]
    assert losses[-1] < losses[0]
    running_mean = Run(tmp_path).load_variables()["batch_stats"]["norm"]["mean"]
    assert np.abs(running_mean).max() > 0.01
