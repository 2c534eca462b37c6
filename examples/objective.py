"""An objective of your own: predict the next patch from those before it.

wfm pretrain examples/objective.py --data data --out run --set objectives.next_patch.ahead=2
"""

from typing import ClassVar

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from wfm_jax.core.hashing import uniform
from wfm_jax.models.encoder import Batch
from wfm_jax.models.transformer import readout
from wfm_jax.objectives.base import Objective, Outputs, Teacher, squared_errors
from wfm_jax.recipes import lsm2


class NextPatch(Objective):
    ahead: int = 1
    loss_compares: ClassVar[bool] = True

    @nn.nowrap
    def select(self, observed: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
        """On the host. Every random choice comes from `keys`, so that a run resumes exactly."""
        grid = self.encoder.grid
        column = np.arange(grid.positions) % grid.columns
        # The last visible column of each row. The string is a salt that separates random draws.
        last = (uniform(keys, "now", 1) * (grid.columns - self.ahead)).astype(int)
        return {
            "visible": observed & (column <= last),
            "scored": observed & (column == last + self.ahead),
        }

    @nn.compact
    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """On the device. Outputs lead with [packs, rows], and the default loss averages them."""
        grid, visible, scored = self.encoder.grid, batch.tokens["visible"], batch.tokens["scored"]
        embedding = self.encoder(batch, visible).pooled
        # Predict one patch for each band, then gather the prediction for each scored token.
        guesses = readout(grid.bands * grid.size, "head")(embedding)
        guesses = guesses.reshape(*embedding.shape[:2], grid.bands, grid.size)
        pack = np.arange(len(guesses))[:, None]
        guess = guesses.at[pack, scored.row, scored.position // grid.columns].get(mode="clip")
        target, known = grid.cut(batch.values, batch.observed, scored)
        return squared_errors(guess, target, known, scored) | {"embedding": embedding}


def get_config() -> ConfigDict:
    """LSM-2 with one more objective, whose settings `--set` and a study's grid can reach."""
    config = lsm2.get_config()
    config.objectives.next_patch = {"constructor": f"{__file__}:NextPatch", "ahead": 1}
    config.objective = "next_patch"
    return config
