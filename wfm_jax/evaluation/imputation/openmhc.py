"""The six masking scenarios of OpenMHC's imputation track. Channels are recognized by name."""

import math
import re
from collections.abc import Sequence
from functools import partial

import numpy as np
from jaxtyping import Bool

from wfm_jax.core.hashing import uniform
from wfm_jax.evaluation.imputation.scenarios import GapMasks, RandomKeys, Scenario, compute_ranks
from wfm_jax.signals.preprocessing import Preprocessing

TASK_NAMES = (
    "random_noise",
    "temporal_slice",
    "signal_slice",
    "sleep_gap",
    "workout_gap",
    "intensity_failure",
)
type ChannelMask = Bool[np.ndarray, " C"]

_BLOCK_SECONDS = 1800
_MIN_SEGMENT_SECONDS = 2 * 3600
_UNSLICED_FRACTION = 0.75
_DEVICE_FAILURE_PROBABILITY = 0.5
_INTENSE_HEART_RATE_BPM = 160


def make_scenario(
    task: str, channels: Sequence[str], preprocessing: Preprocessing
) -> Scenario | str:
    """Build one of OpenMHC's scenarios.

    Args:
        task: One of `TASK_NAMES`.
        channels: The channel names of the dataset.
        preprocessing: The sample grid of the dataset.

    Returns:
        The scenario, or the reason why the dataset does not support it.
    """
    step_s = preprocessing.seconds / preprocessing.samples
    is_too_short = preprocessing.seconds < _MIN_SEGMENT_SECONDS
    if step_s > _BLOCK_SECONDS or is_too_short or preprocessing.is_waveform:
        return "needs segments of 2 hours or more, on a grid of 1 second to 30 minutes"

    def match_channels(pattern: str) -> ChannelMask:
        return np.array([bool(re.search(pattern, name)) for name in channels])

    block_length = round(_BLOCK_SECONDS / step_s)
    sleep = match_channels("(^|_)(a?sleep|in_?bed)(_stage|_state)?$")
    workout = match_channels("workout")
    heart_rate = match_channels("(^|_)(heart_?rate|hr)$") & ~match_channels("resting")
    effort = heart_rate | match_channels("energy_burned|active_energy|calories")
    match task:
        case "random_noise":
            make_masks = partial(_mask_random_patches, patch_length=block_length)
        case "temporal_slice":
            make_masks = partial(_mask_time_slices, min_length=block_length)
        case "signal_slice":
            if len(channels) < 2:
                return "needs two channels"
            devices = [mask for mask in map(match_channels, ("phone", "watch")) if mask.any()]
            make_masks = partial(_mask_whole_channels, devices=devices)
        case "sleep_gap":
            if not sleep.any() or sleep.all():
                return "needs a channel named sleep, asleep or in_bed, and one other"
            make_masks = partial(_mask_while_above, triggers=sleep, threshold=0, targets=~sleep)
        case "workout_gap":
            if not workout.any() or not effort.any():
                return "needs a channel with workout in its name, and heart_rate or calories"
            make_masks = partial(
                _mask_while_above, triggers=workout, threshold=0, targets=effort & ~workout
            )
        case "intensity_failure":
            if not heart_rate.any():
                return "needs a channel named heart_rate"
            make_masks = partial(
                _mask_while_above,
                triggers=heart_rate,
                threshold=_INTENSE_HEART_RATE_BPM,
                targets=effort,
            )
        case _:
            raise ValueError(f"task must be one of {TASK_NAMES}, got {task!r}.")
    return Scenario(task, None, make_masks)


def _restrict_to_observed(values: np.ndarray, hidden: np.ndarray) -> GapMasks:
    scored = hidden & ~np.isnan(values)
    return GapMasks(scored, scored)


def _mask_random_patches(
    values: np.ndarray, random_keys: RandomKeys, patch_length: int
) -> GapMasks:
    """Hide aligned single-channel patches in random order, until half of the data is hidden."""
    segment_count, channel_count, sample_count = values.shape
    patch_starts = np.arange(0, sample_count, patch_length)
    sizes = np.add.reduceat(~np.isnan(values), patch_starts, 2, int).reshape(segment_count, -1)
    order = uniform(random_keys, "patches", sizes.shape[1]).argsort(1, kind="stable")
    sizes = np.take_along_axis(sizes, order, 1)
    is_under_budget = sizes.cumsum(1) - sizes < sizes.sum(1)[:, None] // 2
    is_patch_hidden = np.empty(order.shape, bool)
    np.put_along_axis(is_patch_hidden, order, is_under_budget, 1)
    is_patch_hidden = is_patch_hidden.reshape(segment_count, channel_count, -1)
    hidden = is_patch_hidden[..., np.arange(sample_count) // patch_length]
    return _restrict_to_observed(values, hidden)


def _mask_time_slices(values: np.ndarray, random_keys: RandomKeys, min_length: int) -> GapMasks:
    """Hide enough blocks of 30 to 60 minutes, which may overlap, to cover a quarter of the time."""
    sample_count = values.shape[2]
    mean_length = 1.5 * min_length
    block_count = math.ceil(math.log(_UNSLICED_FRACTION) / math.log(1 - mean_length / sample_count))
    extra_lengths = uniform(random_keys, "lengths", block_count) * (min_length + 1)
    lengths = min_length + extra_lengths.astype(int)
    starts = (uniform(random_keys, "starts", block_count) * (sample_count - lengths)).astype(int)
    segments = np.arange(len(random_keys))[:, None]
    coverage_changes = np.zeros((len(random_keys), sample_count + 1), int)
    np.add.at(coverage_changes, (segments, starts), 1)
    np.add.at(coverage_changes, (segments, starts + lengths), -1)
    return _restrict_to_observed(values, coverage_changes.cumsum(1)[:, None, :-1] > 0)


def _mask_whole_channels(
    values: np.ndarray, random_keys: RandomKeys, devices: list[ChannelMask]
) -> GapMasks:
    """Hide half of the channels, rounded up, or with equal probability those of one device.

    Nothing is hidden in a segment that would have no data left.
    """
    has_data = ~np.isnan(values).all(2)
    ranks = compute_ranks(uniform(random_keys, "channels", values.shape[1]) + ~has_data)
    is_hidden = ranks < (has_data.sum(1, keepdims=True) + 1) // 2
    if devices:
        device_masks = np.array(devices)
        is_worn = (has_data[:, None] & device_masks).any(2)
        failed_device = (uniform(random_keys, "device", len(devices)) + ~is_worn).argmin(1)
        has_failure = uniform(random_keys, "mode", 1) < _DEVICE_FAILURE_PROBABILITY
        has_failure &= is_worn.any(1)[:, None]
        is_hidden = np.where(has_failure, device_masks[failed_device], is_hidden)
    has_context = (has_data & ~is_hidden).any(1, keepdims=True)
    return _restrict_to_observed(values, (is_hidden & has_context)[..., None])


def _mask_while_above(
    values: np.ndarray,
    random_keys: RandomKeys,
    triggers: ChannelMask,
    threshold: float,
    targets: ChannelMask,
) -> GapMasks:
    """Hide the `targets` channels whenever one of the `triggers` exceeds `threshold`."""
    is_triggered = (values[:, triggers] > threshold).any(1, keepdims=True)
    return _restrict_to_observed(values, is_triggered & targets[:, None])
