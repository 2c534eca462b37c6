"""SIGReg (Balestriero and LeCun, 2025): the distance of a batch from a standard normal."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from wfm_jax.objectives.losses.contrastive import l2_normalize

_DIRECTION_COUNT = 256
_QUADRATURE_POINTS = np.linspace(-5, 5, 17, dtype=np.float32)


def sample_directions(seed: UInt32[Array, ""], width: int) -> Float[Array, "M E"]:
    """Return uniformly distributed unit vectors of size `width`, drawn from `seed`."""
    return l2_normalize(jax.random.normal(jax.random.key(seed), (_DIRECTION_COUNT, width)))


def compute_sigreg(
    z: Float[Array, "B E"], example_mask: Bool[Array, " B"], directions: Float[Array, "M E"]
) -> Float[Array, ""]:
    """Return the mean over `directions` of the Epps-Pulley statistic, n ∫ |f(t) - g(t)|² g(t) dt.

    f is the empirical characteristic function of the projections of the n rows of `z` that are in
    `example_mask`, and g(t) = exp(-t²/2) is that of a standard normal.
    """
    count = example_mask.sum()
    angle = (z @ directions.T)[..., None] * _QUADRATURE_POINTS

    def average_over_rows(x: Float[Array, "B M t"]) -> Float[Array, "M t"]:
        return jnp.where(example_mask[:, None, None], x, 0).sum(0) / jnp.maximum(count, 1)

    normal = np.exp(-(_QUADRATURE_POINTS**2) / 2)
    real_error = jnp.square(average_over_rows(jnp.cos(angle)) - normal)
    imaginary_error = jnp.square(average_over_rows(jnp.sin(angle)))
    return count * jnp.trapezoid((real_error + imaginary_error) * normal, _QUADRATURE_POINTS).mean()
