"""Tokenization of captions: whole words in lower case, and numbers digit by digit.

A name that contains a digit or ASCII punctuation, such as `pm2.5` or `dr. visit`, is one token, so
that it is never mistaken for a number or for the end of a sentence.
"""

import re
import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Float, Int

from wfm_jax.core.config import check_range
from wfm_jax.text.templates import (
    EMPTY_CAPTION,
    FIELD_WORDS,
    TEMPLATES,
    format_name,
    format_unit,
    normalize_text,
)

PAD, START, END, UNKNOWN = range(4)
# Normalized text has no capitals, so no word can collide with these.
_SPECIAL_TOKENS = ["[PAD]", "[START]", "[END]", "[UNKNOWN]"]
_SYMBOL_TOKENS = [*string.digits, ".", ":", "-", ","]
# Python's `re` and the `tokenizers` library interpret this character class identically.
_LETTER_PATTERN = r"[^\x20-\x40\x5b-\x60\x7b-\x7e]"

# These two match a token sequence written with one character per token: a symbol, or `w`.
_NUMBER_PATTERN = re.compile(r"((?<![0-9])-)?([0-9]+)(?:([.:])([0-9]+))?")
_FULL_STOP_PATTERN = re.compile(r"(?<![0-9])\.|\.(?![0-9])")


class TokenizedText(NamedTuple):
    """A batch of texts, as token ids with per-token annotations.

    Attributes:
        ids: The token ids: START, the text, END, then PAD.
        sentence_index: The sentence of each token, from 0, including its full stop. -1 for START,
            END and PAD.
        numeric_value: At a digit, the value of its number, where 07:30 is 7.5. NaN elsewhere.
        is_time: Whether the token is a digit of a time.
    """

    ids: Int[np.ndarray, "B W"]
    sentence_index: Int[np.ndarray, "B W"]
    numeric_value: Float[np.ndarray, "B W"]
    is_time: Bool[np.ndarray, "B W"]


def build_vocabulary(
    channels: Iterable[str], units: Iterable[str], labels: Iterable[str]
) -> list[str]:
    """Return every token of the captions that mention these `channels`, `units` and `labels`.

    The templates' tokens come first, so their ids do not depend on the names.
    """
    templates = [template for group in TEMPLATES.values() for template in group]
    template_text = re.sub(r"\{\w+\}", "", " ".join([EMPTY_CAPTION, FIELD_WORDS, *templates]))
    template_words = set(re.findall("[a-z]+", template_text))
    name_words = set()
    for name in (*map(format_name, channels), *map(format_name, labels), *map(format_unit, units)):
        name_words.update(name.split() if _is_alphabetic(name) else [name])
    return [
        *_SPECIAL_TOKENS,
        *_SYMBOL_TOKENS,
        *sorted(template_words),
        *sorted(name_words - template_words),
    ]


def _is_alphabetic(name: str) -> bool:
    """Return whether `name` has no digit and no ASCII punctuation."""
    return re.fullmatch(f"(?:{_LETTER_PATTERN}| )*", name) is not None


def _escape_punctuation(word: str) -> str:
    """Escape the spaces and punctuation of `word` in hexadecimal, which both regex engines read."""
    return re.sub(r"[ -/:-@\[-`{-~]", lambda match: rf"\x{ord(match[0]):02x}", word)


def _make_split_pattern(words: Sequence[str]) -> str:
    """Return a regular expression that matches one token of the vocabulary `words` at a time."""
    word_or_character = f"{_LETTER_PATTERN}+|."
    atomic_names = [
        word for word in words[len(_SPECIAL_TOKENS) :] if len(word) > 1 and not _is_alphabetic(word)
    ]
    if not atomic_names:
        return word_or_character
    names = "|".join(map(_escape_punctuation, sorted(atomic_names, key=len, reverse=True)))
    return f"(?<![0-9.:])(?:{names})(?![.:]?[0-9]|{_LETTER_PATTERN})|{word_or_character}"


class TextTokenizer:
    """Converts between texts and token ids.

    Args:
        words: The vocabulary from `build_vocabulary`. The id of a token is its index.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._id_by_word = {word: token_id for token_id, word in enumerate(words)}
        self._split_pattern = _make_split_pattern(self.words)
        # Spaces are kept as unknown tokens until annotation, to distinguish `5. 7` from `5.7`.
        model = tokenizers.models.WordLevel(self._id_by_word, _SPECIAL_TOKENS[UNKNOWN])
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(
            tokenizers.Regex(self._split_pattern)
        )
        self._backend = backend.compile()
        class_characters = [word if word in _SYMBOL_TOKENS else "w" for word in words]
        self._class_codes = np.array(list(map(ord, class_characters)), np.uint8)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return TextTokenizer, (self.words,)

    def encode(self, texts: Sequence[str], length: int) -> TokenizedText:
        """Tokenize `texts` into rows of `length` tokens, including START and END.

        Unknown words are dropped, and so is every sentence from the first that does not fit. Only
        a first sentence that is too long is truncated.
        """
        check_range("The number of tokens in a caption", length, 3)
        shape = (len(texts), length)
        batch = TokenizedText(
            ids=np.full(shape, PAD, np.int32),
            sentence_index=np.full(shape, -1, np.int32),
            numeric_value=np.full(shape, np.nan, np.float32),
            is_time=np.zeros(shape, bool),
        )
        batch.ids[:, 0] = START
        capacity = length - 2
        encodings = self._backend.encode_batch([normalize_text(text) for text in texts])
        for row, encoding in enumerate(encodings):
            tokens = self._annotate_tokens(np.array(encoding.ids, np.int32))
            kept = np.flatnonzero(tokens.ids != UNKNOWN)
            if len(kept) > capacity:
                sentence_index = tokens.sentence_index[kept]
                in_complete_sentences = kept[sentence_index < sentence_index[capacity]]
                kept = in_complete_sentences if len(in_complete_sentences) else kept[:capacity]
            for batch_field, token_field in zip(batch, tokens, strict=True):
                batch_field[row, 1 : len(kept) + 1] = token_field[kept]
            batch.ids[row, len(kept) + 1] = END
        return batch

    def _to_class_string(self, ids: Int[np.ndarray, " W"] | list[int]) -> str:
        """Return one character for each of `ids`: the symbol itself, or `w` for any other token."""
        return self._class_codes[ids].tobytes().decode()

    def _annotate_tokens(self, ids: Int[np.ndarray, " W"]) -> TokenizedText:
        """Annotate the `ids` of one text. The fields of the result have no batch axis."""
        codes = self._class_codes[ids]
        classes = codes.tobytes().decode()
        is_digit = (codes >= ord("0")) & (codes <= ord("9"))
        full_stops = [match.start() for match in _FULL_STOP_PATTERN.finditer(classes)]
        numeric_value = np.full(len(ids), np.nan)
        is_time = np.zeros(len(ids), bool)
        for match in _NUMBER_PATTERN.finditer(classes):
            span = slice(*match.span())
            _, integer_part, separator, remainder = match.groups()
            if separator == ":":
                numeric_value[span] = float(integer_part) + float(remainder) / 60
                is_time[span] = True
            else:
                numeric_value[span] = float(match[0])
        return TokenizedText(
            ids=ids,
            sentence_index=np.searchsorted(full_stops, np.arange(len(ids))),
            numeric_value=np.where(is_digit, numeric_value, np.nan),
            is_time=is_time & is_digit,
        )

    def find_unknown_words(self, text: str) -> list[str]:
        """Return the distinct words of `text` that `encode` drops."""
        tokens = dict.fromkeys(re.findall(self._split_pattern, normalize_text(text)))
        return [token for token in tokens if token != " " and token not in self._id_by_word]

    def has_known_word(self, text: str) -> bool:
        """Return whether `text` has a vocabulary token other than a digit or punctuation."""
        tokens = re.findall(self._split_pattern, normalize_text(text))
        return any(token in self._id_by_word and token not in _SYMBOL_TOKENS for token in tokens)

    def decode_sentences(self, ids: Int[np.ndarray, " W"]) -> list[str]:
        """Return the distinct complete sentences of `ids` before the first END."""
        ids = ids[np.cumsum(ids == END) == 0]
        ends = [match.end() for match in _FULL_STOP_PATTERN.finditer(self._to_class_string(ids))]
        return list(dict.fromkeys(map(self.decode, np.split(ids, ends)[:-1])))

    def decode(self, ids: Int[np.ndarray, " W"] | Sequence[int]) -> str:
        """Return the text of `ids` before the first END, without special tokens."""
        terminated = [*np.asarray(ids).tolist(), END]
        word_ids = [token for token in terminated[: terminated.index(END)] if token > UNKNOWN]
        classes = self._to_class_string(word_ids)
        number_continuations = set()
        for match in _NUMBER_PATTERN.finditer(classes):
            number_continuations.update(range(match.start() + 1, match.end()))
        parts = []
        for index, token in enumerate(word_ids):
            is_attached = index == 0 or index in number_continuations or classes[index] in ".,:"
            parts.append(self.words[token] if is_attached else f" {self.words[token]}")
        return "".join(parts)
