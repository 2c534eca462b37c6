"""Waveform augmentations, applied on the device. A row's result depends only on its own key."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import random
from jaxtyping import Array, Bool, Float

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.models.encoder import Batch

Waveform = Float[Array, "C L"]

_NOISE_STD = 0.05
_SCALE_STD = 0.1
_MIN_CUTOUT_FRACTION, _MAX_CUTOUT_FRACTION = 0.05, 0.25
_SPLINE_KNOTS = 6
_SPLINE_STD = 0.2
_MIN_WARP_SPEED = 0.1


def _sample_spline(key: Array, length: int, *batch_shape: int) -> Float[Array, "*batch L"]:
    """Return cubic splines of `length` samples through normally distributed knots of mean 1."""
    spline = scipy.interpolate.CubicSpline(np.linspace(0, 1, _SPLINE_KNOTS), np.eye(_SPLINE_KNOTS))
    basis = spline(np.linspace(0, 1, length)).astype(np.float32)
    knots = 1 + _SPLINE_STD * random.normal(key, (*batch_shape, 1, _SPLINE_KNOTS))
    return (knots * basis).sum(-1)


def _sample_interval_mask(key: Array, fraction: Array, length: int) -> Bool[Array, " L"]:
    """Return the mask of a random interval that covers `fraction` of `length` samples."""
    offset = jnp.arange(length) / length - random.uniform(key) * (1 - fraction)
    return (offset >= 0) & (offset < fraction)


def _add_noise(key: Array, x: Waveform) -> Waveform:
    return x + _NOISE_STD * random.normal(key, x.shape)


def _negate_values(key: Array, x: Waveform) -> Waveform:
    return -x


def _reverse_time(key: Array, x: Waveform) -> Waveform:
    return x[:, ::-1]


def _scale_values(key: Array, x: Waveform) -> Waveform:
    return x * (1 + _SCALE_STD * random.normal(key))


def _crop_interval(key: Array, x: Waveform) -> Waveform:
    """Zero `x` outside a random interval that covers at least half of it."""
    fraction_key, offset_key = random.split(key)
    fraction = jnp.sin(random.uniform(fraction_key) * jnp.pi / 2) ** 2  # Beta(0.5, 0.5)
    return x * _sample_interval_mask(offset_key, jnp.maximum(fraction, 1 - fraction), x.shape[1])


def _cut_out_interval(key: Array, x: Waveform) -> Waveform:
    """Zero `x` inside a short random interval."""
    fraction_key, offset_key = random.split(key)
    fraction = random.uniform(
        fraction_key, minval=_MIN_CUTOUT_FRACTION, maxval=_MAX_CUTOUT_FRACTION
    )
    return x * ~_sample_interval_mask(offset_key, fraction, x.shape[1])


def _warp_magnitude(key: Array, x: Waveform) -> Waveform:
    """Multiply each channel of `x` by a smooth random curve."""
    return x * _sample_spline(key, x.shape[1], len(x))


def _warp_time(key: Array, x: Waveform) -> Waveform:
    """Resample `x` at a smoothly varying speed, keeping its first and last samples."""
    length = x.shape[1]
    elapsed = jnp.cumsum(jnp.maximum(_sample_spline(key, length), _MIN_WARP_SPEED))
    source_index = (elapsed - elapsed[0]) / (elapsed[-1] - elapsed[0]) * (length - 1)
    left = jnp.minimum(source_index.astype(int), length - 2)
    return x[:, left] + (source_index - left) * (x[:, left + 1] - x[:, left])


def _permute_channels(key: Array, x: Waveform) -> Waveform:
    return x[random.permutation(key, len(x))]


AUGMENTATIONS: dict[str, Callable[[Array, Waveform], Waveform]] = {
    "noise": _add_noise,
    "negate": _negate_values,
    "reverse": _reverse_time,
    "scale": _scale_values,
    "crop": _crop_interval,
    "cutout": _cut_out_interval,
    "magnitude_warp": _warp_magnitude,
    "time_warp": _warp_time,
    "permute": _permute_channels,
}
"""Functions of a PRNG key and one row, by their names in the config key `augment`."""
# These would move samples into the gaps of a row, so they apply only to fully observed rows.
_REORDERING_AUGMENTATIONS = ("reverse", "time_warp", "permute")


def _parse_probabilities(probabilities: str) -> list[tuple[str, float]]:
    """Parse and validate the value of the config key `augment`."""
    entries = [entry.partition("=") for entry in probabilities.replace(" ", "").split(",") if entry]
    try:
        steps = [(name, float(probability)) for name, _, probability in entries]
    except ValueError:
        raise InputError(
            f"augment must have the form NAME=PROBABILITY,..., got '{probabilities}'."
        ) from None
    for name, probability in steps:
        if name not in AUGMENTATIONS:
            raise make_unknown_name_error("augmentation", name, AUGMENTATIONS)
        check_range(f"The probability of {name} in augment", probability, 0, 1)
    return steps


def apply_augmentations(batch: Batch, probabilities: str) -> Batch:
    """Augment each row of a batch at random.

    Args:
        batch: The batch, whose `keys` seed each row's choices.
        probabilities: Names from `AUGMENTATIONS` and their independent probabilities, such as
            `noise=0.35,crop=0.5`. They are applied in that order.

    Returns:
        The batch with new `values`, or `batch` itself if `probabilities` is empty.

    Raises:
        InputError: If `probabilities` is malformed.
    """
    steps = _parse_probabilities(probabilities)
    if not steps:
        return batch

    def augment_row(seed: Array, values: Waveform, observed: Bool[Array, "C L"]) -> Waveform:
        x = jnp.where(observed, values, 0)
        keys = random.split(random.key(seed), len(steps))
        for (name, probability), key in zip(steps, keys, strict=True):
            selection_key, augmentation_key = random.split(key)
            is_selected = random.uniform(selection_key) < probability
            is_applicable = observed.all() if name in _REORDERING_AUGMENTATIONS else True
            x = jnp.where(is_selected & is_applicable, AUGMENTATIONS[name](augmentation_key, x), x)
        return x

    assert batch.keys is not None
    values = jax.vmap(jax.vmap(augment_row))(batch.keys, batch.values, batch.observed)
    return dataclasses.replace(batch, values=values)
