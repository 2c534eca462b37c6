"""Weights from another run, which replace one submodule of a new run's train state."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import UInt64

from wfm_jax.objectives.base import Tree
from wfm_jax.training.train_step import TrainState


@dataclass(frozen=True)
class InitialWeights:
    """The variables of one submodule, and the subjects that they were trained on."""

    submodule: str
    """The name of the submodule in the objective, such as `encoder` or `partner`."""
    variables: Tree
    """Its Flax collections, by name."""
    subject_hashes: UInt64[np.ndarray, " N"]
    """The subjects that the weights have seen. The new run counts them as seen too."""
    imported_from: str | None
    """The file of imported weights that they descend from, if any."""

    def load_into(self, state: TrainState) -> None:
        """Replace the submodule's parameters and buffers in `state`, keeping their shardings."""
        for name, variables in self.variables.items():
            collection = state["params"] if name == "params" else state["buffers"][name]
            shardings = jax.tree.map(lambda x: x.sharding, collection[self.submodule])
            collection[self.submodule] = jax.device_put(variables, shardings)
