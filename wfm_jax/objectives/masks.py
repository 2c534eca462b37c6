"""Random masking of tokens. Masks are drawn on the host, so token counts precede the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import numpy as np
from jaxtyping import Bool

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import uniform
from wfm_jax.models.encoder import Encoder, TokenEncoder
from wfm_jax.models.patches import PatchGrid
from wfm_jax.objectives.base import Objective, RowKeys, TokenMask

_CHUNK_COUNT = 10
_MAX_MASK_RATIO = 0.99

_GridMask = Bool[np.ndarray, "B #bands #columns"]
_MaskStrategy = Callable[[_GridMask, RowKeys], _GridMask]


@dataclass(frozen=True)
class Masking:
    """A mixture of masking strategies. Each row gets one, chosen uniformly from the nonzero ones.

    Attributes:
        patches: The probability of masking each patch.
        times: The probability of masking each column, across all channels.
        channels: The probability of masking each band of channels, across all times. It is ignored
            if there is only one band.
        chunks: The fraction to mask of ten consecutive chunks with equal numbers of tokens.
        future: Masks everything after a random time, and scores this many columns of it.
        span: Unless 0, `times` masks spans of columns. Each row has one span length, up to this.
    """

    patches: float = 0
    times: float = 0
    channels: float = 0
    chunks: float = 0
    future: int = 0
    span: int = 0

    def __call__(self, grid: PatchGrid, observed: TokenMask, keys: RowKeys) -> dict[str, TokenMask]:
        """Draw a mask for each row.

        Args:
            grid: The grid of the token positions.
            observed: `[B, T]` mask of the patches that have enough observed samples.
            keys: `[B]` random keys. A row's mask depends on no other row.

        Returns:
            Two disjoint subsets of `observed`: `visible`, for the encoder, and `scored`, the masked
            tokens that count in the loss.

        Raises:
            InputError: If a field is out of range, or no strategy applies.
        """
        strategies = self._get_mask_strategies(grid)
        strategy_indices = (uniform(keys, "way", 1)[:, 0] * len(strategies)).astype(int)
        observed_grid = observed.reshape(len(keys), grid.bands, grid.columns)
        masked = np.empty_like(observed_grid)
        scorable = observed_grid.copy()
        for strategy_index, draw_mask in enumerate(strategies):
            rows = strategy_indices == strategy_index
            masked[rows] = draw_mask(observed_grid[rows], keys[rows])
            if draw_mask == self._draw_future_mask:
                scorable[rows] &= masked[rows].cumsum(-1) <= self.future
        return {
            "visible": (observed_grid & ~masked).reshape(observed.shape),
            "scored": (scorable & masked).reshape(observed.shape),
        }

    def _get_mask_strategies(self, grid: PatchGrid) -> list[_MaskStrategy]:
        """Validate the fields, and return the strategies that they enable on `grid`."""
        check_range("hide_patches", self.patches, 0, _MAX_MASK_RATIO)
        check_range("hide_times", self.times, 0, _MAX_MASK_RATIO)
        check_range("hide_channels", self.channels, 0, _MAX_MASK_RATIO)
        check_range("hide_chunks", self.chunks, 0, _MAX_MASK_RATIO)
        check_range("hide_future", self.future, 0)
        check_range("hide_span", self.span, 0)
        candidates = (
            (self._draw_patch_mask, self.patches > 0),
            (self._draw_time_mask, self.times > 0),
            (self._draw_channel_mask, self.channels > 0 and grid.bands > 1),
            (self._draw_chunk_mask, self.chunks > 0),
            (self._draw_future_mask, self.future > 0),
        )
        strategies: list[_MaskStrategy] = [strategy for strategy, enabled in candidates if enabled]
        if not strategies:
            raise InputError("No token would be masked. Set hide_patches or hide_times above 0.")
        return strategies

    def _draw_patch_mask(self, observed: _GridMask, keys: RowKeys) -> _GridMask:
        random_values = uniform(keys, "hide", math.prod(observed.shape[1:]))
        return random_values.reshape(observed.shape) < self.patches

    def _draw_channel_mask(self, observed: _GridMask, keys: RowKeys) -> _GridMask:
        return uniform(keys, "hide", observed.shape[1])[..., None] < self.channels

    def _draw_time_mask(self, observed: _GridMask, keys: RowKeys) -> _GridMask:
        columns = observed.shape[2]
        random_values = uniform(keys, "hide", columns)
        if self.span:
            length_fraction, offset_fraction = uniform(keys, "span", 2).T[..., None]
            span_length = 1 + (length_fraction * self.span).astype(int)
            span_offset = (offset_fraction * span_length).astype(int)
            span_index = (np.arange(columns) + span_offset) // span_length
            random_values = np.take_along_axis(random_values, span_index, 1)
        return random_values[:, None] < self.times

    def _draw_chunk_mask(self, observed: _GridMask, keys: RowKeys) -> _GridMask:
        row_count, bands, columns = observed.shape
        time_major = observed.swapaxes(1, 2).reshape(row_count, columns * bands)
        token_index = time_major.cumsum(1) - time_major
        # The extra 1 at unobserved positions keeps their chunk index in range, even in empty rows.
        token_count = time_major.sum(1, keepdims=True) + (~time_major)
        chunk_index = token_index * _CHUNK_COUNT // token_count
        permutation = uniform(keys, "hide", _CHUNK_COUNT).argsort(1, kind="stable")
        masked_chunk_count = math.ceil(self.chunks * _CHUNK_COUNT - 0.5)
        is_masked_chunk = permutation < masked_chunk_count
        masked = np.take_along_axis(is_masked_chunk, chunk_index, 1)
        return masked.reshape(row_count, columns, bands).swapaxes(1, 2)

    def _draw_future_mask(self, observed: _GridMask, keys: RowKeys) -> _GridMask:
        cumulative_columns = observed.any(1).cumsum(1)  # counts only the observed columns
        visible_columns = np.ceil(uniform(keys, "hide", 1) * (cumulative_columns[:, -1:] - 1))
        return (cumulative_columns > visible_columns)[:, None]


def check_token_encoder(encoder: Encoder, objective_name: str) -> TokenEncoder:
    """Return `encoder`, or raise InputError for `objective_name` if it is not a TokenEncoder."""
    if not isinstance(encoder, TokenEncoder):
        raise InputError(
            f"The {objective_name} objective requires per-token outputs, but "
            f"{type(encoder).__name__} returns only a pooled embedding. Use a recipe with a "
            "model.backbone, such as patch-ppg."
        )
    return encoder


class TokenDropoutObjective(Objective):
    """The base class of objectives that score whole rows, and drop tokens as an augmentation."""

    hide_patches: float = 0.5
    """The probability of dropping each patch from the encoder's input, from 0 to 0.99."""

    @nn.nowrap
    def select(self, observed: TokenMask, keys: RowKeys) -> dict[str, TokenMask]:
        """Return the `observed` tokens that survive dropout with `keys`, as `visible`."""
        check_range("hide_patches", self.hide_patches, 0, _MAX_MASK_RATIO)
        keep_mask = uniform(keys, "hide", observed.shape[1]) >= self.hide_patches
        return {"visible": observed & keep_mask}
