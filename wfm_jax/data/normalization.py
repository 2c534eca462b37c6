"""Normalization of physical values to model inputs, with statistics of the training subjects."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from wfm_jax.core.errors import make_unknown_name_error

_SUM_NAMES = ("count", "negative_count", "sum", "square_sum", "log_sum", "log_square_sum")
_LOG_MODES = ("auto", "none")
_MIN_RELATIVE_SD = 1e-6  # A channel with a smaller SD relative to its mean is constant.


def compute_channel_sums(values: Float[np.ndarray, "W C L"]) -> Float[np.ndarray, "W sums C"]:
    """Return the additive statistics in `_SUM_NAMES` of each window and channel of `values`."""
    is_missing = np.isnan(values)
    filled = np.where(is_missing, 0, values) if is_missing.any() else values
    sums = [values.shape[-1] - np.count_nonzero(is_missing, -1), np.count_nonzero(filled < 0, -1)]
    for transformed in (filled, _apply_signed_log(filled)):
        transformed = transformed.astype(np.float64)
        sums += [transformed.sum(-1), np.vecdot(transformed, transformed)]
    return np.stack(sums, 1)


@dataclass(frozen=True)
class Normalization:
    """Clipped per-channel z-scores. The field names are keys of run and export manifests.

    Attributes:
        log: Whether each channel is first transformed by log(1 + x).
        mean: Mean of each channel, after that transform.
        sd: Standard deviation of each channel, after that transform.
        clip: Largest absolute z-score.
    """

    log: list[bool]
    mean: list[float]
    sd: list[float]
    clip: float

    @classmethod
    def from_sums(cls, sums: Float[np.ndarray, " flat"], log: str, clip: float) -> Normalization:
        """Estimate the normalization from accumulated statistics.

        Args:
            sums: The flattened total of `compute_channel_sums` over the training segments.
            log: `auto` to take log(1 + x) of heavy-tailed counts, which are never negative and
                have an SD above their mean, or `none`.
            clip: Largest absolute z-score.
        """
        if log not in _LOG_MODES:
            raise make_unknown_name_error("data.log", log, _LOG_MODES)
        count, negative_count, *totals = sums.reshape(len(_SUM_NAMES), -1)
        mean, mean_square, log_mean, log_mean_square = np.array(totals) / np.maximum(count, 1)
        use_log = (negative_count == 0) & (mean_square > 2 * mean**2) & (log == "auto")
        mean = np.where(use_log, log_mean, mean)
        mean_square = np.where(use_log, log_mean_square, mean_square)
        sd = np.sqrt(np.maximum(mean_square - mean**2, 0))
        sd = np.where(sd > _MIN_RELATIVE_SD * np.abs(mean), sd, 1)
        return cls(use_log.tolist(), mean.tolist(), sd.tolist(), clip)

    def without_scaling(self) -> Normalization:
        """Return a normalization that keeps values in physical units, and only clips them."""
        channel_count = len(self.log)
        return Normalization(
            log=[False] * channel_count,
            mean=[0.0] * channel_count,
            sd=[1.0] * channel_count,
            clip=self.clip,
        )

    def normalize_values(self, values: Float[np.ndarray, "B C L"]) -> Float[np.ndarray, "B C L"]:
        """Return the clipped float32 z-scores of `values`, which are in physical units."""
        mean, sd = np.array([self.mean, self.sd], np.float32)[..., None]
        scores = values.astype(np.float32)
        scores[:, self.log] = _apply_signed_log(scores[:, self.log])
        scores -= mean
        scores /= sd
        return np.clip(scores, -self.clip, self.clip, out=scores)

    def denormalize_values(self, scores: Float[np.ndarray, "B C L"]) -> Float[np.ndarray, "B C L"]:
        """Return the z-scores `scores` in physical units. Log channels are floored at 0."""
        values = scores * np.array(self.sd)[:, None] + np.array(self.mean)[:, None]
        values[:, self.log] = np.expm1(np.maximum(values[:, self.log], 0))
        return values


def _apply_signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)
