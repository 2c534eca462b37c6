"""Open a run directory to read its weights and metrics. docs/formats.md describes its files."""

import math
from functools import cached_property
from typing import Any

import jax
import numpy as np

from wfm_jax.core.errors import InputError
from wfm_jax.core.logging import logger
from wfm_jax.core.manifests import has_manifest, read_manifest
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.objectives.base import Tree
from wfm_jax.training.build import build_train_functions
from wfm_jax.training.devices.sharding import DATA_PARALLEL, make_mesh
from wfm_jax.training.early_stopping import find_best_step
from wfm_jax.training.manifest import RunManifest
from wfm_jax.training.storage.checkpoints import (
    compute_state_digest,
    list_saved_steps,
    restore_latest,
)
from wfm_jax.training.storage.code_snapshots import resolve_code_snapshots
from wfm_jax.training.storage.metrics import MetricRecord, read_metrics
from wfm_jax.training.train_step import TrainFunctions

UNKNOWN_SUBJECTS_WARNING = (
    "The subjects that imported weights were trained on are unknown, so all count as unseen. "
    "PaPaGei was trained on VitalDB, MIMIC-III and MESA."
)


class Run:
    """A stored run. It opens on the local devices, whichever mesh trained it.

    Args:
        path: The run directory.
        require_finished: Whether weights from before the run's last step are an error.

    Attributes:
        manifest: The content of `run.json`.
        config: The manifest's config, with snapshots in place of user files that have changed.
        inputs: The encoder's channels, preprocessing and normalization.
        imported: The file of imported weights that the run is or descends from, if any.
    """

    def __init__(self, path: PathLike, require_finished: bool = False) -> None:
        self.path = to_path(path)
        if has_manifest(self.path, "folds"):
            raise InputError(
                f"{path} has an encoder for each fold. Name one, such as {path}/fold0."
            )
        self.manifest = RunManifest.read_from(self.path)
        self.config = resolve_code_snapshots(self.manifest.config, self.path, self.manifest.code)
        self.inputs = InputSpec.from_json(self.manifest.inputs)
        self.imported = self.manifest.metadata.imported
        self._require_finished = require_finished

    @cached_property
    def functions(self) -> TrainFunctions:
        """The run's jitted functions, data-parallel over all devices."""
        config = self.config.apply_overrides({"train.accumulate": 1, "train.remat": False})
        return build_train_functions(config, self.inputs, make_mesh(DATA_PARALLEL))

    @cached_property
    def best_step(self) -> int | None:
        """The saved step with the lowest validation loss, if the run uses early stopping."""
        saved_steps = list_saved_steps(self.path) if self.config.train.patience else []
        return find_best_step([r for r in self.read_metrics() if r["step"] in saved_steps])

    def load_variables(self, trained: bool = True) -> Tree:
        """Return the Flax variables: the best or latest if `trained`, otherwise the initial."""
        if trained:
            state, _ = self._restore_weights()
        else:
            state = self.functions.create_state(np.uint32(self.config.seed))
        return {"params": state["params"], **state["buffers"]}

    def read_metrics(self) -> list[MetricRecord]:
        """Return the records in `metrics.jsonl`."""
        return read_metrics(self.path)

    def describe_stage(self) -> dict[str, Any]:
        """Return this run's objective, step and data, as one stage in a model's training."""
        _, step = self._restore_weights()
        metadata = self.manifest.metadata.to_json()
        return {
            "objective": self.config.objective.rpartition(":")[2],
            "step": step,
            **{key: metadata[key] for key in ("people", "targets") if key in metadata},
            **self.manifest.dataset.to_json(),
        }

    def get_summary(self) -> dict[str, Any]:
        """Return what `wfm inspect` prints about the run."""
        step = 0
        state_digest = None
        if list_saved_steps(self.path):
            state, counters = restore_latest(self.path, self.functions.abstract_state)
            step = counters["step"]
            state_digest = compute_state_digest(jax.device_get(state))
        manifest = self.manifest
        return {
            "kind": "run",
            "step": step,
            "steps": manifest.steps,
            "params": manifest.metadata.params,
            "encoder_params": manifest.metadata.encoder_params,
            "state_digest": state_digest,
            "objective": manifest.config.objective,
            "holdout": manifest.config.data.holdout,
            "channels": self.inputs.channels,
            "dataset": manifest.dataset.to_json(),
            "earlier": manifest.metadata.earlier or [],
            "provenance": manifest.provenance.to_json(),
        }

    def _restore_weights(self) -> tuple[Tree, int]:
        """Return the parameters and buffers of the best or latest checkpoint, and its step."""
        abstract_state = self.functions.abstract_state
        weights = {"params": abstract_state["params"], "buffers": abstract_state["buffers"]}
        state, counters = restore_latest(self.path, weights, self.best_step or math.inf)
        final_step = self.best_step or self.manifest.steps
        if counters["step"] != final_step:
            problem = f"{self.path} can be read only to step {counters['step']} of {final_step}"
            if self._require_finished:
                raise InputError(
                    f"{problem}. Remove checkpoints/{final_step} in it, and run again."
                )
            logger.info(f"{problem}, which is used. Resume it with `wfm pretrain`.")
        return state, counters["step"]


def open_runs(path: PathLike) -> list[Run]:
    """Return the run at `path`, or each fold's run if `--holdout each` wrote that directory."""
    directory = to_path(path)
    if has_manifest(directory, "folds"):
        return [Run(directory / name) for name in read_manifest(directory, "folds")["runs"]]
    return [Run(directory)]
