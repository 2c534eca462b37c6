"""Patches: tokens that cover a short interval of one channel, or of a band of adjacent channels."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError
from wfm_jax.models.packing import TokenSet, gather_tokens, scatter_tokens


@dataclass(frozen=True)
class PatchGrid:
    """The division of a row of `[channels, samples]` into `[bands, columns]` patches.

    The token at position `band * columns + column` covers `patch` samples of `height` channels.

    Attributes:
        channels: C, the number of channels in a row.
        samples: L, the number of samples in each channel.
        patch: P, the number of samples in a patch. It must divide `samples`.
        min_observed: The fraction of its samples that must be observed, in at least one channel,
            for a patch to become a token.
        height: The number of adjacent channels in a patch.
        filled: Whether gaps are interpolated, which makes every patch of a nonempty row a token.

    Raises:
        InputError: If `patch` or `min_observed` is invalid.
    """

    channels: int
    samples: int
    patch: int
    min_observed: float = 0.5
    height: int = 1
    filled: bool = False

    def __post_init__(self) -> None:
        check_range("model.patch", self.patch, 1)
        check_range("model.min_observed", self.min_observed, 0, 1)
        if self.samples % self.patch:
            raise InputError(
                f"model.patch={self.patch} must divide the {self.samples} samples of a segment."
            )

    @property
    def bands(self) -> int:
        """The number of patches along the channel axis. The last band may be incomplete."""
        return -(-self.channels // self.height)

    @property
    def columns(self) -> int:
        """The number of patches along the time axis."""
        return self.samples // self.patch

    @property
    def positions(self) -> int:
        """T, the number of token positions in a row: `bands * columns`."""
        return self.bands * self.columns

    @property
    def size(self) -> int:
        """The number of values in a patch: `height * patch`."""
        return self.height * self.patch

    def compute_token_mask(self, values: Float[np.ndarray, "B C L"]) -> Bool[np.ndarray, "B T"]:
        """Find the patches that have enough observed samples to become tokens, on the host.

        Args:
            values: `[B, C, L]` rows, with NaN for missing samples.

        Returns:
            `[B, T]` mask. Its complement is the inherited mask of LSM-2.
        """
        patches = values.reshape(*values.shape[:2], -1, self.patch)
        missing_counts = np.count_nonzero(np.isnan(patches), axis=-1)
        return self.compute_token_mask_from_counts(self.patch - missing_counts)

    def compute_token_mask_from_counts(
        self, observed_counts: Int[np.ndarray, "B C columns"]
    ) -> Bool[np.ndarray, "B T"]:
        """Compute the same mask as `compute_token_mask`, without the values.

        Args:
            observed_counts: `[B, C, columns]` number of observed samples in each channel's patch.

        Returns:
            `[B, T]` mask of the patches that become tokens.
        """
        if self.filled:
            is_nonempty = observed_counts.sum((1, 2))[:, None] > 0
            return np.repeat(is_nonempty, self.positions, 1)
        token_mask = observed_counts >= max(1, self.min_observed * self.patch)
        if self.height > 1:
            token_mask = self._group_into_bands(token_mask).max(-2)
        return token_mask.reshape(len(token_mask), self.positions)

    def compute_sample_mask(self, tokens: TokenSet) -> Bool[Array, "G R C L"]:
        """Find the samples that lie within a set of tokens.

        Args:
            tokens: Packed tokens on this grid.

        Returns:
            `[G, R, C, L]` mask, True for every sample of those tokens, observed or not.
        """
        batch_shape = (len(tokens.row), tokens.row_count)
        zeros = jnp.zeros((*batch_shape, self.positions, 1))
        ones = tokens.valid_mask[..., None].astype(zeros.dtype)
        mask = scatter_tokens(zeros, tokens, ones) > 0
        mask = mask.reshape(*batch_shape, self.bands, self.columns).repeat(self.height, -2)
        return mask[..., : self.channels, :].repeat(self.patch, -1)

    def to_patches[X: (np.ndarray, Array)](self, x: X) -> X:
        """Split rows into flattened patches.

        Args:
            x: `[..., C, L]` NumPy or JAX array.

        Returns:
            `[..., T, size]` array, in channel-major order within a patch. An incomplete last band
            is padded with zeros.
        """
        batch_shape = x.shape[:-2]
        patches = self._group_into_bands(x)
        patches = patches.reshape(*batch_shape, self.bands, self.height, self.columns, self.patch)
        return patches.swapaxes(-2, -3).reshape(*batch_shape, self.positions, self.size)

    def from_patches[X: (np.ndarray, Array)](self, x: X) -> X:
        """Join flattened patches into rows: the inverse of `to_patches`.

        Args:
            x: `[..., T, size]` NumPy or JAX array.

        Returns:
            `[..., C, L]` array.
        """
        batch_shape = x.shape[:-2]
        patches: Any = x.reshape(*batch_shape, self.bands, self.columns, self.height, self.patch)
        rows = patches.swapaxes(-2, -3).reshape(*batch_shape, -1, self.samples)
        return rows[..., : self.channels, :]

    def cut(
        self, values: Float[Array, "G R C L"], observed: Bool[Array, "G R C L"], tokens: TokenSet
    ) -> tuple[Float[Array, "G N size"], Bool[Array, "G N size"]]:
        """Extract the packed patches of a set of tokens.

        Args:
            values: `[G, R, C, L]` rows. Entries that are not observed may hold any value.
            observed: `[G, R, C, L]` mask of the observed samples.
            tokens: The tokens whose patches to extract.

        Returns:
            The `[G, N, size]` patches, and the mask of their observed samples. A missing sample
            is replaced by the mean of its channel within the patch, or by 0 if there is none.
            With `filled`, gaps are interpolated first and count as observed.
        """
        if self.filled:
            values, observed = interpolate_gaps(values, observed)
        shape = (*tokens.row.shape, self.height, self.patch)
        values = gather_tokens(self.to_patches(values), tokens).reshape(shape)
        observed = gather_tokens(self.to_patches(observed), tokens).reshape(shape)
        total = jnp.where(observed, values, 0).sum(-1, keepdims=True)
        mean = total / jnp.maximum(observed.sum(-1, keepdims=True), 1)
        flat_shape = (*tokens.row.shape, self.size)
        return jnp.where(observed, values, mean).reshape(flat_shape), observed.reshape(flat_shape)

    def _group_into_bands(self, x: np.ndarray | Array) -> Any:
        """Reshape `[..., C, n]` to `[..., bands, height, n]`, padding the last band with zeros."""
        padding = [(0, 0)] * (x.ndim - 2) + [(0, -self.channels % self.height), (0, 0)]
        x = (np if isinstance(x, np.ndarray) else jnp).pad(x, padding)
        return x.reshape(*x.shape[:-2], self.bands, self.height, -1)


def interpolate_gaps(
    values: Float[Array, "*batch L"], observed: Bool[Array, "*batch L"]
) -> tuple[Float[Array, "*batch L"], Bool[Array, "*batch L"]]:
    """Return `values` with the samples outside `observed` interpolated, and the new mask.

    Interpolation is linear between observed samples, and constant before the first and after the
    last. A channel with no observed sample stays missing.
    """
    length = values.shape[-1]
    axis = values.ndim - 1
    index = jnp.arange(length)
    left_index = jax.lax.associative_scan(jnp.maximum, jnp.where(observed, index, -1), axis=axis)
    right_index = jax.lax.associative_scan(
        jnp.minimum, jnp.where(observed, index, length), reverse=True, axis=axis
    )
    # Past either end, both neighbors are the nearest observed sample.
    left_index, right_index = (
        jnp.where(left_index < 0, right_index, left_index),
        jnp.where(right_index < length, right_index, left_index),
    )
    values = jnp.where(observed, values, 0)
    left = jnp.take_along_axis(values, left_index, -1, mode="clip")
    right = jnp.take_along_axis(values, right_index, -1, mode="clip")
    fraction = (index - left_index) / jnp.maximum(right_index - left_index, 1)
    return left + fraction * (right - left), observed.any(-1, keepdims=True).repeat(length, -1)
