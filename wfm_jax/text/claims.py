"""Parsing of a caption into claims, and their verification against the segment."""

import functools
import math
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from wfm_jax.data.labels.events import Event
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.text.facts import (
    MAX_BINS,
    PEAK_KINDS,
    STATISTIC_KINDS,
    Fact,
    extract_statistical_facts,
    extract_structural_facts,
)
from wfm_jax.text.templates import (
    EMPTY_CAPTION,
    TEMPLATES,
    format_name,
    get_time_resolution,
    normalize_text,
)

_TIME_PATTERN = r"[0-9]{2}:[0-5][0-9](?: on day [0-9]{1,3})?"
_FIELD_PATTERNS = {
    "value": r"(?P<value>-?[0-9]+(?:\.[0-9]+)?)(?: [^ ]+?)??",  # any one word is the unit
    "start": f"(?P<start>{_TIME_PATTERN})",
    "end": f"(?P<end>{_TIME_PATTERN})",
    "period": "(?:day|recording)",
}
_SENTENCE_PATTERN = re.compile(r".*?(?:\. |$)")
_PEAK_TOLERANCE_BINS = 1.5


class ParsedCaption(NamedTuple):
    """The claims of a caption.

    Attributes:
        facts: The claims, in order. An event that is stated without times has NaN for both.
        unparsed_count: The number of sentences that match no template.
    """

    facts: list[Fact]
    unparsed_count: int


class VerifiedClaim(NamedTuple):
    """One quantity of a claim, with its true value.

    Attributes:
        claim_index: The index of the claim in `ParsedCaption.facts`.
        kind: The `Fact.kind` of the claim.
        topic: The `Fact.topic` of the claim.
        quantity: `value`, `start_s`, `end_s` or `exists`.
        stated_value: The value in the caption. Always 1 for `exists`.
        true_value: The value in the segment. 1 or 0 for `exists`.
    """

    claim_index: int
    kind: str
    topic: str
    quantity: str
    stated_value: float
    true_value: float


class _TemplateMatcher(NamedTuple):
    kind: str
    pattern: re.Pattern[str]
    topic_by_spelling: dict[str, str]


def parse_caption(
    caption: str,
    channels: Sequence[str],
    labels: Sequence[str],
    segment_seconds: float = SECONDS_PER_DAY,
) -> ParsedCaption:
    """Match each sentence of a caption against the templates.

    Args:
        caption: The text to parse.
        channels: The channel names that a sentence may mention.
        labels: The event labels that a sentence may mention.
        segment_seconds: The duration of the segment, which determines the format of times.

    Returns:
        The facts that `caption` states, and the number of its other sentences.
    """
    text = normalize_text(caption)
    matchers = _compile_matchers(tuple(channels), tuple(labels))
    facts = []
    unparsed_count = 0
    position = 0
    while position < len(text):
        for kind, pattern, topic_by_spelling in matchers:
            if match := pattern.match(text, position):
                topic = topic_by_spelling[match["name"]]
                facts.append(_make_fact(kind, topic, match.groupdict(), segment_seconds))
                break
        else:
            match = next(_SENTENCE_PATTERN.finditer(text, position))
            if match[0].strip() != EMPTY_CAPTION:
                unparsed_count += 1
        position = match.end()
    return ParsedCaption(facts, unparsed_count)


@functools.lru_cache(maxsize=8)
def _compile_matchers(channels: tuple[str, ...], labels: tuple[str, ...]) -> list[_TemplateMatcher]:
    """Translate each template into a regular expression over these `channels` and `labels`."""
    matchers = []
    for kind, templates in TEMPLATES.items():
        topics = labels if kind == "event" else channels
        if not topics:
            continue
        topic_by_spelling = {format_name(topic): topic for topic in topics}
        alternatives = "|".join(map(re.escape, sorted(topic_by_spelling, key=len, reverse=True)))
        field_patterns = _FIELD_PATTERNS | {"name": f"(?P<name>{alternatives})"}
        for template in templates:
            pattern = "".join(
                re.escape(literal) + field_patterns.get(field or "", "")
                for literal, field, *_ in string.Formatter().parse(template)
            )
            compiled = re.compile(f"{pattern}(?: |$)")
            matchers.append(_TemplateMatcher(kind, compiled, topic_by_spelling))
    return matchers


def _make_fact(kind: str, topic: str, fields: dict[str, str], segment_seconds: float) -> Fact:
    start = fields.get("start")
    end = fields.get("end", start)
    return Fact(
        kind,
        topic,
        float(fields.get("value", "nan")),
        _parse_time(start, segment_seconds),
        _parse_time(end, segment_seconds),
    )


def _parse_time(text: str | None, segment_seconds: float) -> float:
    """Return the offset in seconds that `text` states, or NaN if it is None."""
    if text is None:
        return math.nan
    major, minor, *day = map(float, re.findall("[0-9]+", text))
    day_offset = SECONDS_PER_DAY * (day[0] - 1) if day else 0
    return (60 * major + minor) * get_time_resolution(segment_seconds) + day_offset


def verify_claims(
    caption: ParsedCaption,
    values: Float[np.ndarray, "C L"],
    channels: Sequence[str],
    segment_seconds: float,
    events: Sequence[Event] = (),
) -> list[VerifiedClaim]:
    """Compare the claims of a caption with the facts of a segment.

    An event exists if a logged one has its label. A trend exists if a true one overlaps half of
    their union, and a peak if a true one is within 1.5 bins.

    Args:
        caption: The claims.
        values: The segment, in physical units, with NaN for missing samples.
        channels: The name of each channel of `values`.
        segment_seconds: The duration of the segment.
        events: The logged events of the segment.

    Returns:
        A `value` entry for each statistic, whose true value is NaN if the channel is missing, and
        an `exists` entry for each other claim. An event that exists and is stated with times also
        has `start_s` and `end_s` entries, from the nearest logged event.
    """
    true_facts = [
        *extract_statistical_facts(values[None], channels)[0],
        *extract_structural_facts(values[None], channels, segment_seconds, all_trends=True)[0],
        *(Fact("event", label, math.nan, start_s, end_s) for label, start_s, end_s in events),
    ]
    peak_tolerance_s = _PEAK_TOLERANCE_BINS * segment_seconds / min(MAX_BINS, values.shape[-1])
    verified = []
    for index, claim in enumerate(caption.facts):
        matches = _find_matching_facts(claim, true_facts, peak_tolerance_s)
        verified += [
            VerifiedClaim(index, claim.kind, claim.topic, *comparison)
            for comparison in _compare_quantities(claim, matches)
        ]
    return verified


def _find_matching_facts(claim: Fact, facts: list[Fact], peak_tolerance_s: float) -> list[Fact]:
    """Return the `facts` of the kind and topic of `claim`, and for a trend or peak, its time."""
    name = format_name(claim.topic)
    matches = [
        fact for fact in facts if fact.kind == claim.kind and format_name(fact.topic) == name
    ]
    if claim.kind in STATISTIC_KINDS or claim.kind == "event":
        return matches
    if claim.kind in PEAK_KINDS:
        return [fact for fact in matches if _sum_time_errors(claim, fact) / 2 <= peak_tolerance_s]
    return [
        fact
        for fact in matches
        if _sum_time_errors(claim, fact) <= _compute_joint_duration(claim, fact) / 2
    ]


def _compare_quantities(claim: Fact, matches: list[Fact]) -> list[tuple[str, float, float]]:
    """Return (quantity, stated value, true value) for each quantity of `claim`."""
    if claim.kind in STATISTIC_KINDS:
        return [("value", claim.value, matches[0].value if matches else math.nan)]
    comparisons = [("exists", 1.0, float(bool(matches)))]
    if claim.kind == "event" and matches and not math.isnan(claim.start_s):
        nearest = min(matches, key=functools.partial(_sum_time_errors, claim))
        comparisons.append(("start_s", claim.start_s, nearest.start_s))
        comparisons.append(("end_s", claim.end_s, nearest.end_s))
    return comparisons


def _sum_time_errors(first: Fact, second: Fact) -> float:
    return abs(first.start_s - second.start_s) + abs(first.end_s - second.end_s)


def _compute_joint_duration(first: Fact, second: Fact) -> float:
    return max(first.end_s, second.end_s) - min(first.start_s, second.start_s)
