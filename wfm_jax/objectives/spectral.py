"""Masked autoencoders for acceleration that are scored on spectra, and have no decoder."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from wfm_jax.core.config import check_range
from wfm_jax.models.encoder import Batch, Encoded
from wfm_jax.models.packing import sum_by_row
from wfm_jax.models.spectrogram import compute_log_spectrum
from wfm_jax.models.transformer import readout
from wfm_jax.objectives.base import Outputs, RowKeys, Teacher, TokenMask, squared_errors
from wfm_jax.objectives.masked import MaskedPredictionObjective

_BIAS_MULTIPLIER = 100
_MIN_POWER = 1e-8  # keeps the gradient of the square root finite
_MILLI_G_PER_G = 1000


class MaskTokenObjective(MaskedPredictionObjective):
    """The base class of objectives whose masked patches pass through the encoder as mask tokens."""

    hide_patches: float = 0.6
    """The probability of masking each patch, up to 0.99. 0 disables this strategy."""
    hide_times: float = 0.0
    """The probability of masking each time, across all channels, up to 0.99. 0 disables this."""
    hide_channels: float = 0.0
    """The probability of masking each channel, if there are several, up to 0.99. 0 disables it."""

    loss_compares: ClassVar[bool] = True
    non_config_fields: ClassVar[tuple[str, ...]] = ("hide_chunks", "hide_future", "hide_span")
    """The fields that `registry.make_config_section` omits."""

    @nn.nowrap
    def select(self, observed: TokenMask, keys: RowKeys) -> dict[str, TokenMask]:
        """Return the `visible` and `scored` tokens drawn from `keys`, and all `observed` ones."""
        return super().select(observed, keys) | {"observed": observed}

    @nn.nowrap
    def encode_scored_patches(
        self, batch: Batch
    ) -> tuple[Encoded, Float[Array, "G M axes P"], Bool[Array, "G M axes"]]:
        """Encode a batch with mask tokens, and extract the targets. Call from a compact method.

        Args:
            batch: A batch with the token sets of `select`.

        Returns:
            At the `scored` tokens: the encoder's outputs, the true samples of each axis, and
            whether all the samples of that axis are observed.
        """
        grid = self.encoder.grid
        encoded = self.encode_with_mask_tokens(batch, batch.tokens["observed"])
        values, observed = grid.cut(batch.values, batch.observed, batch.tokens["scored"])
        shape = (*values.shape[:2], grid.height, grid.patch)
        return encoded, values.reshape(shape), observed.reshape(shape).all(-1)


class Spectrogram(MaskTokenObjective):
    """The objective of the `ha` recipe: mean squared error on each masked patch's log spectrum."""

    fft: int = 64
    """The number of samples in a Hann-windowed frame, from 2 to the patch's length."""
    hop: int = 32
    """The number of samples between the starts of two frames, at least 1."""
    floor: float = 0.001
    """The target is log(1 + m / floor), where m is the magnitude averaged over a patch's frames.

    It is at least 1e-9.
    """

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `error`, `scored` and `embedding` of each row of `batch`."""
        encoded, values, is_complete = self.encode_scored_patches(batch)
        check_range("objectives.spectrogram.fft", self.fft, 2, values.shape[-1])
        check_range("objectives.spectrogram.hop", self.hop, 1)
        check_range("objectives.spectrogram.floor", self.floor, 1e-9)
        target = compute_log_spectrum(values, self.fft, self.hop, self.floor)
        target_mask = is_complete.repeat(target.shape[-1], -1)
        output_size = target_mask.shape[-1]
        # The mean spectrum is large. Unless a bias with a high effective learning rate absorbs it,
        # all tokens collapse to that mean.
        bias = _BIAS_MULTIPLIER * self.param("level", nn.initializers.zeros, (output_size,))
        predicted = bias + readout(output_size, "head")(encoded.tokens)
        target = target.reshape(target_mask.shape)
        outputs = squared_errors(predicted, target, target_mask, batch.tokens["scored"])
        return outputs | {"embedding": encoded.pooled}


def make_fourier_basis(
    sample_count: int, bins: Int[np.ndarray, " bins"]
) -> Float[np.ndarray, "P 2*bins"]:
    """Return the cosines, then the sines, of `bins` in an orthonormal DFT of `sample_count`."""
    angle = 2 * np.pi * np.outer(np.arange(sample_count), bins) / sample_count
    return (np.hstack([np.cos(angle), np.sin(angle)]) / sample_count**0.5).astype(np.float32)


def compute_magnitude(coefficients: Float[Array, "*batch 2*bins"]) -> Float[Array, "*batch bins"]:
    """Return the magnitude in each bin, from `coefficients` on a `make_fourier_basis`."""
    real, imaginary = jnp.split(coefficients, 2, -1)
    return jnp.sqrt(jnp.maximum(real**2 + imaginary**2, _MIN_POWER))


class Respiration(MaskTokenObjective):
    """AcceleRest: mean squared error on the amplified breathing band of still, masked patches.

    A frequency bin is a number of cycles per patch. Bin 0 is scored too, without the gain.
    """

    first_bin: int = 3
    """The lowest bin of the breathing band, in cycles per patch: 0.1 Hz for 30-second patches.

    It is from 1 to `last_bin`.
    """
    last_bin: int = 18
    """The highest bin of the breathing band, in cycles per patch: 0.6 Hz for 30-second patches.

    It is at most half of `model.patch`.
    """
    gain: float = 1e6
    """The factor on the target magnitudes in the band. It is why the loss is in the millions."""
    still: float = 0.015
    """A patch is scored only if the standard deviation of every axis is below this, in g."""

    narrows: ClassVar[bool] = True

    @nn.nowrap
    def narrow(
        self, chosen: dict[str, TokenMask], values: Float[np.ndarray, "B C L"]
    ) -> dict[str, TokenMask]:
        """Return `chosen`, with `scored` restricted to the patches of `values` that are still.

        A row with no patch left to score is removed from every set, so it is not encoded.
        """
        grid = self.encoder.grid
        patch_std = values.reshape(len(values), grid.channels, -1, grid.patch).std(-1, ddof=1)
        scored = chosen["scored"] & np.tile(patch_std.max(1) < self.still, grid.bands)
        has_target = scored.any(1, keepdims=True)
        return {name: mask & has_target for name, mask in (chosen | {"scored": scored}).items()}

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `error`, `scored` and `embedding` of each row of `batch`."""
        encoded, values, is_complete = self.encode_scored_patches(batch)
        axis_count, sample_count = values.shape[2:]
        check_range("objectives.respiration.last_bin", self.last_bin, 1, sample_count // 2)
        check_range("objectives.respiration.first_bin", self.first_bin, 1, self.last_bin)
        bins = np.r_[0, self.first_bin : self.last_bin + 1]
        basis = make_fourier_basis(sample_count, bins)
        bin_gains = np.where(bins > 0, self.gain, 1).astype(np.float32)
        target = bin_gains * compute_magnitude(jnp.matmul(values, basis, precision="highest"))

        # The head outputs a waveform, of which the loss needs few bins (17 by default). It is
        # cheaper to transform the head's weights than each of its outputs.
        assert encoded.tokens is not None
        head = readout(axis_count * sample_count, "head")
        if self.is_initializing():
            head(encoded.tokens)
        weights = jnp.vstack([head.get_variable("params", name) for name in ("kernel", "bias")])
        weights = weights.reshape(-1, axis_count, sample_count) @ basis  # the last row is the bias
        coefficients = jnp.einsum("gmd,dak->gmak", encoded.tokens, weights[:-1]) + weights[-1]
        # The head's unit is one milli-g times the gain, so it starts near the scale of its target.
        predicted = compute_magnitude(coefficients * self.gain / _MILLI_G_PER_G)

        error = jnp.square(predicted - target).mean(-1) * is_complete
        scored = batch.tokens["scored"]
        return {
            "error": sum_by_row(error.sum(-1), scored),
            "scored": sum_by_row(is_complete.sum(-1), scored),
            "embedding": encoded.pooled,
        }
