import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import compute_relative_error
from tests.models.helpers import jit_unoptimized, sample_weights
from wfm_jax.models.layers.recurrent import BidirectionalRNN
from wfm_jax.models.route import Route

HIDDEN_SIZE = 4


def apply_flax_rnn(cell, input_layer, hidden_kernel, inputs):
    """Run Flax's own cell over `inputs`, with the weights of one direction of our layer."""
    gates = "ifgo" if cell == "lstm" else "rzn"
    input_kernels = np.split(input_layer["kernel"], len(gates), -1)
    biases = np.split(input_layer["bias"], len(gates), -1)
    hidden_kernels = np.split(hidden_kernel, len(gates), -1)
    biased_layer = "h" if cell == "lstm" else "i"
    params = {}
    for index, gate in enumerate(gates):
        params[f"i{gate}"] = {"kernel": input_kernels[index]}
        params[f"h{gate}"] = {"kernel": hidden_kernels[index]}
        forget_bias = 1 if gate == "f" else 0
        params[f"{biased_layer}{gate}"]["bias"] = biases[index] + forget_bias
    if cell == "gru":
        params["hn"]["bias"] = np.zeros(HIDDEN_SIZE)
    rnn = nn.RNN(nn.LSTMCell(HIDDEN_SIZE) if cell == "lstm" else nn.GRUCell(HIDDEN_SIZE))
    return rnn.apply({"params": {"cell": params}}, inputs[None])[0]


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_layer_matches_flax_cells_over_the_valid_steps(cell):
    rng = np.random.default_rng(0)
    layer = BidirectionalRNN(cell, Route())
    x = rng.normal(size=(7, 1, 2 * HIDDEN_SIZE)).astype("f4")
    valid_mask = np.array([1, 1, 0, 1, 0, 1, 0], bool)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x, valid_mask[:, None])
    variables = sample_weights(rng, shapes, 0.5)
    params = variables["params"]

    @jit_unoptimized
    def apply_reference(inputs):
        forward = apply_flax_rnn(cell, params["ahead"], params["kernel"][0], inputs)
        backward = apply_flax_rnn(cell, params["back"], params["kernel"][1], inputs[::-1])
        return jnp.hstack([forward, backward[::-1]])

    outputs, _ = jit_unoptimized(layer.apply)(variables, x, valid_mask[:, None])
    expected = apply_reference(x[valid_mask, 0])
    assert compute_relative_error(outputs[valid_mask, 0], expected) < 1e-5
