"""Masking scenarios: which samples to hide, and which of those to score.

A mask is a pure function of a segment and its random key, and never depends on a model. Each mask
function takes `values` in physical units with NaN for missing samples, one of `random_keys` for
each segment, and a `gap_length` in samples.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import fold_in, hash64, uniform
from wfm_jax.signals.preprocessing import Preprocessing

type RandomKeys = UInt64[np.ndarray, " B"]

_RANDOM_HIDDEN_FRACTION = 0.8
_MEAN_DROPOUT_BLOCKS = 24  # per segment
_SECONDS_BY_UNIT = {"s": 1, "": 60, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_GAP_PATTERN = re.compile(rf"(\d+\.?\d*|\.\d+) ?({'|'.join(_SECONDS_BY_UNIT)})")
_GAP_ROUNDING_TOLERANCE = 0.01
# The default gaps are multiples of 10 minutes, or where that does not fit, of 1/144 of a segment.
_DEFAULT_GAP_MULTIPLES = (1, 3, 6, 12)
_GAP_UNIT_SECONDS = 600
_GAP_UNITS_PER_SEGMENT = 144
_MIN_SECONDS_FOR_MINUTE_GAPS = 4 * 3600


class GapMasks(NamedTuple):
    """The masks of one scenario on a batch.

    Attributes:
        hidden: The samples that no method may see.
        scored: The samples to predict, which are both hidden and observed.
    """

    hidden: Bool[np.ndarray, "B C L"]
    scored: Bool[np.ndarray, "B C L"]


class Scenario(NamedTuple):
    """A masking task at one gap length.

    Attributes:
        task: The name of the task.
        gap_minutes: The gap length, or None for a task that has none.
        make_masks: Maps values in physical units and their random keys to masks.
    """

    task: str
    gap_minutes: float | None
    make_masks: Callable[[Float[np.ndarray, "B C L"], RandomKeys], GapMasks]


class _GapPlacement(NamedTuple):
    start: Int[np.ndarray, " B"]
    is_complete: Bool[np.ndarray, "B C"]
    anchor_channel: Int[np.ndarray, " B"]


def mask_random_blocks(values: np.ndarray, random_keys: RandomKeys, gap_length: int) -> GapMasks:
    """Hide 80% of the blocks of `gap_length` samples, independently in each channel."""
    _, channel_count, sample_count = values.shape
    phase = (uniform(random_keys, "phase", 1) * gap_length).astype(int)
    block_indices = (np.arange(sample_count) + phase) // gap_length
    block_count = sample_count // gap_length + 2
    draws = uniform(random_keys, "blocks", channel_count * block_count)
    is_block_hidden = draws.reshape(-1, channel_count, block_count) < _RANDOM_HIDDEN_FRACTION
    hidden = np.take_along_axis(is_block_hidden, block_indices[:, None], 2)
    return GapMasks(hidden, hidden & ~np.isnan(values))


def mask_interpolation(values: np.ndarray, random_keys: RandomKeys, gap_length: int) -> GapMasks:
    """Hide one gap of `gap_length` samples in all channels, and score the complete channels."""
    placement = _place_gap(values, random_keys, gap_length, trailing_samples=1)
    in_gap = _make_span_mask(values.shape, placement.start, gap_length)
    return GapMasks(in_gap, in_gap & placement.is_complete[..., None])


def mask_extrapolation(values: np.ndarray, random_keys: RandomKeys, gap_length: int) -> GapMasks:
    """Hide everything from a random time on, and score the first `gap_length` samples of it."""
    placement = _place_gap(values, random_keys, gap_length, trailing_samples=0)
    in_future = _make_span_mask(values.shape, placement.start, values.shape[2])
    in_gap = _make_span_mask(values.shape, placement.start, gap_length)
    return GapMasks(in_future, in_gap & placement.is_complete[..., None])


def mask_sensors(values: np.ndarray, random_keys: RandomKeys, gap_length: int) -> GapMasks:
    """Hide one gap of `gap_length` samples in half of the channels with data, rounded down."""
    placement = _place_gap(values, random_keys, gap_length, trailing_samples=1)
    in_gap = _make_span_mask(values.shape, placement.start, gap_length)
    has_data = (in_gap & ~np.isnan(values)).any(2)
    # The anchor channel sorts first, and the channels without data last.
    sort_keys = uniform(random_keys, "sensors", values.shape[1]) + ~has_data
    sort_keys[np.arange(len(random_keys)), placement.anchor_channel] = -1
    is_channel_hidden = compute_ranks(sort_keys) < has_data.sum(1, keepdims=True) // 2
    hidden = in_gap & is_channel_hidden[..., None]
    return GapMasks(hidden, hidden & placement.is_complete[..., None])


MASK_FUNCTIONS = {
    "random": mask_random_blocks,
    "interpolation": mask_interpolation,
    "extrapolation": mask_extrapolation,
    "sensor": mask_sensors,
}
"""The tasks that take a gap length."""


def make_scenarios(
    task: str, gap_lengths: Sequence[int], preprocessing: Preprocessing
) -> list[Scenario]:
    """Return a scenario of `task` for each of `gap_lengths`, in samples of `preprocessing`."""
    return [
        Scenario(
            task,
            round(length * preprocessing.seconds / preprocessing.samples / 60, 6),
            partial(MASK_FUNCTIONS[task], gap_length=length),
        )
        for length in gap_lengths
    ]


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return the rank from 0 of each of `values` along the last axis, breaking ties by index."""
    return values.argsort(-1, kind="stable").argsort(-1)


def _fold_in_salt(random_keys: RandomKeys, salt: str) -> RandomKeys:
    return fold_in(random_keys, hash64(salt) >> 1)


def _place_gap(
    values: np.ndarray, random_keys: RandomKeys, gap_length: int, trailing_samples: int
) -> _GapPlacement:
    """Draw an anchor channel, and then a gap start at which that channel is complete.

    A channel is complete if it is observed throughout the gap, in the sample before it, and in the
    `trailing_samples` after it. Drawing the channel first gives a sparse one its share of the gaps.
    """
    span = 1 + gap_length + trailing_samples
    segments = np.arange(len(random_keys))
    observed_counts = np.pad(np.cumsum(~np.isnan(values), 2, np.int32), ((0, 0), (0, 0), (1, 0)))
    is_complete = observed_counts[..., span:] - observed_counts[..., :-span] == span
    anchor = _sample_true_index(is_complete.any(2), _fold_in_salt(random_keys, "channel"))
    start_keys = _fold_in_salt(random_keys, "start")
    span_start = _sample_true_index(is_complete[segments, anchor], start_keys)
    return _GapPlacement(span_start + 1, is_complete[segments, :, span_start], anchor)


def _sample_true_index(
    mask: Bool[np.ndarray, "B N"], random_keys: RandomKeys
) -> Int[np.ndarray, " B"]:
    """Draw uniformly among the true entries in each row of `mask`. A row with none gives 0."""
    cumulative_counts = mask.cumsum(1)
    thresholds = random_keys / 2.0**64 * cumulative_counts[:, -1]
    return (cumulative_counts > thresholds[:, None]).argmax(1)


def _make_span_mask(
    shape: tuple[int, ...], start: Int[np.ndarray, " B"], length: int
) -> Bool[np.ndarray, "B C L"]:
    offsets = np.arange(shape[2]) - start[:, None, None]
    return np.broadcast_to((offsets >= 0) & (offsets < length), shape)


def mask_context_dropout(
    values: np.ndarray, random_keys: RandomKeys, fraction: float
) -> Bool[np.ndarray, "B 1 L"]:
    """Return random blocks that cover `fraction` of the observed time, as if the device were off.

    For the same `values` and `random_keys`, a larger `fraction` gives a superset.
    """
    sample_count = values.shape[2]
    is_worn = ~np.isnan(values).all(1)
    edge_draws = uniform(random_keys, "edges", sample_count)
    block_indices = np.cumsum(edge_draws < _MEAN_DROPOUT_BLOCKS / sample_count, 1)
    block_keys = fold_in(_fold_in_salt(random_keys, "dropped")[:, None], block_indices)
    order = block_keys.argsort(1, kind="stable")
    worn_counts = np.take_along_axis(is_worn, order, 1).cumsum(1)
    is_dropped = np.empty_like(is_worn)
    np.put_along_axis(is_dropped, order, worn_counts <= fraction * worn_counts[:, -1:], 1)
    return (is_dropped & is_worn)[:, None]


def resolve_gap_lengths(gap_specs: Sequence[str], preprocessing: Preprocessing) -> list[int]:
    """Convert the values of `--gaps` to lengths in samples.

    Args:
        gap_specs: Minutes, or durations such as `6h`. Empty for the defaults.
        preprocessing: The sample grid.

    Returns:
        The distinct lengths, in ascending order.

    Raises:
        InputError: If a gap is not a whole number of samples, or does not fit in a segment.
    """
    step_s = preprocessing.seconds / preprocessing.samples
    max_length = preprocessing.samples - 2  # a gap needs a sample on each side
    if max_length < 2:
        raise InputError(
            f"A segment has {preprocessing.samples} samples, too few to hide a gap in."
        )
    if not gap_specs:
        return _get_default_gap_lengths(preprocessing)
    lengths = set()
    for spec in gap_specs:
        match = _GAP_PATTERN.fullmatch(spec)
        length = float(match[1]) * _SECONDS_BY_UNIT[match[2]] / step_s if match else 0
        is_in_range = 1 - _GAP_ROUNDING_TOLERANCE <= length <= max_length
        if not is_in_range or abs(length - round(length)) > _GAP_ROUNDING_TOLERANCE * length:
            raise InputError(
                "--gaps takes minutes, or lengths such as 2s, 6h or 3d, in whole samples of "
                f"{step_s:g} s up to {max_length * step_s / 60:g} minutes, got '{spec}'."
            )
        lengths.add(round(length))
    return sorted(lengths)


def _get_default_gap_lengths(preprocessing: Preprocessing) -> list[int]:
    step_s = preprocessing.seconds / preprocessing.samples
    if 1 <= step_s <= _GAP_UNIT_SECONDS and preprocessing.seconds >= _MIN_SECONDS_FOR_MINUTE_GAPS:
        unit_length = _GAP_UNIT_SECONDS / step_s
    else:
        unit_length = preprocessing.samples / _GAP_UNITS_PER_SEGMENT
    lengths = (max(1, round(unit_length)) * multiple for multiple in _DEFAULT_GAP_MULTIPLES)
    return [length for length in lengths if 2 * length <= preprocessing.samples]
