"""Step2Heart's objective: forecast the channels of `data.paired` from the other channels."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from wfm_jax.core.hashing import uniform
from wfm_jax.models.encoder import Batch
from wfm_jax.models.packing import count_row_tokens, gather_tokens, row_means, sum_by_row
from wfm_jax.models.positions import compute_calendar_features
from wfm_jax.models.transformer import hidden, readout
from wfm_jax.objectives.base import Objective, Outputs, RowKeys, Teacher, TokenMask

QUANTILES = np.array([0.01, 0.05, 0.5, 0.95, 0.99], np.float32)
_TIME_OF_DAY_FEATURES = slice(2, 4)  # within the result of `compute_calendar_features`


def compute_mse_and_pinball_loss(error: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the squared `error` plus its pinball loss at each of `QUANTILES`, elementwise.

    `error` is the target minus the forecast. One forecast serves all the terms.
    """
    quantile_error = error[..., None]
    squared_error = jnp.square(error)
    pinball_losses = jnp.maximum(QUANTILES * quantile_error, (QUANTILES - 1) * quantile_error)
    return squared_error + pinball_losses.sum(-1)


class Forecast(Objective):
    """Squared error plus pinball losses on the next patch of the channels in `data.paired`.

    The encoder sees a row up to a random patch in its second half. The target is the mean of each
    paired channel within that patch.
    """

    reads_paired: ClassVar[bool] = True
    has_partner: ClassVar[bool] = False
    reads_clock: ClassVar[bool] = True
    loss_compares: ClassVar[bool] = True

    @nn.nowrap
    def select(self, observed: TokenMask, keys: RowKeys) -> dict[str, TokenMask]:
        """Return the `observed` tokens before a column drawn from `keys`, and one token at it."""
        grid = self.encoder.grid
        band, column = np.divmod(np.arange(grid.positions), grid.columns)
        target_column = ((1 + uniform(keys, "now", 1)) * grid.columns / 2).astype(int)
        return {
            "visible": observed & (column < target_column),
            "scored": (column == target_column) & (band == 0),
        }

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `forecast`, `target`, `error` and `embedding` of each row of `batch`."""
        assert batch.paired is not None and batch.clock is not None
        grid = self.encoder.grid
        visible, scored = batch.tokens["visible"], batch.tokens["scored"]
        encoded = self.encoder(batch, visible)
        features = [encoded.pooled]
        if encoded.tokens is not None:
            # The pooled embedding dilutes the last visible column, which is the most predictive.
            target_column = sum_by_row(scored.position * scored.valid_mask, scored)
            target_column = jnp.take_along_axis(target_column, visible.row, 1, mode="clip")
            is_last_column = target_column - visible.position % grid.columns == 1
            last_column_sum = sum_by_row(encoded.tokens * is_last_column[..., None], visible)
            features.append(last_column_sum / grid.bands)
        calendar_features = compute_calendar_features(batch.clock, scored, grid)
        features.append(row_means(calendar_features[..., _TIME_OF_DAY_FEATURES], scored))
        hidden_layer = hidden(2 * encoded.pooled.shape[-1], self.encoder.route, "mix")
        x = nn.relu(hidden_layer(jnp.concatenate(features, -1)))
        forecast = readout(self.paired, "head")(x)

        patches = batch.paired.reshape(*batch.paired.shape[:3], grid.columns, grid.patch)
        patch_means = jnp.nanmean(patches, -1).swapaxes(2, 3)
        target = sum_by_row(gather_tokens(patch_means, scored), scored)
        loss_mask = ~jnp.isnan(target) & (count_row_tokens(visible) > 0)[..., None]
        error = compute_mse_and_pinball_loss(jnp.nan_to_num(target) - forecast)
        return {
            "error": jnp.where(loss_mask, error, 0).sum(-1),
            "scored": loss_mask.sum(-1),
            "forecast": forecast,
            "target": target,
            "embedding": encoded.pooled,
        }
