"""Bidirectional LSTM and GRU layers. The state is unchanged at positions that have no token."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from wfm_jax.models.route import Route
from wfm_jax.models.transformer import hidden

CellState = tuple[Array, ...]
"""The hidden state, followed for an LSTM by the cell state."""


def apply_lstm_cell(
    state: CellState, input_projection: Array, hidden_projection: Array
) -> CellState:
    """Return the LSTM state after `state`, given the projections of the input and hidden state."""
    gates = jnp.split(input_projection + hidden_projection, 4, -1)
    input_gate, forget_gate, candidate, output_gate = gates
    _, cell = state
    cell = nn.sigmoid(forget_gate + 1) * cell + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return nn.sigmoid(output_gate) * jnp.tanh(cell), cell


def apply_gru_cell(
    state: CellState, input_projection: Array, hidden_projection: Array
) -> CellState:
    """Return the GRU state after `state`, given the projections of the input and hidden state."""
    input_reset, input_update, input_candidate = jnp.split(input_projection, 3, -1)
    hidden_reset, hidden_update, hidden_candidate = jnp.split(hidden_projection, 3, -1)
    reset_gate = nn.sigmoid(input_reset + hidden_reset)
    update_gate = nn.sigmoid(input_update + hidden_update)
    candidate_weight = 1 - update_gate
    candidate = jnp.tanh(input_candidate + reset_gate * hidden_candidate)
    return (candidate_weight * candidate + update_gate * state[0],)


class _RNNCell(NamedTuple):
    apply: Callable[[CellState, Array, Array], CellState]
    gate_count: int
    state_count: int


_CELLS = {
    "lstm": _RNNCell(apply_lstm_cell, gate_count=4, state_count=2),
    "gru": _RNNCell(apply_gru_cell, gate_count=3, state_count=1),
}


def _stack_directions(forward: Array, backward: Array) -> Float[Array, "T 2 ..."]:
    """Stack the inputs of both directions, with `backward` reversed in time."""
    return jnp.stack([forward, backward[::-1]], 1)


class BidirectionalRNN(nn.Module):
    """One recurrent layer. Each direction gives half the width, and both advance in one loop.

    Attributes:
        cell: "lstm" or "gru".
        route: Gives the dtype of the input projections.
    """

    cell: str
    route: Route

    @nn.compact
    def __call__(
        self, x: Float[Array, "T B D"], valid_mask: Bool[Array, "T B"]
    ) -> tuple[Float[Array, "T B D"], None]:
        """Return the hidden states for `x`, skipping steps outside `valid_mask`, and None."""
        cell = _CELLS[self.cell]
        hidden_size = x.shape[-1] // 2
        projection_size = cell.gate_count * hidden_size
        kernel_init = nn.initializers.variance_scaling(1.0, "fan_in", "uniform", batch_axis=0)
        kernel = self.param("kernel", kernel_init, (2, hidden_size, projection_size))
        forward_inputs = hidden(projection_size, self.route, "ahead")(x)
        backward_inputs = hidden(projection_size, self.route, "back")(x)

        def update_state(state: CellState, inputs: tuple[Array, Array]) -> tuple[CellState, Array]:
            input_projection, is_valid = inputs
            new_state = cell.apply(state, input_projection, state[0] @ kernel)
            state = jax.tree.map(
                lambda new, old: jnp.where(is_valid[..., None], new, old), new_state, state
            )
            return state, state[0]

        initial_state: CellState = (jnp.zeros((2, x.shape[1], hidden_size)),) * cell.state_count
        inputs = (
            _stack_directions(forward_inputs, backward_inputs),
            _stack_directions(valid_mask, valid_mask),
        )
        _, outputs = jax.lax.scan(jax.checkpoint(update_state), initial_state, inputs)
        return jnp.concatenate([outputs[:, 0], outputs[::-1, 1]], -1).astype(x.dtype), None
