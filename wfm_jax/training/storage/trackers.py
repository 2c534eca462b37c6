"""Optional copies of the metrics log, for TensorBoard and Weights & Biases."""

import os
from types import ModuleType

from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.imports import import_extra
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.training.storage.metrics import MetricRecord, MetricsSink

_LIBRARIES = {"tensorboard": "tensorboardX", "wandb": "wandb"}


def import_tracker_library(name: str) -> ModuleType:
    """Import the library of the tracker `name`, or say how to install it."""
    return import_extra(_LIBRARIES[name], name)


def open_tracker(name: str, run_directory: Path, config: RunConfig, last_step: int) -> MetricsSink:
    """Return the tracker `name` for `run_directory` and `config`, to continue after `last_step`."""
    if name == "wandb":
        return _WandbSink(run_directory, config)
    return _TensorBoardSink(run_directory, last_step)


class _WandbSink(MetricsSink):
    def __init__(self, run_directory: Path, config: RunConfig) -> None:
        self._run = import_tracker_library("wandb").init(
            id=compute_digest(os.fspath(run_directory)),
            name=run_directory.name,
            config=config.to_json(),
            resume="allow",
        )

    def write_record(self, record: MetricRecord) -> None:
        self._run.log(record, step=record["step"])

    def close(self) -> None:
        self._run.finish()


class _TensorBoardSink(MetricsSink):
    def __init__(self, run_directory: Path, last_step: int) -> None:
        self._writer = import_tracker_library("tensorboard").SummaryWriter(
            os.fspath(run_directory / "tensorboard"), purge_step=last_step + 1
        )

    def write_record(self, record: MetricRecord) -> None:
        for name in record.keys() - {"step"}:
            self._writer.add_scalar(name, record[name], record["step"])

    def close(self) -> None:
        self._writer.close()
