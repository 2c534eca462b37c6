"""`wfm plan`."""

import os
import tempfile
from collections.abc import Mapping
from typing import Any

from wfm_jax.api.simulate import simulate
from wfm_jax.core.config import check_range, flatten_config
from wfm_jax.core.errors import make_unknown_name_error
from wfm_jax.core.paths import PathLike
from wfm_jax.core.schema import RunConfig
from wfm_jax.core.subprocesses import run_in_subprocess
from wfm_jax.recipes import load_training_config
from wfm_jax.scaling.cluster.capacity import estimate_capacity
from wfm_jax.signals.preprocessing import Preprocessing
from wfm_jax.training.devices.accelerators import ACCELERATORS

_MAX_CHIPS = 2048
_DEFAULT_BATCH_PER_CHIP = 16
_SIMULATED_SUBJECTS = 60
_SIMULATED_DAYS = 3
_SIMULATED_CHANNELS = 26
_SIMULATED_MISSING_FRACTION = 0.49
_SECONDS_PER_DAY = 86_400


def plan(
    recipe: PathLike,
    chip: str,
    chips: int,
    data: PathLike | None = None,
    channels: int | None = None,
    set: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Estimate a run's memory, communication and duration on accelerators, without using any.

    The training step is compiled for as many virtual CPU devices. If `chips` does not divide the
    recipe's batch size, and `set` does not give one, the batch size is 16 per chip.

    Args:
        recipe: The name of a recipe, or a config file.
        chip: The accelerator type, such as `"v5e"` or `"h100"`.
        chips: The number of accelerators.
        data: The dataset that gives the input shape and token counts. By default, simulated
            waveforms, or simulated minute-level data with 49% of the samples missing.
        channels: The number of simulated channels. By default 26, or 1 for waveforms.
        set: Config overrides, by dotted key.

    Returns:
        Among others: `memory_bytes_per_chip`, whether that `fits`, `traffic_bytes_per_chip`,
        `seconds_per_step`, `hours` and the `assumptions` behind them. If the run does not fit,
        `suggestion` has overrides under which it does.
    """
    if chip not in ACCELERATORS:
        raise make_unknown_name_error("chip", chip, ACCELERATORS)
    check_range("--chips", chips, 1, _MAX_CHIPS)
    config = load_training_config(recipe, set)
    if config.train.batch % chips and "train.batch" not in flatten_config(set or {}):
        config = config.apply_overrides({"train.batch": _DEFAULT_BATCH_PER_CHIP * chips})
    with tempfile.TemporaryDirectory() as temporary_directory:
        if data is None:
            data = os.path.join(temporary_directory, "data")
            _simulate_default_data(recipe, config, channels, data)
        return run_in_subprocess(
            estimate_capacity, config, os.fspath(data), ACCELERATORS[chip], chips
        )


def _simulate_default_data(
    recipe: PathLike, config: RunConfig, channel_count: int | None, output_directory: str
) -> None:
    preprocessing = Preprocessing(**config.segments)
    if preprocessing.is_waveform:
        simulate(recipe, _SIMULATED_SUBJECTS, output_directory, channels=channel_count)
        return
    simulate(
        recipe,
        _SIMULATED_SUBJECTS,
        output_directory,
        days=_SIMULATED_DAYS if preprocessing.seconds <= _SECONDS_PER_DAY else None,
        channels=channel_count or _SIMULATED_CHANNELS,
        missing=_SIMULATED_MISSING_FRACTION,
    )
