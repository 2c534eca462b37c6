"""Selection of a simulator for a preprocessing, and writing of its output as a dataset."""

import math

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError
from wfm_jax.core.locking import check_output_directory
from wfm_jax.core.logging import make_progress_bar
from wfm_jax.core.paths import Path, write_atomic
from wfm_jax.core.table_io import format_csv
from wfm_jax.data import risk_simulator
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.ingest.dataset_writer import write_dataset
from wfm_jax.data.simulation import minute_simulator, waveform_simulator
from wfm_jax.signals.preprocessing import Preprocessing

_MIN_RISK_SEGMENT_SECONDS = 120


def simulate_dataset(
    preprocessing: Preprocessing,
    output_directory: Path,
    *,
    subject_count: int,
    seed: int,
    day_count: int | None,
    channel_count: int | None,
    segment_count: int | None,
    missing_fraction: float | None,
    group_bias: float,
    activities: bool,
) -> Dataset:
    """Simulate a dataset and return it. None selects a default that `wfm_jax.simulate` documents.

    Args:
        preprocessing: Settings that define the segments, and select the simulator.
        output_directory: New or empty directory.
        subject_count: Number of subjects.
        seed: Seed of the subjects.
        day_count: Days recorded for each subject.
        channel_count: Number of channels.
        segment_count: Segments for each subject, for waveforms only.
        missing_fraction: Mean fraction of missing samples.
        group_bias: Size of a sensor error in one group of subjects.
        activities: Whether to add workouts and events, for minute-level data only.

    Raises:
        InputError: If a value is out of range, or does not apply to the selected simulator.
    """
    is_waveform = preprocessing.is_waveform
    is_risk_cohort = (
        preprocessing.signal == "acceleration"
        and preprocessing.seconds >= _MIN_RISK_SEGMENT_SECONDS
    )
    if segment_count is not None and not is_waveform:
        raise InputError(
            f"--segments applies only to waveforms, but segments.rate_hz is "
            f"{preprocessing.rate_hz:g}. Pass --days instead."
        )
    if activities and is_waveform:
        raise InputError(
            f"--activities applies only to grids of 1 Hz or less, but segments.rate_hz is "
            f"{preprocessing.rate_hz:g}. Omit it."
        )
    start_date, min_day_count = minute_simulator.choose_date_range(preprocessing.seconds)
    if day_count is None:
        day_count = 3 if is_waveform else max(7, min_day_count)
    if channel_count is None:
        channel_count = 1 if is_waveform else 4
    if missing_fraction is None:
        missing_fraction = 0 if is_waveform else 0.3
    if segment_count is None:
        segment_count = 9 if is_risk_cohort else 12
    if is_risk_cohort and (missing_fraction or group_bias):
        raise InputError(
            f"--missing and --group-bias must be 0 for acceleration in segments of "
            f"{_MIN_RISK_SEGMENT_SECONDS} s or more, got {missing_fraction:g} and {group_bias:g}."
        )
    check_range("--subjects", subject_count, 1, 10**7)
    check_range("--days", day_count, 1, 3650)
    check_range("--channels", channel_count, 1, 256)
    check_range("--missing", missing_fraction, 0, 0.99)
    check_range("--segments", segment_count, 1, 10_000)
    check_output_directory(output_directory)

    if is_risk_cohort:
        traits = risk_simulator.simulate_traits(subject_count, seed)
        recording_count = subject_count * segment_count
        recordings = risk_simulator.simulate_recordings(
            traits, preprocessing, day_count, math.ceil(segment_count / day_count)
        )
    elif is_waveform:
        check_range("--group-bias", group_bias, 0)
        traits = waveform_simulator.simulate_traits(subject_count, seed)
        names = waveform_simulator.get_channel_names(preprocessing.signal, channel_count)
        recording_count = subject_count * min(day_count, segment_count)
        recordings = waveform_simulator.simulate_recordings(
            traits, preprocessing, names, segment_count, day_count, missing_fraction, group_bias
        )
    else:
        traits = minute_simulator.simulate_traits(subject_count, seed)
        recording_count = subject_count
        recordings = minute_simulator.simulate_recordings(
            traits, day_count, channel_count, missing_fraction, group_bias, activities, start_date
        )
    events = minute_simulator.simulate_events(traits, day_count, start_date) if activities else None
    write_dataset(
        make_progress_bar(recordings, total=recording_count),
        preprocessing,
        output_directory,
        labels=traits,
        simulated=True,
        events=events,
    )
    if is_risk_cohort:
        outcomes = risk_simulator.simulate_outcomes(traits, seed)
        write_atomic(output_directory / "outcomes.csv", format_csv(outcomes))
    return Dataset(output_directory)
