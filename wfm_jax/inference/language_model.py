"""Inference with a language objective: joint embeddings of segments and texts, and captions."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.inference.embedder import Embedder, PackFunction
from wfm_jax.inference.export_manifest import read_export_manifest
from wfm_jax.inference.loading import load_export
from wfm_jax.models.encoder import Batch
from wfm_jax.models.text_model import decode_greedy
from wfm_jax.objectives.base import Tree
from wfm_jax.objectives.language import Language
from wfm_jax.text.templates import normalize_text
from wfm_jax.text.vocabulary import END, PAD, TextTokenizer, TokenizedText
from wfm_jax.training.build import build_objective
from wfm_jax.training.devices.compilation import jit_for_platform
from wfm_jax.training.devices.kernels import select_kernels
from wfm_jax.training.devices.sharding import DATA_PARALLEL, get_replicated_sharding, make_mesh
from wfm_jax.training.run import Run

type LanguageTask = Literal["matching", "captioning"]

_TEXTS_PER_CHUNK = 256  # tokenized at a time
_PACKS_PER_BATCH = 32
_PACKED_LENGTH = 64  # in tokens: the longest sentence that is encoded whole
_PADDING_BY_FIELD = (PAD, -1, np.nan, False)  # in the field order of TokenizedText


def _encode_sensor(objective: Language, variables: Tree, batch: Batch) -> Any:
    return objective.apply(variables, batch, batch.tokens["observed"], method="encode_sensor")


def _embed_sensor(objective: Language, variables: Tree, batch: Batch) -> Float[Array, "G R E"]:
    return _encode_sensor(objective, variables, batch).pooled


def _encode_text(objective: Language, variables: Tree, text: TokenizedText) -> Any:
    return objective.apply(variables, text, method="encode_text")


def _decode_captions(
    objective: Language, variables: Tree, batch: Batch, prompt_ids: Array
) -> Float[Array, "G R W"]:
    """Return token ids as floats, so that `Embedder` can mark an empty segment with NaN."""
    decoder, decoder_variables = objective.bind(variables).writer.unbind()
    sensor_outputs = _encode_sensor(objective, variables, batch).tokens
    tokens = batch.tokens["observed"]
    ids = decode_greedy(decoder, decoder_variables, prompt_ids, sensor_outputs, tokens)
    return ids.astype(float)


@functools.lru_cache(maxsize=16)
def _compile_function(function: Callable[..., Any], objective: Language, mesh: Mesh) -> Any:
    return jit_for_platform(
        mesh, functools.partial(function, objective), out_shardings=get_replicated_sharding(mesh)
    )


class LanguageModel:
    """A trained language objective on this host's devices.

    Args:
        config: The config of a run or an export, with its vocabulary.
        inputs: The channels, preprocessing and normalization of the sensor encoder.
        variables: The variables of the whole objective.
    """

    def __init__(self, config: RunConfig, inputs: InputSpec, variables: Tree) -> None:
        self._mesh = make_mesh(DATA_PARALLEL, jax.local_devices())
        route = select_kernels(self._mesh, config.train.dtype)
        objective = build_objective(config, inputs, route)
        assert isinstance(objective, Language)
        self.objective = objective
        self.inputs = inputs
        self.tokenizer = TextTokenizer(objective.words)
        sharding = get_replicated_sharding(self._mesh)
        self._variables = jax.device_put(jax.device_get(variables), sharding)

    def _get_compiled(self, function: Callable[..., Any]) -> Any:
        objective = cast("Hashable", self.objective)  # Flax's stubs omit that modules are hashable
        return _compile_function(function, objective, self._mesh)

    def _make_embedder(self, pack_function: PackFunction) -> Embedder:
        seconds = self.inputs.preprocessing.seconds
        return Embedder(self.objective.encoder, self._variables, self._mesh, seconds, pack_function)

    def make_sensor_embedder(self) -> Embedder:
        """Return an embedder that maps segments to unit vectors in the space of `embed_texts`."""
        return self._make_embedder(self._get_compiled(_embed_sensor))

    def make_caption_decoder(self, prefix: str = "") -> Embedder:
        """Return an embedder that maps segments to the ids of captions starting with `prefix`."""
        ids = self.tokenizer.encode([prefix], self.objective.length).ids[0]
        prompt_ids = np.where(ids == END, PAD, ids)
        decode_captions = self._get_compiled(_decode_captions)
        return self._make_embedder(functools.partial(decode_captions, prompt_ids=prompt_ids))

    def find_unknown_words(self, texts: Sequence[str]) -> list[str]:
        """Return the distinct words that tokenization drops from `texts`.

        Raises:
            InputError: If a text has no known word.
        """
        for text in texts:
            if not self.tokenizer.has_known_word(text):
                raise InputError(
                    f"The model knows no word of '{text}'. Its vocabulary is that of its training "
                    "captions, such as the names of its events and of "
                    f"{format_list(self.inputs.channel_names)}."
                )
        words = (word for text in texts for word in self.tokenizer.find_unknown_words(text))
        return [word for word in dict.fromkeys(words) if any(map(str.isalnum, word))]

    def embed_texts(self, texts: Sequence[str]) -> Float[np.ndarray, "T E"]:
        """Return a unit vector for each of `texts`, of any length. A final full stop is implied."""
        texts = [normalize_text(text).removesuffix(".") + "." for text in texts]
        sums = [
            self._sum_token_outputs(texts[start : start + _TEXTS_PER_CHUNK])
            for start in range(0, len(texts), _TEXTS_PER_CHUNK)
        ]
        return normalize_vectors(np.concatenate(sums))

    def _sum_token_outputs(self, texts: Sequence[str]) -> Float[np.ndarray, "T E"]:
        """Sum the text encoder's outputs over the tokens of each text.

        Sentences are encoded independently, so those of all `texts` share short packs.
        """
        tokenized = self.tokenizer.encode(texts, max(map(len, texts)) + 2)
        is_word = tokenized.sentence_index >= 0
        text_indices = np.nonzero(is_word)[0]
        sentence_keys = text_indices * is_word.shape[1] + tokenized.sentence_index[is_word]
        sentence_indices = np.cumsum(np.diff(sentence_keys, prepend=-1) != 0) - 1
        packed_positions = _pack_sentences(np.bincount(sentence_indices))
        words = TokenizedText(
            ids=tokenized.ids[is_word],
            sentence_index=sentence_indices.astype(np.int32),
            numeric_value=tokenized.numeric_value[is_word],
            is_time=tokenized.is_time[is_word],
        )

        batch_count = packed_positions[-1] // (_PACKS_PER_BATCH * _PACKED_LENGTH) + 1
        shape = (batch_count, _PACKS_PER_BATCH, 1, _PACKED_LENGTH)
        packed_fields = []
        for field, padding in zip(words, _PADDING_BY_FIELD, strict=True):
            packed = np.full(shape, padding, field.dtype)
            packed.flat[packed_positions] = field
            packed_fields.append(packed)

        encode_text = self._get_compiled(_encode_text)
        batch_outputs = [
            encode_text(self._variables, TokenizedText(*batch))
            for batch in zip(*packed_fields, strict=True)
        ]
        outputs = np.concatenate(jax.device_get(batch_outputs))
        word_outputs = outputs.reshape(-1, self.objective.projection)[packed_positions]
        return np.add.reduceat(word_outputs, np.searchsorted(text_indices, np.arange(len(texts))))


def _pack_sentences(lengths: Int[np.ndarray, " S"]) -> Int[np.ndarray, " tokens"]:
    """Return each token's flat position in the packs, splitting no sentence that fits in one."""
    packed_starts = []
    position = 0
    for length in lengths.tolist():
        if position % _PACKED_LENGTH + length > _PACKED_LENGTH:
            position += -position % _PACKED_LENGTH
        packed_starts.append(position)
        position += length
    unpacked_starts = np.cumsum(lengths) - lengths
    return np.repeat(packed_starts - unpacked_starts, lengths) + np.arange(lengths.sum())


def normalize_vectors(vectors: Float[np.ndarray, "... E"]) -> Float[np.ndarray, "... E"]:
    """Scale `vectors` to unit L2 norm along the last axis."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def load_language_model(directory: Path, task: LanguageTask) -> tuple[LanguageModel, Run | None]:
    """Load a run or an export that was trained with text.

    Args:
        directory: The run or export. An export may name only built-in code.
        task: What the model must have been trained to do.

    Returns:
        The model, and its run. An export has no run.

    Raises:
        InputError: If the model was not trained for `task`.
    """
    if has_manifest(directory, "export"):
        manifest = read_export_manifest(directory)
        _check_task(manifest.config, task, directory)
        config, variables = load_export(directory, manifest, trust=False)
        return LanguageModel(config, manifest.inputs, variables), None
    run = Run(directory)
    _check_task(run.config, task, directory)
    return LanguageModel(run.config, run.inputs, run.load_variables()), run


def _check_task(config: RunConfig, task: LanguageTask, directory: Path) -> None:
    if config.words is None:
        raise InputError(f"{directory} was not trained with text. Train the sensorlm recipe.")
    if task == "captioning":
        unsupported_kinds = ("clip", "siglip")
        capability = "write captions"
    else:
        unsupported_kinds = ("caption",)
        capability = "match texts with segments"
    kind = getattr(config.objective_section, "kind", "coca")
    if kind in unsupported_kinds:
        raise InputError(
            f"{directory} was trained with objectives.language.kind={kind}, so it cannot "
            f"{capability}. Train with kind=coca."
        )
