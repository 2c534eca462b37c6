"""A matmul whose gradient is fast on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.custom_vjp
def apply_matmul(a: Array, b: Array) -> Array:
    """Return `a @ b`, for two batches of matrices or for `[G, N, D]` and one matrix.

    With the default gradient on a CPU, XLA transposes the larger operand of a backward matmul
    inside the elementwise loop that produces it, which costs several times the matmul itself.
    """
    return a @ b


def _matmul_forward(a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return a @ b, (a, b)


def _matmul_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    a, b = operands
    if b.ndim > 2:
        b_gradient = _apply_cpu_barrier(a.mT) @ cotangent
    elif b.shape[0] <= b.shape[1]:  # transpose the narrower of `a` and `cotangent`
        b_gradient = _contract_tokens(a, cotangent)
    else:
        b_gradient = _apply_cpu_barrier(_contract_tokens(cotangent, a)).T
    return cotangent @ _apply_cpu_barrier(b.mT), b_gradient


apply_matmul.defvjp(_matmul_forward, _matmul_backward)


def _contract_tokens(x: Array, y: Array) -> Array:
    """Return `einsum("gnd,gne->de", x, y)`, by transposing `x`."""
    return jnp.tensordot(_apply_cpu_barrier(jnp.moveaxis(x, -1, 0)), y, 2)


def _apply_cpu_barrier(x: Array) -> Array:
    """Return `x`. On a CPU, the barrier stops XLA from moving a transpose across a matmul."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def dot_general(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """Return `apply_matmul(x, kernel)`: the `dot_general` of an `nn.Dense` on `[G, N, D]`."""
    return apply_matmul(x, kernel)
