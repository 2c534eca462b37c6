import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wfm_jax.data.labels.events import Event
from wfm_jax.text.claims import parse_caption, verify_claims
from wfm_jax.text.facts import (
    TREND_KINDS,
    extract_event_facts,
    extract_facts,
    extract_structural_facts,
)

DAY_SECONDS = 86_400
BIN_SECONDS = 2400
SAMPLES_PER_BIN = 40


def detect_patterns(bin_means, all_trends=False):
    """Return (kind, start bin, end bin) for the trends and peaks of a day with `bin_means`."""
    values = np.repeat(bin_means, SAMPLES_PER_BIN)[None, None]
    facts = extract_structural_facts(values, ["hr"], DAY_SECONDS, all_trends)[0]
    return [(fact.kind, fact.start_s / BIN_SECONDS, fact.end_s / BIN_SECONDS) for fact in facts]


def detect_trends(bin_means, all_trends):
    patterns = detect_patterns(bin_means, all_trends)
    return {pattern for pattern in patterns if pattern[0] in TREND_KINDS}


@given(st.integers(0, 999), st.integers(1, 100))
def test_statistics_match_numpy_at_any_length(seed, length):
    rng = np.random.default_rng(seed)
    values = rng.normal(50, 9, (3, length))
    values[0, 1:][rng.random(length - 1) < 0.4] = np.nan
    values[1] = np.nan
    facts = extract_facts(values[None], "abc", DAY_SECONDS, [[]])[0]
    statistics = (np.nanmean, np.nanmax, np.nanmin, np.nanstd)
    expected = [statistic(values[channel]) for channel in (0, 2) for statistic in statistics]
    assert [fact.value for fact in facts[:8]] == pytest.approx(expected)
    assert "b" not in {fact.topic for fact in facts}


@given(st.integers(0, 999))
def test_trends_match_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    bin_means = (rng.normal(size=36) * np.repeat(rng.choice([0.05, 1], 3), 12)).cumsum()
    bin_means[rng.integers(36)] = np.nan
    value_range = np.nanmax(bin_means) - np.nanmin(bin_means)
    expected = set()
    for width, min_slope in ((6, 1.5 / 40), (8, 1.3 / 40), (12, 1.0 / 40)):
        for start in range(0, 37 - width, width // 2):
            window = bin_means[start : start + width] / value_range
            if np.isnan(window).any():
                continue
            slope = np.polyfit(range(width), window, 1)[0]
            change = window[-1] - window[0]
            rules = {
                "rising": slope > min_slope and change > 0.2,
                "falling": slope < -min_slope and change < -0.2,
                "stable": abs(slope) < 0.01 and np.ptp(window) < 0.1,
            }
            expected |= {(kind, start, start + width) for kind, is_met in rules.items() if is_met}
    assert detect_trends(bin_means, all_trends=True) == expected
    selected = detect_trends(bin_means, all_trends=False)
    assert selected <= expected
    assert bool(expected) <= len(selected) <= 3


def test_synthetic_patterns_are_detected_except_across_a_gap():
    ramp = np.r_[np.zeros(12), np.linspace(0, 1, 12), np.ones(12)]
    assert detect_patterns(ramp) == [("rising", 12, 24), ("stable", 0, 12), ("stable", 24, 36)]
    assert detect_patterns(-ramp)[0] == ("falling", 12, 24)
    ramp[12:24] = np.nan
    assert {kind for kind, *_ in detect_patterns(ramp, all_trends=True)} == {"stable"}
    assert {kind for kind, *_ in detect_patterns(np.full(36, 0.1))} == {"stable"}

    impulse = 1.0 * (np.arange(36) == 20)
    assert ("spike", 20.5, 20.5) in detect_patterns(impulse)
    assert ("drop", 20.5, 20.5) in detect_patterns(-impulse)
    impulse[21] = np.nan
    assert ("spike", 20.5, 20.5) not in detect_patterns(impulse)


def test_longest_events_are_kept():
    facts = extract_event_facts([Event("run", 0, end_s) for end_s in range(15)])
    assert [fact.end_s for fact in facts] == list(range(14, 4, -1))


def test_claims_are_paired_with_their_true_values():
    bin_means = np.r_[np.zeros(12), np.linspace(0, 8, 12), np.full(12, 8)]
    values = np.repeat(bin_means, SAMPLES_PER_BIN)[None]
    text = (
        "hr averaged 5 bpm. hr rose from 08:00 to 16:00. hr fell from 08:00 to 16:00. so it goes. "
        "hr spiked at 03:00. run from 07:00 to 08:00. a day with yoga. hr averaged"
    )
    parsed = parse_caption(text, ["hr"], ["Run", "yoga"])
    assert parsed.unparsed_count == 2
    events = [Event("Run", 0, 600), Event("Run", 25_000, 29_000)]
    claims = verify_claims(parsed, values, ["hr"], DAY_SECONDS, events)
    assert [
        (claim.kind, claim.quantity, claim.stated_value, claim.true_value) for claim in claims
    ] == [
        ("mean", "value", 5, pytest.approx(4)),
        ("rising", "exists", 1, 1),
        ("falling", "exists", 1, 0),
        ("spike", "exists", 1, 0),
        ("event", "exists", 1, 1),
        ("event", "start_s", 25_200, 25_000),
        ("event", "end_s", 28_800, 29_000),
        ("event", "exists", 1, 0),
    ]
