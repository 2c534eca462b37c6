"""The log spectrum of a patch, as a tokenizer's input or an objective's target."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def compute_log_spectrum(
    x: Float[Array, "*batch P"], frame_length: int, hop_length: int, floor: float
) -> Float[Array, "*batch bins"]:
    """Return log(1 + m / `floor`), where m is the magnitude spectrum of `x` averaged over frames.

    Frames are Hann-windowed, `frame_length` samples long and `hop_length` samples apart.
    """
    window = np.hanning(frame_length + 1)[:-1].astype(np.float32)
    starts = range(0, x.shape[-1] - frame_length + 1, hop_length)
    frames = jnp.stack([x[..., start : start + frame_length] for start in starts], -2)
    magnitudes = jnp.abs(jnp.fft.rfft(frames * (window / window.sum())))
    return jnp.log1p(magnitudes.mean(-2) / floor)
