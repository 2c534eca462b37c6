"""Signal names and values that EDF and WFDB have in common."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.readers.helpers import (
    get_channels,
    list_channel_names,
    place_on_time_axis,
    read_with,
    sum_lost_counts,
)
from wfm_jax.core.errors import InputError
from wfm_jax.readers.clinical import edf, wfdb_records
from wfm_jax.readers.clinical.signal_headers import name_signals


@given(st.lists(st.sampled_from(["a", "A", "a_2", "", None, "signal_1", "x"]), max_size=8))
def test_signal_names_are_distinct(labels):
    signals = name_signals(labels, [""] * len(labels))
    assert len({signal.name.casefold() for signal in signals} - {""}) == len(labels)


def test_a_single_accelerometer_comes_first_and_is_in_g():
    signals = name_signals(["ECG", "Acc Z", "Acc X", "Acc Y"], ["mV", "mg", "mg", "mg"])
    positions_and_names = [(signal.position, signal.name) for signal in signals]
    assert positions_and_names == [(2, "x"), (3, "y"), (1, "z"), (0, "ECG")]
    assert signals[0].make_channel(np.array([500.0]), rate_hz=1, offset_s=0).values == [0.5]


def assert_matches_summary(recordings, signal, sample_range):
    channel = get_channels(recordings, signal["name"])[0]
    assert channel.unit == signal["units"]
    assert channel.rate_hz == pytest.approx(signal["fs"])
    values = place_on_time_axis(recordings, signal["name"])[sample_range]
    assert len(values) == signal["n"]
    assert np.isnan(values).sum() == signal["n_nan"]
    statistics = [signal[key] for key in ("last", "nanmean", "nanmin", "nanmax")]
    expected = np.array([*signal["first5"], *statistics], float)
    actual = [*values[:5], values[-1], np.nanmean(values), np.nanmin(values), np.nanmax(values)]
    np.testing.assert_allclose(actual, expected, atol=1e-7 * np.nanmax(np.abs(values)))


def test_real_files_match_their_summaries(public_data_directory):
    directory = public_data_directory / "wfdb_edf_files"
    summaries = json.loads((directory / "expected_summary.json").read_text())
    for file_name, summary in summaries.items():
        if file_name == "made_with":
            continue
        reader = wfdb_records if file_name.endswith(".hea") else edf
        if not summary["signals"]:
            with pytest.raises(InputError, match="annotations only"):
                read_with(reader, directory / file_name)
            continue
        recordings = read_with(reader, directory / file_name)
        assert bool(sum_lost_counts(recordings)) == ("p000878-" in file_name), file_name
        assert list_channel_names(recordings) == [signal["name"] for signal in summary["signals"]]
        if "start" in summary:
            assert recordings[0].start == np.datetime64(summary["start"])
        read_arguments = summary.get("read_args", {})
        sample_range = slice(read_arguments.get("sampfrom"), read_arguments.get("sampto"))
        for signal in summary["signals"]:
            assert_matches_summary(recordings, signal, sample_range)
