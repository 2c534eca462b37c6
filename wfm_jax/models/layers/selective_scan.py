"""The selective scan of Mamba-2 (Dao and Gu, 2024) over packed rows, in plain JAX.

Each head holds an S x P state, which is zero at the start of a row:

    state = exp(-dt * A) * state + dt * outer(B, x)
    y = C @ state

The names are the paper's, except that A is positive here. Within a chunk, the scan is a masked
matmul, like attention. A loop carries one state per chunk, so time and memory are linear in length.

Axis letters: K chunks, Q slots in a chunk, S state size, P head size.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from wfm_jax.models.layers.matmul import apply_matmul

CHUNK_SIZE = 32


def apply_selective_scan(
    x: Float[Array, "G N H P"],
    dt: Float[Array, "G N H"],
    A: Float[Array, " H"],
    B: Float[Array, "G N S"],
    C: Float[Array, "G N S"],
    row: Int[Array, "G N"],
    chunk_size: int = CHUNK_SIZE,
) -> Float[Array, "G N H P"]:
    """Compute the scan in chunks. Every input must be finite.

    Args:
        x: The input of each head. Matmuls with it use its dtype, while decays and the carried
            state are float32.
        dt: The step size at each slot.
        A: The decay rate of each head.
        B: The vector that writes `x` to the state.
        C: The vector that reads the output from the state.
        row: Each slot's row index. The slots of a row must be adjacent.
        chunk_size: Q, the number of slots in a chunk.

    Returns:
        The output y at each slot.
    """
    length = x.shape[1]
    dtype = x.dtype
    dt, B, C = (array.astype(jnp.float32) for array in (dt, B, C))
    x, dt, B, C, row = (_split_into_chunks(array, chunk_size) for array in (x, dt, B, C, row))
    x = x.swapaxes(2, 3)  # G K H Q P
    dt = dt.swapaxes(2, 3)  # G K H Q

    # The contribution of the inputs within each chunk.
    causal_mask = (row[..., :, None] == row[..., None, :]) & jnp.tri(chunk_size, dtype=bool)
    # This cumulative sum restarts with each row, so another row cannot even affect its rounding.
    cumulative_decay = A[:, None] * jnp.einsum(
        "gkhj,gkij->gkhi", dt, causal_mask.astype(jnp.float32), precision="highest"
    )
    # Masked by multiplication, since a `where` stops this loop from being vectorized on a CPU.
    log_decay = cumulative_decay[..., None, :] - cumulative_decay[..., :, None]
    log_decay *= causal_mask[:, :, None]
    weights = jnp.exp(log_decay) * dt[..., None, :] * (causal_mask * (C @ B.mT))[:, :, None]
    y = apply_matmul(weights.astype(dtype), x)

    # The contribution of each chunk's inputs to the state at its end.
    in_last_row = causal_mask[:, :, None, -1]
    log_decay_to_end = cumulative_decay - cumulative_decay[..., -1:]
    input_weights = jnp.exp(jnp.where(in_last_row, log_decay_to_end, -jnp.inf)) * dt
    weighted_B = (input_weights[..., None, :] * B.mT[:, :, None]).astype(dtype)
    chunk_states = apply_matmul(weighted_B, x).astype(jnp.float32)

    # The contribution of the state at the start of each chunk, which is zero for the first chunk.
    continues_row = row == jnp.roll(row[..., -1:], 1, axis=1)
    decay_from_start = jnp.where(continues_row[:, :, None], jnp.exp(-cumulative_decay), 0)
    initial_states = _compute_initial_states(decay_from_start[..., -1], chunk_states)
    weighted_C = (decay_from_start[..., None] * C[:, :, None]).astype(dtype)
    y += apply_matmul(weighted_C, initial_states.astype(dtype))

    y = y.swapaxes(2, 3)
    y = y.reshape(y.shape[0], y.shape[1] * chunk_size, *y.shape[3:])
    return _pad_or_truncate(y, length)


def _compute_initial_states(
    chunk_decays: Float[Array, "G K H"], chunk_states: Float[Array, "G K H S P"]
) -> Float[Array, "G K H S P"]:
    """Return the state at the start of each chunk, from each chunk's decay and added state."""

    def update_state(state: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        decay, added_state = chunk
        return decay[..., None, None] * state + added_state, state

    chunks = (chunk_decays.swapaxes(0, 1), chunk_states.swapaxes(0, 1))
    _, states = jax.lax.scan(update_state, jnp.zeros_like(chunk_states[:, 0]), chunks)
    return states.swapaxes(0, 1)


def _split_into_chunks(x: Array, chunk_size: int) -> Array:
    """Reshape `[G, N, ...]` to `[G, K, Q, ...]`, padding the last chunk with zeros.

    The padding has no effect, since it follows every slot and has a `dt` of zero.
    """
    chunk_count = (x.shape[1] - 1) // chunk_size + 1
    x = _pad_or_truncate(x, chunk_count * chunk_size)
    return x.reshape(x.shape[0], chunk_count, chunk_size, *x.shape[2:])


def _pad_or_truncate(x: Array, length: int) -> Array:
    """Resize axis 1 of `x` to `length`. Unlike a slice, `lax.pad` accepts symbolic lengths."""
    padding = [(0, 0, 0)] * x.ndim
    padding[1] = (0, length - x.shape[1], 0)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)
