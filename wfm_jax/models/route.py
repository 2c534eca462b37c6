"""The kernels and precision that a model is computed with."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Array

from wfm_jax.models.attention.reference import AttentionFunction, reference_attention


def _leave_unconstrained(x: Array) -> Array:
    return x


@dataclass(frozen=True)
class Route:
    """How a model is computed. It changes speed, memory and rounding, never the mathematics.

    The default is the reference route. `training.devices.kernels` selects one for each platform.
    """

    attention: AttentionFunction = reference_attention
    dtype: str = "float32"
    """The dtype of activations. Parameters are always float32."""
    remat_policy: str = "all"
    """What a block saves for the backward pass: `all`, `matmuls`, `attention` or only `input`."""
    constrain_sharding: Callable[[Array], Array] = _leave_unconstrained
    """Pins activations to the devices that hold their packs."""
    reduction_splits: int = 1
    """The number of slices of the batch that are added elementwise before a sum over it."""
    unroll_depthwise_conv: bool = False
    """Whether a depthwise convolution is computed as a sum of shifted products."""
