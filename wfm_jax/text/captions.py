"""Caption generation. A random key determines which facts are stated, their order and wording."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt64

from wfm_jax.core.config import check_range
from wfm_jax.core.hashing import uniform
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.text.facts import Fact, check_caption_kinds, extract_facts
from wfm_jax.text.templates import EMPTY_CAPTION, TEMPLATES, render_fact

_MAX_CACHED_FACTS = 2**19  # about 70 MB


class Captioner:
    """Generates captions for the segments of a dataset, and caches their facts.

    Args:
        dataset: The source of the segments and their events.
        channels: The channels to describe. Those that `dataset` lacks are ignored.
        kinds: The members of `CAPTION_KINDS` to state.
        max_sentences: The maximum number of sentences in a caption.
    """

    def __init__(
        self, dataset: SegmentSource, channels: list[str], kinds: Sequence[str], max_sentences: int
    ) -> None:
        check_caption_kinds(kinds)
        check_range("The number of sentences in a caption", max_sentences, 1)
        self._dataset = dataset
        self._kinds = tuple(kinds)
        self._max_sentences = max_sentences
        self._units = {channel["name"]: channel["unit"] for channel in dataset.channels}
        self._channels = [name for name in channels if name in self._units]
        self._channel_indices = [list(self._units).index(name) for name in self._channels]
        self._fact_cache: dict[int, list[Fact]] = {}
        self._cached_fact_count = 0

    def generate_captions(
        self, segment_indices: Int[np.ndarray, " B"], random_keys: UInt64[np.ndarray, " B"]
    ) -> list[str]:
        """Return one caption for each of `segment_indices`, determined by its `random_keys`."""
        segment_facts = self._get_facts(segment_indices.tolist())
        max_fact_count = max([1, *map(len, segment_facts)])
        sort_keys = uniform(random_keys, "order of facts", max_fact_count).tolist()
        template_draws = uniform(random_keys, "wording of facts", self._max_sentences).tolist()
        return [
            self._render_caption(*segment)
            for segment in zip(segment_facts, sort_keys, template_draws, strict=True)
        ]

    def _get_facts(self, segment_indices: list[int]) -> list[list[Fact]]:
        """Return the facts of each segment, extracting those that are not cached."""
        uncached = sorted({index for index in segment_indices if index not in self._fact_cache})
        extracted: dict[int, list[Fact]] = {}
        if uncached:
            extracted = dict(zip(uncached, self._extract_facts(np.array(uncached)), strict=True))
            # Segments recur in shuffled epochs, so eviction gains nothing. Threads need no lock.
            if self._cached_fact_count < _MAX_CACHED_FACTS:
                self._fact_cache.update(extracted)
                self._cached_fact_count += sum(1 + len(facts) for facts in extracted.values())
        return [
            extracted[index] if index in extracted else self._fact_cache[index]
            for index in segment_indices
        ]

    def _extract_facts(self, segment_indices: Int[np.ndarray, " B"]) -> list[list[Fact]]:
        dataset = self._dataset
        values = dataset.read_segments(segment_indices)[:, self._channel_indices]
        events = dataset.get_events(segment_indices)
        seconds = dataset.preprocessing.seconds
        return extract_facts(values, self._channels, seconds, events, self._kinds)

    def _render_caption(
        self, facts: list[Fact], sort_keys: list[float], template_draws: list[float]
    ) -> str:
        """Order `facts` by `sort_keys`, and render one for each of the uniform `template_draws`.

        Events come first, so that neither the sentence limit nor a token limit drops an event in
        favor of another fact.
        """
        event_count = sum(fact.kind == "event" for fact in facts)
        order = sorted(range(min(event_count, self._max_sentences)), key=sort_keys.__getitem__)
        order += sorted(range(event_count, len(facts)), key=sort_keys.__getitem__)
        segment_seconds = self._dataset.preprocessing.seconds
        sentences = []
        for index, draw in zip(order, template_draws, strict=False):
            fact = facts[index]
            templates = TEMPLATES[fact.kind]
            template = templates[int(draw * len(templates))]
            unit = self._units.get(fact.topic, "")
            sentences.append(render_fact(fact, template, unit, segment_seconds))
        return " ".join(sentences) or EMPTY_CAPTION
