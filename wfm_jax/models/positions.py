"""Position embeddings for a token's channel, its time in the segment and its calendar time."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from wfm_jax.core.errors import InputError
from wfm_jax.models.packing import TokenSet
from wfm_jax.models.patches import PatchGrid

_SECONDS_PER_DAY = 86_400
_CHANNEL_EMBEDDING_STD = 0.7

CALENDAR_PERIODS = np.array([1 / 24, 1, 7, 365.2425]) * _SECONDS_PER_DAY
"""The lengths of an hour, a day, a week and a year, in seconds."""
CALENDAR_FEATURE_COUNT = 2 * len(CALENDAR_PERIODS)
"""A sine and a cosine for each period."""


def compute_calendar_phases(
    starts: Float[np.ndarray, "B 2"], segment_seconds: float
) -> Float[np.ndarray, "B 4 2"]:
    """Compute `Batch.clock` on the host.

    Args:
        starts: Each segment's start in seconds, and a flag that is 1 if that time has a date. A
            recording without a date is assumed to begin at midnight.
        segment_seconds: The duration of a segment.

    Returns:
        For each of `CALENDAR_PERIODS`, the phase at the segment's start and the segment's
        duration, both in cycles. Without a date, the phases of the week and the year are NaN.
    """
    start_seconds = starts[:, :1]
    has_date = starts[:, 1:] > 0
    is_known = has_date | (CALENDAR_PERIODS <= _SECONDS_PER_DAY)
    phase = np.where(is_known, start_seconds / CALENDAR_PERIODS % 1, np.nan)
    duration = segment_seconds / CALENDAR_PERIODS
    return np.stack(np.broadcast_arrays(phase, duration), -1).astype(np.float32)


def compute_calendar_features(
    clock: Float[Array, "G R 4 2"],
    tokens: TokenSet,
    grid: PatchGrid,
    width: int = CALENDAR_FEATURE_COUNT,
) -> Float[Array, "G N D"]:
    """Compute the sine and cosine of each calendar period at the start of each token.

    Args:
        clock: The result of `compute_calendar_phases` for each row.
        tokens: The packed tokens.
        grid: The grid that their positions refer to.
        width: The size of the result's last axis.

    Returns:
        Vectors whose last `CALENDAR_FEATURE_COUNT` entries hold the features. The other entries,
        and the features of an unknown phase, are zero.
    """
    token_clock = jnp.take_along_axis(clock, tokens.row[..., None, None], 1, mode="clip")
    start_phase = token_clock[..., 0]
    duration = token_clock[..., 1]
    elapsed_fraction = tokens.position % grid.columns / grid.columns
    phase = start_phase + duration * elapsed_fraction[..., None]
    angle = 2 * np.pi * phase[..., None] + np.array([0, np.pi / 2], np.float32)
    features = jnp.nan_to_num(jnp.sin(angle)).reshape(*tokens.row.shape, CALENDAR_FEATURE_COUNT)
    return jnp.pad(features, ((0, 0), (0, 0), (width - CALENDAR_FEATURE_COUNT, 0)))


def make_sinusoidal_embedding(length: int, width: int) -> Float[np.ndarray, "length width"]:
    """Return a fixed embedding of `length` positions, as `width` sines and cosines.

    Periods range from the whole sequence down to three positions, so no feature is constant.
    """
    frequencies = np.geomspace(1, max(1, length / 3), width // 2)
    angle = 2 * np.pi * np.outer(np.arange(length) / length, frequencies)
    return np.concatenate([np.sin(angle), np.cos(angle)], 1).astype(np.float32)


class Positions(nn.Module):
    """A position embedding: half learned for each band of channels, and half sinusoids of time.

    Attributes:
        grid: The grid whose positions are embedded.
        width: The size of an embedding.
        cyclic: Whether, as in SensorFM, the time half is learned too, and ends in zeros to which
            the caller adds `compute_calendar_features`.
    """

    grid: PatchGrid
    width: int
    cyclic: bool = False

    @nn.compact
    def __call__(self) -> Float[Array, "T D"]:
        """Return the `[T, width]` embedding table, to be indexed by `TokenSet.position`."""
        bands, columns = self.grid.bands, self.grid.columns
        half_width = self.width // 2
        channel_init = nn.initializers.normal(_CHANNEL_EMBEDDING_STD)
        channel = self.param("channel", channel_init, (bands, half_width))
        if self.cyclic:
            time_width = half_width - CALENDAR_FEATURE_COUNT
            if time_width <= 0:
                raise InputError(
                    "model.cyclic requires encoder and decoder widths above "
                    f"{2 * CALENDAR_FEATURE_COUNT}, got {self.width}. Choose a larger model.size."
                )
            time = self.param(
                "time", lambda _: jnp.asarray(make_sinusoidal_embedding(columns, time_width))
            )
            time = jnp.pad(time, ((0, 0), (0, CALENDAR_FEATURE_COUNT)))
        else:
            time = jnp.asarray(make_sinusoidal_embedding(columns, half_width))
        return jnp.concatenate([jnp.repeat(channel, columns, 0), jnp.tile(time, (bands, 1))], 1)
