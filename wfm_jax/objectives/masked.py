"""Masked autoencoding, with LSM-2's adaptive and inherited masking."""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array, Float

from wfm_jax.core.errors import InputError
from wfm_jax.models.composed import ComposedEncoder, MaskTokens
from wfm_jax.models.decoder import MASK_TOKEN_INIT, Decoder
from wfm_jax.models.encoder import Batch, Encoded, TokenEncoder
from wfm_jax.models.packing import TokenSet
from wfm_jax.models.tokenizers import TRIPLET_TOKENIZERS
from wfm_jax.models.transformer import readout
from wfm_jax.objectives.base import Objective, Outputs, RowKeys, Teacher, TokenMask, squared_errors
from wfm_jax.objectives.masks import Masking, check_token_encoder


class MaskedPredictionObjective(Objective):
    """The base class of objectives that see some observed tokens and are scored on the others.

    Each row gets one masking strategy, chosen uniformly from those whose field is not 0.
    """

    encoder: TokenEncoder  # ty: ignore[incompatible-mutable-override] (Flax modules are frozen)
    """The encoder to train, which must return a vector for each token."""
    hide_patches: float = 0.8
    """The probability of masking each patch, up to 0.99. 0 disables this strategy."""
    hide_times: float = 0.5
    """The probability of masking each time, across all channels, up to 0.99. 0 disables this."""
    hide_channels: float = 0.5
    """The probability of masking each channel, if there are several, up to 0.99. 0 disables it."""
    hide_chunks: float = 0.0
    """The fraction to mask of ten consecutive chunks with equal numbers of tokens, up to 0.99.

    0 disables this strategy.
    """
    hide_future: int = 0
    """Unless 0, masks everything after a random time, and scores this many patch lengths of it."""
    hide_span: int = 0
    """Unless 0, `hide_times` masks spans of time of up to this many patches."""

    @nn.nowrap
    def select(self, observed: TokenMask, keys: RowKeys) -> dict[str, TokenMask]:
        """Return the `visible` and `scored` subsets of `observed`, drawn from `keys`."""
        masking = Masking(
            patches=self.hide_patches,
            times=self.hide_times,
            channels=self.hide_channels,
            chunks=self.hide_chunks,
            future=self.hide_future,
            span=self.hide_span,
        )
        encoder = check_token_encoder(self.encoder, type(self).__name__)
        return masking(encoder.grid, observed, keys)

    @nn.nowrap
    def encode_with_mask_tokens(self, batch: Batch, input_tokens: TokenSet) -> Encoded:
        """Return the encoder's outputs at the `scored` tokens of `batch`.

        The backbone processes `input_tokens`, with a learned mask token in place of each one that
        is not `visible`. Call this from a compact method.
        """
        encoder = self.encoder
        if not isinstance(encoder, ComposedEncoder):
            raise InputError(
                f"The {type(self).__name__} objective passes mask tokens through the encoder, so "
                f"it requires one with a model.backbone, got {type(encoder).__name__}."
            )
        if encoder.tokenizer in TRIPLET_TOKENIZERS:
            raise InputError(
                f"model.tokenizer={encoder.tokenizer} embeds the time and metric inside a token, "
                "so a mask token would have neither. Use another tokenizer, or an objective with a "
                "decoder."
            )
        vector = self.param("mask_token", MASK_TOKEN_INIT, (encoder.shape.width,))
        mask_tokens = MaskTokens(vector, input_tokens, query_tokens=batch.tokens["scored"])
        return encoder(batch, batch.tokens["visible"], mask_tokens)


class Decoding(MaskedPredictionObjective):
    """The base class of objectives that encode the visible tokens and decode the masked ones."""

    queries_only: bool = False
    """Whether each masked token attends to the visible ones alone in the decoder, as in JETS."""
    no_decoder: bool = False
    """Whether masked tokens pass through the encoder as a learned vector instead, as in BERT."""

    @nn.nowrap
    def select(self, observed: TokenMask, keys: RowKeys) -> dict[str, TokenMask]:
        """Return the subsets of `observed` that `decode` needs, drawn from `keys`."""
        return self.make_token_masks(**super().select(observed, keys))

    @nn.nowrap
    def make_token_masks(self, visible: TokenMask, scored: TokenMask) -> dict[str, TokenMask]:
        """Return the named masks that `decode` needs to predict `scored` from `visible`."""
        masks = {"visible": visible, "scored": scored}
        if self.no_decoder:
            masks["both"] = visible | scored
        return masks

    @nn.nowrap
    def decode(self, batch: Batch) -> tuple[Float[Array, "G M D"], Float[Array, "G R E"]]:
        """Encode the visible tokens and decode the scored ones. Call this from a compact method.

        Args:
            batch: A batch with the token sets of `make_token_masks`.

        Returns:
            The `[G, M, D]` features at the `scored` tokens, and the `[G, R, E]` pooled embedding.
        """
        if self.no_decoder:
            encoded = self.encode_with_mask_tokens(batch, batch.tokens["both"])
            assert encoded.tokens is not None
            return encoded.tokens, encoded.pooled
        encoder = self.encoder
        visible = batch.tokens["visible"]
        encoded = encoder(batch, visible)
        clock = batch.clock if encoder.reads_clock else None
        decoder = Decoder(
            encoder.grid, encoder.decoder_shape, encoder.route, self.queries_only, name="decoder"
        )
        return decoder(encoded.tokens, visible, batch.tokens["scored"], clock), encoded.pooled


class Masked(Decoding):
    """Mean squared error on the observed samples of the masked patches.

    With `model.filled`, interpolated samples are scored too.
    """

    loss_compares: ClassVar[bool] = True

    @nn.compact
    def reconstruct(self, batch: Batch) -> tuple[Float[Array, "G M size"], Float[Array, "G R E"]]:
        """Return the predicted patches at the `scored` tokens of `batch`, and its embeddings."""
        features, embedding = self.decode(batch)
        return readout(self.encoder.grid.size, "head")(features), embedding

    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the `error`, `scored` and `embedding` of each row of `batch`."""
        scored = batch.tokens["scored"]
        predicted, embedding = self.reconstruct(batch)
        target, target_mask = self.encoder.grid.cut(batch.values, batch.observed, scored)
        return squared_errors(predicted, target, target_mask, scored) | {"embedding": embedding}
