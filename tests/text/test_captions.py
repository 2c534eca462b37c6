import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wfm_jax
from wfm_jax.core.errors import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.text import captions
from wfm_jax.text.captions import Captioner
from wfm_jax.text.claims import parse_caption, verify_claims
from wfm_jax.text.facts import CAPTION_KINDS, PEAK_KINDS, Fact
from wfm_jax.text.templates import TEMPLATES, render_fact
from wfm_jax.text.vocabulary import END, PAD, START, TextTokenizer, build_vocabulary

NAMES = [
    "heart_rate",
    "PM2.5",
    "Dr. Visit",
    "sensor_4",
    "5k run",
    "跑步",
    "दौड़ना",
    "7",
    "{a}|(",
    "etc.",
]
UNITS = ["", "bpm", "°C", "m/s^2", "%", "1/min", "deg. c"]
TOKENIZER = TextTokenizer(build_vocabulary(NAMES, UNITS, NAMES))


@given(
    st.sampled_from(NAMES),
    st.sampled_from(UNITS),
    st.floats(-2000, 2000),
    st.lists(st.floats(0, 1), min_size=2, max_size=2),
    st.sampled_from([30, 7200, 86_400, 7 * 86_400]),
)
def test_every_template_round_trips_through_tokenization_and_parsing(
    name, unit, value, time_fractions, segment_seconds
):
    start_s, end_s = sorted(fraction * segment_seconds for fraction in time_fractions)
    templates = [(kind, template) for kind, group in TEMPLATES.items() for template in group]
    text = " ".join(
        render_fact(Fact(kind, name, value, start_s, end_s), template, unit, segment_seconds)
        for kind, template in templates
    )
    tokenized = TOKENIZER.encode([text], 3000)
    assert TOKENIZER.decode(tokenized.ids[0]) == text
    assert tokenized.sentence_index.max() == len(templates) - 1

    parsed = parse_caption(text, NAMES, NAMES, segment_seconds)
    assert parsed.unparsed_count == 0
    time_tolerance_s = 0.501 if segment_seconds == 30 else 30.01
    for (kind, template), fact in zip(templates, parsed.facts, strict=True):
        assert (fact.kind, fact.topic) == (kind, name)
        if "{value}" in template:
            assert abs(fact.value - value) <= (0.0501 if abs(value) < 100 else 0.5)
        if "{start}" in template:
            expected = (start_s, start_s if kind in PEAK_KINDS else end_s)
            assert (fact.start_s, fact.end_s) == pytest.approx(expected, abs=time_tolerance_s)


@given(st.text(max_size=12))
def test_any_label_round_trips_through_tokenization(label):
    tokenizer = TextTokenizer(build_vocabulary([], [], [label]))
    text = render_fact(Fact("event", label), "a day with {name}.")
    assert tokenizer.find_unknown_words(text) == []
    assert tokenizer.decode(tokenizer.encode([text], 99).ids[0]) == text


def test_tokenizer_annotates_numbers_drops_unknown_words_and_truncates():
    text = "Zany sensor_4 was -2.5. 7 at 07:30. a day with 5k run."
    ids, sentence_index, numbers, is_time = (field[0] for field in TOKENIZER.encode([text], 20))
    assert TOKENIZER.find_unknown_words(text) == ["zany"]
    assert ids[[0, 16, 17]].tolist() == [START, END, PAD]
    assert sentence_index.tolist() == [-1] + [0] * 7 + [1] * 8 + [-1] * 4
    assert numbers[~np.isnan(numbers)].tolist() == [-2.5, -2.5, 7, 7.5, 7.5, 7.5, 7.5]
    assert np.flatnonzero(is_time).tolist() == [10, 11, 13, 14]
    truncated = pickle.loads(pickle.dumps(TOKENIZER)).encode([text, ""], 4).ids
    assert [TOKENIZER.decode(row) for row in truncated] == ["sensor 4 was", ""]


def test_decoded_sentences_are_complete_and_distinct():
    tokenizer = TextTokenizer(build_vocabulary(["hr"], [""], []))
    ids = tokenizer.encode(["hr sd: 4.5. hr sd: 4.5. mean hr was 7. hr rose"], 40).ids[0]
    assert tokenizer.decode_sentences(ids) == ["hr sd: 4.5.", "mean hr was 7."]


def test_captions_are_true_determined_by_their_keys_and_start_with_events(tmp_path, monkeypatch):
    wfm_jax.simulate("lsm2", 3, tmp_path / "data", days=4, activities=True)
    dataset = Dataset(tmp_path / "data")
    channels = dataset.channel_names
    indices = np.arange(len(dataset))
    random_keys = indices.astype(np.uint64)
    captioner = Captioner(dataset, [*channels, "absent"], CAPTION_KINDS, 8)
    texts = captioner.generate_captions(indices, random_keys)
    assert captioner.generate_captions(indices[::-2], random_keys[::-2]) == texts[::-2]
    assert not set(captioner.generate_captions(indices, random_keys + 1)) & set(texts)
    monkeypatch.setattr(captions, "_MAX_CACHED_FACTS", 0)
    uncached_captioner = Captioner(dataset, channels, CAPTION_KINDS, 8)
    assert uncached_captioner.generate_captions(indices, random_keys) == texts

    segments = zip(texts, dataset.read_segments(indices), dataset.get_events(indices), strict=True)
    for text, values, events in segments:
        parsed = parse_caption(text, channels, dataset.list_event_labels())
        assert len(parsed.facts) == 8
        first_topics = [fact.topic for fact in parsed.facts[: len(events)]]
        assert sorted(first_topics) == sorted(event.label for event in events)
        for claim in verify_claims(parsed, values, channels, 86_400, events):
            assert abs(claim.stated_value - claim.true_value) <= 0.5
    with pytest.raises(InputError, match="poetic"):
        Captioner(dataset, channels, ["poetic"], 8)
