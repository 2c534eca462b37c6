"""Simulated minute-level recordings, labeled with the traits that generate them.

The order of random draws determines the dataset's fingerprint.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Bool, Float

from wfm_jax.core.hashing import hash64
from wfm_jax.data.simulation.workouts import (
    MINUTES_PER_DAY,
    WorkoutEffects,
    schedule_workouts,
    simulate_effects,
)
from wfm_jax.readers.intervals import SECONDS_PER_DAY, find_true_runs
from wfm_jax.readers.recording import Channel, Recording

_CHANNEL_UNITS = {"heart_rate": "bpm", "steps": "", "hrv": "ms", "skin_temperature": "c"}
_START_DATE = np.datetime64("2024-01-01", "us")
_MIN_SLEEP_MINUTES = 30
_MIN_SEGMENT_COUNT = 3


def simulate_traits(subject_count: int, seed: int) -> pd.DataFrame:
    """Return the traits of `subject_count` subjects, indexed by subject ID.

    A larger cohort with the same `seed` starts with the same subjects.
    """
    rows = {}
    for index in range(subject_count):
        rng = np.random.default_rng(hash64("traits", seed, index))
        age = rng.uniform(20, 80)
        is_female = rng.random() < 0.5
        fitness = 0.8 * rng.normal() - (age - 50) / 30
        bmi = 26 + 3.5 * rng.normal() - fitness
        rows[f"sim{seed}-{index:05d}"] = {
            "age": age,
            "sex": "female" if is_female else "male",
            "bmi": bmi,
            "fitness": fitness,
            "resting_heart_rate": 62 - 2 * fitness + 3 * is_female + 6 * rng.normal(),
            "chronotype": rng.normal() * 1.5 - (age - 50) / 40,  # hours later than average
            "sleep_hours": rng.normal(7.5, 0.7),
            "bout_minutes": float(np.exp(rng.uniform(np.log(3), np.log(40)))),
            "condition": float(rng.logistic() < (age - 60) / 15 + (bmi - 26) / 4),
            "group": "b" if rng.random() < 0.4 else "a",
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("subject")


def simulate_recordings(
    cohort: pd.DataFrame,
    day_count: int,
    channel_count: int,
    missing_fraction: float,
    group_bias: float = 0,
    activities: bool = False,
    start_date: np.datetime64 = _START_DATE,
) -> Iterator[Recording]:
    """Yield one recording for each subject.

    Args:
        cohort: The result of `simulate_traits`.
        day_count: Days in each recording.
        channel_count: Channels, from heart rate, steps, HRV and skin temperature. Any further
            ones are noisy linear mixtures of the latent causes of those.
        missing_fraction: Mean fraction of missing samples. It varies from day to day.
        group_bias: SD of a constant heart-rate offset for each subject in group b.
        activities: Whether subjects do the workouts that `simulate_events` lists. They always
            wear the device for them.
        start_date: Midnight of the first day.
    """
    extra_names = [f"sensor_{index}" for index in range(len(_CHANNEL_UNITS), channel_count)]
    names = [*_CHANNEL_UNITS, *extra_names][:channel_count]
    for subject_id, traits in zip(cohort.index, cohort.to_dict("records"), strict=True):
        rng = np.random.default_rng(hash64("signals", subject_id))
        rhythm, is_asleep = _simulate_circadian_rhythm(traits, day_count, rng)
        workouts = schedule_workouts(subject_id, is_asleep) if activities else []
        effects = simulate_effects(subject_id, workouts, len(is_asleep))
        values = _simulate_signals(traits, rhythm, is_asleep, effects, channel_count, rng)

        daily_gaps = [
            _simulate_gaps(channel_count, missing_fraction, rng) for _ in range(day_count)
        ]
        is_missing = np.concatenate(daily_gaps, 1)
        is_dead = is_missing.reshape(channel_count, day_count, MINUTES_PER_DAY).all(-1)
        is_missing &= ~effects.is_active | is_dead.repeat(MINUTES_PER_DAY, 1)

        values[0] += (traits["group"] == "b") * group_bias * rng.normal()
        values = np.where(is_missing, np.nan, values).astype(np.float32)
        channels = tuple(
            Channel(
                name, _CHANNEL_UNITS.get(name, ""), values[index, :], 1 / 60, summed=name == "steps"
            )
            for index, name in enumerate(names)
        )
        yield Recording(subject_id, "the simulator", channels, start_date)


def choose_date_range(segment_seconds: float) -> tuple[np.datetime64, int]:
    """Return a start date, and a day count that contains 3 full segments of `segment_seconds`.

    Segments are aligned to the Unix epoch, so a long one rarely starts on the default date.
    """
    seconds_to_boundary = -_START_DATE.astype(np.int64) / 1e6 % segment_seconds
    skipped_days, remaining_seconds = divmod(seconds_to_boundary, SECONDS_PER_DAY)
    required_seconds = remaining_seconds + _MIN_SEGMENT_COUNT * segment_seconds
    start_date = _START_DATE + np.timedelta64(int(skipped_days), "D")
    return start_date, int(np.ceil(required_seconds / SECONDS_PER_DAY))


def simulate_events(
    cohort: pd.DataFrame, day_count: int, start_date: np.datetime64 = _START_DATE
) -> pd.DataFrame:
    """Return the workouts and sleep of `simulate_recordings(activities=True)` as timed labels.

    `cohort`, `day_count` and `start_date` must be those of the recordings.
    """
    rows = []
    for subject_id, traits in zip(cohort.index, cohort.to_dict("records"), strict=True):
        rng = np.random.default_rng(hash64("signals", subject_id))
        _, is_asleep = _simulate_circadian_rhythm(traits, day_count, rng)
        for start, end in find_true_runs(is_asleep):
            if end - start >= _MIN_SLEEP_MINUTES:
                rows.append((subject_id, "sleep", start, end))
        rows += [(subject_id, *workout) for workout in schedule_workouts(subject_id, is_asleep)]
    events = pd.DataFrame(rows, columns=["subject", "value", "start", "end"])
    start_seconds = start_date.astype("M8[s]").astype(int)
    events[["start", "end"]] = 60.0 * events[["start", "end"]] + start_seconds
    return events.assign(name="activity", clock=0, dated=True)


def _smooth_exponentially(values: np.ndarray, time_constant_minutes: float) -> np.ndarray:
    decay = np.exp(-1 / time_constant_minutes)
    return scipy.signal.lfilter([1 - decay], [1, -decay], values)


def _sample_correlated_noise(
    rng: np.random.Generator, minute_count: int, correlation_minutes: float
) -> Float[np.ndarray, " N"]:
    """Return a stationary AR(1) process with unit variance."""
    decay = np.exp(-1 / correlation_minutes)
    innovations = rng.normal(size=minute_count)
    noise, _ = scipy.signal.lfilter(
        [np.sqrt(1 - decay**2)], [1, -decay], innovations, zi=[decay * rng.normal()]
    )
    return noise


def _sample_daily_offsets(
    rng: np.random.Generator, day_count: int, sd: float
) -> Float[np.ndarray, " N"]:
    return np.repeat(rng.normal(0, sd, day_count), MINUTES_PER_DAY)


def _simulate_circadian_rhythm(
    traits: dict, day_count: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, " N"], Bool[np.ndarray, " N"]]:
    """Return a daily cosine that peaks at 16:00, and a sleep mask centered on 03:30."""
    hours = np.arange(day_count * MINUTES_PER_DAY) / 60
    circadian_hours = hours - traits["chronotype"] - _sample_daily_offsets(rng, day_count, 0.4)
    rhythm = np.cos(2 * np.pi * (circadian_hours - 16) / 24)
    hours_from_midsleep = np.abs((circadian_hours - 3.5 + 12) % 24 - 12)
    half_sleep_hours = traits["sleep_hours"] / 2 + _sample_daily_offsets(rng, day_count, 0.3)
    return rhythm, hours_from_midsleep < half_sleep_hours


def _simulate_signals(
    traits: dict,
    rhythm: Float[np.ndarray, " N"],
    is_asleep: Bool[np.ndarray, " N"],
    effects: WorkoutEffects,
    channel_count: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "C N"]:
    minute_count = len(is_asleep)
    day_count = minute_count // MINUTES_PER_DAY
    fitness = traits["fitness"]

    drive = _sample_correlated_noise(rng, minute_count, traits["bout_minutes"]) + 0.3 * rhythm
    drive += _sample_daily_offsets(rng, day_count, 0.2)
    effort = np.clip(drive + 0.1 * fitness - 0.6, 0, None) * ~is_asleep
    steps = rng.poisson(90 * np.tanh(1.5 * effort) + 0.5 * ~is_asleep)
    steps = np.where(effects.is_active, effects.steps, steps)

    # With lower fitness, the same load raises heart rate more, and recovery is slower.
    load = np.where(effects.is_active, effects.cardiac_load, steps / 90)
    strain = _smooth_exponentially(load, 3 * np.exp(-0.3 * fitness)) * (40 - 7 * fitness)
    wakefulness = _smooth_exponentially(1.0 * ~is_asleep, 15)
    stress = _sample_correlated_noise(rng, minute_count, 90)
    arousal = 3 * rhythm + 10 * wakefulness + strain + 2.5 * stress
    arousal += _sample_daily_offsets(rng, day_count, 2)
    heart_rate = traits["resting_heart_rate"] + arousal
    heart_rate += (1.5 + traits["condition"]) * rng.normal(size=minute_count)

    log_hrv = 4.2 - (traits["age"] - 20) / 80 - arousal / 50
    log_hrv += _sample_daily_offsets(rng, day_count, 0.1)
    log_hrv += 0.12 * rng.normal(size=minute_count)
    hrv = np.exp(log_hrv) * np.exp(_smooth_exponentially(effects.log_hrv_change, 3))

    temperature = 33.5 + 0.5 * rng.normal() - 1.8 * wakefulness - 0.5 * rhythm
    temperature += _sample_daily_offsets(rng, day_count, 0.4)
    temperature_drift = _sample_correlated_noise(rng, minute_count, 45)
    temperature += 0.4 * temperature_drift + 0.05 * rng.normal(size=minute_count)
    temperature += _smooth_exponentially(effects.skin_temperature_change, 8)

    latents = np.stack([rhythm, wakefulness, steps / 40, strain / 15, stress])
    extra_count = max(0, channel_count - len(_CHANNEL_UNITS))
    mixing_matrix = np.random.default_rng(0).normal(size=(extra_count, len(latents)))
    extra_channels = mixing_matrix @ latents + 0.3 * rng.normal(size=(extra_count, minute_count))
    return np.concatenate([[heart_rate, steps, hrv, temperature], extra_channels])[:channel_count]


def _simulate_gaps(
    channel_count: int, missing_fraction: float, rng: np.random.Generator
) -> Bool[np.ndarray, "C L"]:
    """Return one day's missing mask: some dead channels, and two blocks of non-wear."""
    if not missing_fraction:
        return np.zeros((channel_count, MINUTES_PER_DAY), bool)
    day_fraction = rng.beta(6 * missing_fraction, 6 * (1 - missing_fraction))
    is_dead = rng.permutation(channel_count) < rng.binomial(channel_count - 1, day_fraction / 3)
    is_dead &= is_dead.mean() <= day_fraction
    non_wear_minutes = round(MINUTES_PER_DAY * (1 - (1 - day_fraction) / (1 - is_dead.mean())))
    first_block_end = rng.integers(non_wear_minutes + 1)
    minutes_between = rng.integers(MINUTES_PER_DAY - non_wear_minutes + 1)
    minutes = (np.arange(MINUTES_PER_DAY) + rng.integers(MINUTES_PER_DAY)) % MINUTES_PER_DAY
    in_second_block = minutes >= first_block_end + minutes_between
    in_second_block &= minutes < non_wear_minutes + minutes_between
    return is_dead[:, None] | (minutes < first_block_end) | in_second_block
