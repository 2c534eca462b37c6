"""The encoder interface that the trainer, the objectives and the evaluators use.

`wfm_jax.models.packing` defines the axis letters.
"""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from wfm_jax.models.packing import TokenSet
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.route import Route
from wfm_jax.models.transformer import TransformerConfig


@struct.dataclass
class Batch:
    """Normalized segments, as G packs of R rows. The views of one example are adjacent rows.

    Attributes:
        values: `[G, R, C, L]` normalized samples. Those that are not observed may hold any value,
            including NaN, so select them out with `jnp.where`.
        observed: `[G, R, C, L]` mask of the observed samples.
        subject: `[G, R]` integer that identifies each row's subject.
        tokens: The packed token sets that `Objective.select` chose, by name.
        targets: `[G, R, K]` labels or measures, NaN where unknown, if the objective reads them.
        keys: `[G, R]` seeds for each row's random choices on the device. They depend only on the
            run's seed, the step and the row's index in the global batch.
        paired: `[G, R, paired, L]` channels of `data.paired`, NaN where missing, if the objective
            sets `reads_paired`.
        clock: `[G, R, 4, 2]` result of `positions.compute_calendar_phases`, if the encoder or the
            objective sets `reads_clock`.
        text: Each row's caption as a `TokenizedText`, if the objective sets `reads_text`.
        features: The objective's `extra_features` by name, each with leading axes `[G, R]`.
    """

    values: Float[Array, "G R C L"]
    observed: Bool[Array, "G R C L"]
    subject: Int[Array, "G R"]
    tokens: dict[str, TokenSet]
    targets: Float[Array, "G R K"] | None = None
    keys: UInt32[Array, "G R"] | None = None
    paired: Float[Array, "G R paired L"] | None = None
    clock: Float[Array, "G R 4 2"] | None = None
    text: Any = None
    features: dict[str, Any] = struct.field(default_factory=dict)


class Encoded(NamedTuple):
    """The output of an encoder.

    Attributes:
        tokens: `[G, N, D]` vector for each packed token from a `TokenEncoder`, and otherwise None.
        pooled: `[G, R, E]` embedding of each row.
        features: `[G, R, F]` features before the projection, if `pooled` is a projection.
    """

    tokens: Float[Array, "G N D"] | None
    pooled: Float[Array, "G R E"]
    features: Float[Array, "G R F"] | None = None


class Encoder(nn.Module):
    """The base class of encoders, which map each row of a batch to an embedding.

    A subclass defines `__call__(batch: Batch, tokens: TokenSet) -> Encoded`, where `tokens` is the
    set of patches to encode. A row's result may depend only on that row's observed samples within
    `tokens`.

    Attributes:
        grid: The division of a row into patches, which are the unit of masking.
        route: The attention kernel, precision and rematerialization policy to compute with.
    """

    grid: PatchGrid
    route: Route

    is_dense: ClassVar[bool] = False
    """Whether a row costs the same however few tokens it has."""

    @property
    def reads_clock(self) -> bool:
        """Whether the encoder needs `Batch.clock`."""
        return False

    @property
    def needs_buffer_reuse(self) -> bool:
        """Whether a step on a CPU allocates so much that the allocator should keep freed memory."""
        return self.is_dense


class TokenEncoder(Encoder):
    """An encoder that also returns a vector for each token, as masked and JEPA objectives need.

    Attributes:
        grid: The division of a row into patches.
        route: The attention kernel, precision and rematerialization policy to compute with.
        shape: The width, depth and head count of the encoder. Its tokens are `shape.width` wide.
        decoder_shape: The same for the decoder or predictor that an objective may add.
    """

    shape: TransformerConfig
    decoder_shape: TransformerConfig
