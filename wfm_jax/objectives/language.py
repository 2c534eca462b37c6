"""SensorLM's objective: contrast each segment with its caption, generate that caption, or both."""

from dataclasses import replace
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import make_unknown_name_error
from wfm_jax.models.encoder import Batch, Encoded, TokenEncoder
from wfm_jax.models.packing import TokenSet, count_row_tokens
from wfm_jax.models.text_model import CaptionDecoder, TextEncoder
from wfm_jax.models.transformer import readout
from wfm_jax.objectives.base import Outputs, Teacher
from wfm_jax.objectives.losses.contrastive import (
    compute_diagonal_info_nce,
    compute_info_nce,
    compute_siglip_loss,
    l2_normalize,
)
from wfm_jax.objectives.masks import TokenDropoutObjective, check_token_encoder
from wfm_jax.text.vocabulary import PAD, TokenizedText

LOSS_KINDS = ("coca", "clip", "siglip", "caption")
_INITIAL_LOGIT_PARAMS = {"log_scale": np.log(10), "bias": -10.0}
_MAX_LOGIT_SCALE = 100
# At 1, the initial sentence logits are so noisy that segment embeddings collapse to reduce them.
_SENTENCE_LOGIT_SCALE = 1 / 8


def _compute_sentence_loss(
    logits: Float[Array, "B S B"],
    sentence_mask: Bool[Array, "B S"],
    example_mask: Bool[Array, " B"],
) -> Float[Array, ""]:
    """Return the InfoNCE loss in which each sentence must identify its segment among the batch.

    Sentence vectors are not normalized. An uninformative sentence therefore has a small norm, and
    the logits of a caption of any length are the sum of those of its sentences.
    """
    positive_mask = jnp.eye(len(logits), dtype=bool).repeat(sentence_mask.shape[1], 0)
    return compute_info_nce(
        logits.reshape(positive_mask.shape),
        positive_mask,
        negative_mask=example_mask[None],
        loss_mask=(sentence_mask & example_mask[:, None]).ravel(),
    )


class Language(TokenDropoutObjective):
    """A contrastive loss between segments and captions, a captioning loss, or their sum.

    A few of its most distinctive facts suffice to match a whole caption, so the others would not be
    learned. `each_sentence` therefore adds a contrastive loss on every sentence separately.
    """

    encoder: TokenEncoder  # ty: ignore[incompatible-mutable-override] (Flax modules are frozen)
    """The sensor encoder to train, which must return a vector for each token."""
    hide_patches: float = 0.0
    """The probability of dropping each patch from the encoder's input, from 0 to 0.99."""
    kind: str = "coca"
    """The loss: `clip`, `siglip`, `caption` or `coca`.

    `clip` and `siglip` train only the contrastive matching of segments and text. `caption` trains
    only caption generation, and `coca` is `clip` plus `caption`.
    """
    captions: str = "statistical,structural,semantic"
    """The kinds of fact that training captions state, separated by commas."""
    sentences: int = 8
    """The maximum number of sentences in a training caption, at least 1."""
    length: int = 96
    """The maximum number of text tokens in a training caption, at least 3."""
    projection: int = 128
    """The size of the embedding space that segments and texts share, at least 2."""
    each_sentence: float = 4.0
    """The weight of an additional contrastive loss, at least 0.

    In that loss, each sentence must identify its segment on its own. 0 gives the paper's loss.
    """
    words: tuple[str, ...] = ()
    """The vocabulary, which the trainer builds from the dataset."""

    reads_text: ClassVar[bool] = True
    non_config_fields: ClassVar[tuple[str, ...]] = ("words",)
    """The fields that `registry.make_config_section` omits."""

    @property
    def has_contrastive_loss(self) -> bool:
        """Whether the model has a text encoder and a shared embedding space."""
        return self.kind != "caption"

    @property
    def has_caption_loss(self) -> bool:
        """Whether the model has a caption decoder."""
        return self.kind in ("coca", "caption")

    def setup(self) -> None:
        """Create the submodules that `kind` needs. Their attribute names are parameter paths."""
        if self.kind not in LOSS_KINDS:
            raise make_unknown_name_error("objectives.language.kind", self.kind, LOSS_KINDS)
        check_range("objectives.language.projection", self.projection, 2)
        check_range("objectives.language.each_sentence", self.each_sentence, 0)
        encoder = check_token_encoder(self.encoder, type(self).__name__)
        vocabulary_size = len(self.words)
        if self.has_contrastive_loss:
            self.reader = TextEncoder(vocabulary_size, encoder.shape, encoder.route)
            self.sensor_head = readout(self.projection, "sensor_head")
            self.text_head = readout(self.projection, "text_head")
            self.logit_params = {
                name: self.param(name, nn.initializers.constant(value), ())
                for name, value in _INITIAL_LOGIT_PARAMS.items()
            }
        if self.has_caption_loss:
            shape = replace(encoder.shape, depth=encoder.decoder_shape.depth)
            self.writer = CaptionDecoder(vocabulary_size, shape, encoder.route)

    def encode_sensor(self, batch: Batch, tokens: TokenSet) -> Encoded:
        """Encode the patches of `batch` at `tokens`.

        The result's `features` is the encoder's embedding. With a contrastive loss, its `pooled`
        is a unit vector in the shared space, and otherwise the same embedding.
        """
        encoded = self.encoder(batch, tokens)
        pooled = encoded.pooled
        if self.has_contrastive_loss:
            pooled = l2_normalize(self.sensor_head(pooled))
        return Encoded(encoded.tokens, pooled, features=encoded.pooled)

    def encode_text(self, text: TokenizedText) -> Float[Array, "G R W E"]:
        """Return a vector for each token of `text`. Their normalized sum embeds the whole text."""
        return self.text_head(self.reader(text))

    def compute_caption_logits(
        self, ids: Int[Array, "G R W"], sensor_outputs: Float[Array, "G N D"], tokens: TokenSet
    ) -> Float[Array, "G R W vocabulary"]:
        """Return logits for the token after each of `ids`, given `sensor_outputs` at `tokens`."""
        return self.writer(ids, sensor_outputs, tokens)

    def __call__(self, batch: Batch, teacher: Teacher) -> Outputs:
        """Return the embeddings of each segment and caption of `batch`, and the caption error."""
        visible = batch.tokens["visible"]
        text = batch.text
        sensor = self.encode_sensor(batch, visible)
        assert sensor.tokens is not None and sensor.features is not None
        example_mask = count_row_tokens(visible) > 0
        outputs = {"embedding": sensor.features, "nonempty_mask": example_mask}
        if self.has_contrastive_loss:
            sentence_index = text.sentence_index[..., None, :].clip(max=self.sentences - 1)
            in_sentence = sentence_index == jnp.arange(self.sentences)[:, None]  # G R S W
            sentence_vectors = in_sentence.astype(jnp.float32) @ self.encode_text(text)
            outputs["sensor"] = sensor.pooled
            outputs["text"] = l2_normalize(sentence_vectors.sum(-2))
            outputs["sentences"] = sentence_vectors
            outputs["nonempty_sentence_mask"] = in_sentence.any(-1)
            for name, value in self.logit_params.items():  # `loss` has no access to parameters
                outputs[name] = jnp.full(example_mask.shape, value)
        if self.has_caption_loss:
            next_ids = jnp.roll(text.ids, -1, -1).at[..., -1].set(PAD)
            logits = self.compute_caption_logits(text.ids, sensor.tokens, visible)
            cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, next_ids)
            loss_mask = (next_ids != PAD) & example_mask[..., None]
            outputs["error"] = (cross_entropy * loss_mask).sum(-1)
            outputs["scored"] = loss_mask.sum(-1)
        return outputs

    @nn.nowrap
    def loss(self, outputs: Outputs) -> Float[Array, ""]:
        """Return the sum of the losses of `outputs` that `kind` and `each_sentence` select.

        A subject's other segments are negatives too, since the task is to identify the segment.
        """
        loss = super().loss(outputs) if self.has_caption_loss else jnp.zeros(())
        if not self.has_contrastive_loss:
            return loss
        sensor, text = outputs["sensor"], outputs["text"]
        example_mask = outputs["nonempty_mask"]
        scale = jnp.minimum(jnp.exp(outputs["log_scale"].mean()), _MAX_LOGIT_SCALE)
        if self.each_sentence:
            logits = _SENTENCE_LOGIT_SCALE * outputs["sentences"] @ sensor.T
            sentence_mask = outputs["nonempty_sentence_mask"]
            loss += self.each_sentence * _compute_sentence_loss(logits, sentence_mask, example_mask)
        if self.kind == "siglip":
            logits = scale * sensor @ text.T + outputs["bias"].mean()
            return loss + compute_siglip_loss(logits, example_mask)
        group = jnp.arange(len(text))
        to_text = compute_diagonal_info_nce(scale * sensor, text, group, example_mask, 1.0)
        to_sensor = compute_diagonal_info_nce(scale * text, sensor, group, example_mask, 1.0)
        return loss + (to_text + to_sensor) / 2
