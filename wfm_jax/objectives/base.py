"""The objective interface that the trainer uses.

`wfm_jax.models.packing` defines the axis letters.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt64

from wfm_jax.core.errors import InputError
from wfm_jax.models.encoder import Batch, Encoded, Encoder
from wfm_jax.models.packing import TokenSet, sum_by_row
from wfm_jax.objectives.features import BatchFeature

Tree = Any
"""A pytree of arrays, such as parameters or a dictionary of Flax collections."""
Outputs = dict[str, Array]
"""The per-row outputs of an objective, by name."""
Teacher = Callable[[Batch, TokenSet], Encoded]
"""`Objective.teach` bound to the teacher's parameters. No gradient flows through its result."""
TokenMask = Bool[np.ndarray, "B T"]
"""A set of tokens on the host, as a mask over each row's positions."""
RowKeys = UInt64[np.ndarray, " B"]
"""A random key for each row on the host, for `wfm_jax.core.hashing.uniform`."""


class Objective(nn.Module):
    """The base class of objectives: an encoder, the heads that train it, and their loss.

    A subclass defines `__call__(batch: Batch, teacher: Teacher) -> Outputs`. Each output is an
    array whose leading axes are `[G, R]`, and each row's values depend on that row alone. Anything
    that combines rows belongs in `loss`. An output named `embedding` is monitored for collapse.

    The trainer sets the fields below. The fields that a subclass adds are the keys of its config
    section, `objectives.NAME`.
    """

    encoder: Encoder
    """The encoder to train."""
    measures: int = 0
    """With `reads_measures`, the number of columns of `Batch.targets`."""
    paired: int = 0
    """With `reads_paired`, the number of channels of `Batch.paired`."""
    partner: Encoder | None = None
    """With `reads_paired` and `has_partner`, the encoder of `Batch.paired`."""
    partner_frozen: bool = False
    """Whether `partner` has the weights of `data.paired_run`, and must not be trained."""
    channel_names: tuple[str, ...] = ()
    """The names of the channels of `Batch.values`."""

    reads_measures: ClassVar[bool] = False
    """Whether `Batch.targets` is filled with the measures that were computed at ingest."""
    reads_paired: ClassVar[bool] = False
    """Whether the channels of `data.paired` go to `Batch.paired`, and not to `Batch.values`."""
    has_partner: ClassVar[bool] = True
    """With `reads_paired`, whether the trainer builds `partner`."""
    reads_clock: ClassVar[bool] = False
    """Whether `Batch.clock` is filled."""
    reads_text: ClassVar[bool] = False
    """Whether `Batch.text` is filled with a caption for each row."""
    extra_features: ClassVar[tuple[BatchFeature, ...]] = ()
    """Further inputs to read for each row, which arrive in `Batch.features`."""
    narrows: ClassVar[bool] = False
    """Must be set if `narrow` is overridden, so that token counts are estimated from values."""
    sampler: ClassVar[str] = "single"
    """`single`, or `pair`, which makes rows 2i and 2i + 1 two segments of one subject."""
    has_teacher: ClassVar[bool] = False
    """Whether the training state holds a teacher: a copy of the `taught` parameters."""
    loss_compares: ClassVar[bool] = False
    """Whether losses are comparable between runs, so that a scaling law may be fitted to them."""

    @nn.nowrap
    def select(self, observed: TokenMask, keys: RowKeys) -> dict[str, TokenMask]:
        """Draw the masks: choose the named sets of tokens to compute on. This runs on the host.

        Args:
            observed: `[B, T]` mask of the patches that have enough observed samples.
            keys: `[B]` random keys. Draw from them with `wfm_jax.core.hashing.uniform` and from
                nothing else, so that a run resumes exactly.

        Returns:
            `[B, T]` masks by name, with the same names on every call. Each is packed into
            `Batch.tokens`. By default there is one, `visible`, which holds every observed patch.
        """
        return {"visible": observed}

    @nn.nowrap
    def narrow(
        self, chosen: dict[str, TokenMask], values: Float[np.ndarray, "B C L"]
    ) -> dict[str, TokenMask]:
        """Drop the tokens that, given their values, cannot affect the loss. This runs on the host.

        An objective that overrides it must also set `narrows`.

        Args:
            chosen: The result of `select`.
            values: `[B, C, L]` normalized rows, with NaN for missing samples.

        Returns:
            Subsets of the masks in `chosen`, under the same names.
        """
        return chosen

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Compute the loss of the global batch.

        The default is the mean error per scored value. It needs the outputs `error`, each row's
        summed error, and `scored`, the number of values in that sum. `squared_errors` gives both.

        Args:
            outputs: The outputs of `__call__` for all rows, with the leading axis `[B]`.

        Returns:
            The scalar to minimize.

        Raises:
            InputError: If the default loss lacks `error` or `scored`.
        """
        if not {"error", "scored"} <= outputs.keys():
            raise InputError(
                f"{type(self).__name__} must define a `loss` method, or return outputs named "
                f"`error` and `scored`. It returned {sorted(outputs)}."
            )
        return outputs["error"].sum() / jnp.maximum(outputs["scored"].sum(), 1)

    @nn.nowrap
    def get_valid_target_mask(self, measures: Float[np.ndarray, "B K"]) -> Bool[np.ndarray, " B"]:
        """Find the rows that count in the loss, for an objective with `reads_measures`.

        Args:
            measures: `[B, K]` measures of each row, NaN where unknown.

        Returns:
            `[B]` mask. By default, the rows that have at least one measure.
        """
        return np.asarray(np.isfinite(measures).any(1))

    @nn.nowrap
    def taught(self, params: Tree) -> Tree:
        """Select the parameters of which the teacher has a copy.

        Args:
            params: All parameters of the objective.

        Returns:
            A subtree of `params`. By default, the encoder's parameters.
        """
        return params["encoder"]

    @nn.nowrap
    def teach(
        self, teacher: Tree, buffers: Tree, batch: Batch, tokens: TokenSet, training: bool
    ) -> Any:
        """Apply the teacher. `__call__` reaches this through its argument `teacher`.

        Args:
            teacher: The teacher's parameters, with the structure that `taught` returns.
            buffers: The objective's other Flax collections, such as batch statistics.
            batch: The batch that `__call__` passed.
            tokens: The token set that `__call__` passed.
            training: Whether this is a training step, and not an evaluation.

        Returns:
            The teacher's outputs. By default, the encoder's `Encoded`.
        """
        variables = {"params": teacher, **get_encoder_variables(buffers)}
        return self.encoder.apply(variables, batch, tokens)

    @nn.nowrap
    def update_teacher(self, teacher: Tree, student: Tree) -> Tree:
        """Update the teacher, after each optimizer step.

        Args:
            teacher: The teacher's parameters, or an empty dictionary without `has_teacher`.
            student: The `taught` parameters after the step.

        Returns:
            The teacher's new parameters. By default they are unchanged.
        """
        return teacher


def squared_errors(
    predicted: Float[Array, "G N K"],
    target: Float[Array, "G N K"],
    known: Bool[Array, "G N K"],
    tokens: TokenSet,
) -> Outputs:
    """Compute the outputs with which the default `Objective.loss` is a mean squared error.

    Args:
        predicted: `[G, N, K]` predictions for each packed token.
        target: `[G, N, K]` targets. Those outside `known` may hold any value.
        known: `[G, N, K]` mask of the targets to score.
        tokens: The token set that indexes the three arrays.

    Returns:
        `error`, each row's sum of squared errors, and `scored`, the number of values in that sum.
        Both are `[G, R]`.
    """
    error = jnp.square(predicted - jnp.where(known, target, 0)) * known
    return {"error": sum_by_row(error.sum(-1), tokens), "scored": sum_by_row(known.sum(-1), tokens)}


def get_encoder_variables(variables: Tree) -> Tree:
    """Return the encoder's subtree of each collection in an objective's `variables`."""
    return {name: tree["encoder"] for name, tree in variables.items() if "encoder" in tree}


def apply_objective(
    objective: Objective,
    params: Tree,
    buffers: Tree,
    teacher: Tree,
    batch: Batch,
    training: bool = True,
) -> tuple[Outputs, Tree]:
    """Run the forward pass of an objective.

    Args:
        objective: The objective.
        params: Its parameters.
        buffers: Its other Flax collections, such as batch statistics.
        teacher: The teacher's parameters.
        batch: The inputs.
        training: Whether `buffers` are mutable, which is how a model detects a training step.

    Returns:
        The outputs, with `[G, R]` flattened to `[B]`, and the updated buffers.

    Raises:
        InputError: If the leading axes of an output are not `[G, R]`.
    """

    def apply_teacher(batch: Batch, tokens: TokenSet) -> Any:
        return jax.lax.stop_gradient(objective.teach(teacher, buffers, batch, tokens, training))

    mutable = list(buffers) if training else []
    variables = {"params": params, **buffers}
    outputs, new_buffers = objective.apply(variables, batch, apply_teacher, mutable=mutable)
    for path, output in jax.tree.leaves_with_path(outputs):
        if output.shape[:2] != batch.subject.shape:
            raise InputError(
                f"{type(objective).__name__}'s output {jax.tree_util.keystr(path)} has the shape "
                f"{output.shape}. Each must lead with [packs, rows]: combine rows in `loss`."
            )
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs), new_buffers


def initialize_objective(objective: Objective, key: Array, batch: Batch) -> tuple[Tree, Tree, Tree]:
    """Return the initial parameters, buffers and teacher of `objective`, drawn from `key`.

    Only the shapes of `batch` matter.
    """

    def apply_placeholder_teacher(*inputs: Any) -> Any:
        return objective.encoder.init_with_output(key, *inputs)[0]

    buffers = dict(objective.init(key, batch, apply_placeholder_teacher))
    params = buffers.pop("params")
    teacher = objective.taught(params) if objective.has_teacher else {}
    return params, buffers, teacher
