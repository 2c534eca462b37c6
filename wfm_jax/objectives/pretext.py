"""DeepHeart's two pretext tasks: denoising, and predicting heart rate variability."""

from dataclasses import replace
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError
from wfm_jax.core.names import resolve_name
from wfm_jax.models.encoder import Batch
from wfm_jax.models.packing import gather_tokens
from wfm_jax.models.transformer import readout
from wfm_jax.objectives.base import Objective, Outputs, Teacher, squared_errors
from wfm_jax.objectives.masks import check_token_encoder


class Denoising(Objective):
    """Mean squared error on each patch, reconstructed from an input with Gaussian noise."""

    noise: float = 0.5
    """The standard deviation of the noise in normalized units, at least 0."""

    loss_compares: ClassVar[bool] = True

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `error`, `scored` and `embedding` of each row of `batch`."""
        check_range("objectives.denoising.noise", self.noise, 0)
        grid = check_token_encoder(self.encoder, type(self).__name__).grid
        visible = batch.tokens["visible"]

        def sample_row_noise(seed: Array) -> Float[Array, "C L"]:
            return jax.random.normal(jax.random.key(seed), batch.values.shape[2:])

        assert batch.keys is not None
        noisy_values = batch.values + self.noise * jax.vmap(jax.vmap(sample_row_noise))(batch.keys)
        encoded = self.encoder(replace(batch, values=noisy_values), visible)
        predicted = readout(grid.size, "head")(encoded.tokens)
        target, target_mask = grid.cut(batch.values, batch.observed, visible)
        outputs = squared_errors(predicted, target, target_mask, visible)
        return outputs | {"embedding": encoded.pooled}


def compute_variability(
    x: Float[Array, "*batch L"], observed: Bool[Array, "*batch L"], window: int, patch: int
) -> tuple[Float[Array, "*batch columns"], Bool[Array, "*batch columns"]]:
    """Compute the mean absolute successive difference in a window centered on each patch.

    Args:
        x: The samples of one channel.
        observed: The mask of the observed samples. A difference needs two adjacent ones.
        window: The number of samples in a window.
        patch: The number of samples in a patch.

    Returns:
        The value for each patch, and the mask of those whose window holds a difference.
    """
    difference_mask = observed[..., 1:] & observed[..., :-1]
    window_starts = jnp.arange(0, x.shape[-1], patch) + (patch - window) // 2

    def sum_over_windows(y: Array) -> Array:
        prefix_sums = jnp.cumulative_sum(y, axis=-1, include_initial=True)
        at_stop = jnp.take(prefix_sums, (window_starts + window - 1).clip(0, y.shape[-1]), -1)
        at_start = jnp.take(prefix_sums, window_starts.clip(0, y.shape[-1]), -1)
        return at_stop - at_start

    count = sum_over_windows(difference_mask.astype(jnp.float32))
    total = sum_over_windows(jnp.where(difference_mask, jnp.abs(jnp.diff(x)), 0))
    return total / jnp.maximum(count, 1), count > 0


class Variability(Objective):
    """Mean squared error on one channel's mean absolute successive difference around each token."""

    channel: str = "heart_rate"
    """The channel whose variability is predicted."""
    windows: str = "2,6,24,72"
    """The window lengths in samples, separated by commas.

    Each gives one target per token. Each is at least 2.
    """

    loss_compares: ClassVar[bool] = True

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `error`, `scored` and `embedding` of each row of `batch`."""
        grid = check_token_encoder(self.encoder, type(self).__name__).grid
        visible = batch.tokens["visible"]
        channel_name = resolve_name(
            self.channel, self.channel_names, "channel", "objectives.variability.channel"
        )
        channel_index = self.channel_names.index(channel_name)
        windows = self._parse_windows()

        def gather_columns(per_window: list[Array]) -> Array:
            """Return the values of each visible token's column, which all bands share."""
            return gather_tokens(jnp.tile(jnp.stack(per_window, -1), (grid.bands, 1)), visible)

        values = batch.values[:, :, channel_index]
        observed = batch.observed[:, :, channel_index]
        results = [compute_variability(values, observed, window, grid.patch) for window in windows]
        target = gather_columns([variability for variability, _ in results])
        target_mask = gather_columns([mask for _, mask in results])

        encoded = self.encoder(batch, visible)
        predicted = readout(len(windows), "head")(encoded.tokens)
        outputs = squared_errors(predicted, target, target_mask, visible)
        return outputs | {"embedding": encoded.pooled}

    @nn.nowrap
    def _parse_windows(self) -> list[int]:
        entries = self.windows.split(",")
        if not all(entry.strip().isdecimal() and int(entry) > 1 for entry in entries):
            raise InputError(
                "objectives.variability.windows must be lengths of at least 2 samples, such as "
                f"2,6,24, got '{self.windows}'."
            )
        return [int(entry) for entry in entries]
