"""Simulated PPG, ECG and wrist acceleration that share one sequence of beats, with known labels.

The order of random draws determines the dataset's fingerprint.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from wfm_jax.core.hashing import hash64
from wfm_jax.data.simulation import minute_simulator
from wfm_jax.readers.recording import AXES, Channel, Recording
from wfm_jax.signals.preprocessing import Preprocessing

_START_TIME = np.datetime64("2024-01-01T12:00", "us")
_MIN_ECG_RATE_HZ = 100  # At a lower rate, the QRS complex would alias.
_PADDING_SECONDS = 2  # of beats on each side of a recording, whose waves extend into it

type _Wave = tuple[float, float, float]
"""A Gaussian's height, its delay after the R peak in seconds, and its SD in seconds."""


class _Physiology(NamedTuple):
    """The latent state that all sensors of one recording observe."""

    rate_hz: float
    times: Float[np.ndarray, " N"]
    beat_times: Float[np.ndarray, " K"]
    beat_intervals: Float[np.ndarray, " K"]  # before each beat
    respiration: Float[np.ndarray, " N"]
    motion: Float[np.ndarray, "3 N"]
    gravity: Float[np.ndarray, " 3"]


def simulate_traits(subject_count: int, seed: int) -> pd.DataFrame:
    """Return cardiovascular traits for the subjects of `minute_simulator.simulate_traits`.

    `subject_count` and `seed` are passed to it. Its group b is the group `dark` here.
    """
    cohort = minute_simulator.simulate_traits(subject_count, seed)
    rows = [
        _simulate_subject_traits(subject_id, traits)
        for subject_id, traits in cohort.to_dict("index").items()
    ]
    return cohort[["age", "sex", "bmi", "fitness"]].join(pd.DataFrame(rows, cohort.index))


def get_channel_names(signal: str, channel_count: int) -> list[str]:
    """Return the names of `channel_count` channels of `signal`. Acceleration always has three.

    An empty `signal` gives PPG and ECG, and with five channels or more also acceleration.
    """
    if signal == "acceleration":
        return list(AXES)
    if signal:
        return _number_channels(signal, channel_count)
    other_names = ["ecg", *AXES] if channel_count >= 5 else ["ecg"]
    return [*_number_channels("ppg", channel_count - len(other_names)), *other_names]


def simulate_recordings(
    cohort: pd.DataFrame,
    preprocessing: Preprocessing,
    channel_names: Sequence[str],
    segment_count: int = 12,
    day_count: int = 3,
    missing_fraction: float = 0,
    group_bias: float = 0,
) -> Iterator[Recording]:
    """Yield one recording for each subject and day.

    Args:
        cohort: The result of `simulate_traits`.
        preprocessing: Settings that give the sample rate and the duration of a segment.
        channel_names: Names as from `get_channel_names`.
        segment_count: Segments for each subject.
        day_count: Days over which they are divided.
        missing_fraction: Mean fraction of each segment that is missing, in one block.
        group_bias: Skin tones 4, 5 and 6 divide the PPG pulse, but not its noise, by
            1 + (0.6, 0.8, 1) x `group_bias`.
    """
    rate_hz = preprocessing.rate_hz
    if "ecg" in channel_names:
        rate_hz = max(rate_hz, _MIN_ECG_RATE_HZ)
    segments_by_day = np.array_split(np.arange(segment_count), min(day_count, segment_count))
    for subject_id, traits in cohort.to_dict("index").items():
        pigmentation = (traits["group"] == "dark") * (traits["skin_tone"] - 1) / 5
        attenuation = 1 + group_bias * pigmentation
        for day, segments in enumerate(segments_by_day):
            rng = np.random.default_rng(hash64("waveforms", subject_id, day))
            state = _simulate_physiology(
                traits, len(segments) * preprocessing.seconds, rate_hz, rng
            )
            is_missing = _simulate_gaps(state.times / preprocessing.seconds, missing_fraction, rng)
            channels = []
            for name in channel_names:
                # A sensor's characteristics are fixed for a subject, but its noise varies by day.
                sensor_rng = np.random.default_rng(hash64("sensor", subject_id, name))
                noise_rng = np.random.default_rng(hash64("noise", subject_id, name, day))
                if name in AXES:
                    unit = "g"
                    values = _simulate_acceleration(state, AXES.index(name), sensor_rng, noise_rng)
                elif name.startswith("ecg"):
                    unit = "mv"
                    values = _simulate_ecg(state, traits, sensor_rng, noise_rng)
                else:
                    unit = ""
                    values = _simulate_ppg(state, traits, attenuation, sensor_rng, noise_rng)
                values = np.where(is_missing, np.nan, values).astype(np.float32)
                channels.append(Channel(name, unit, values, rate_hz))
            start = _START_TIME + np.timedelta64(day, "D")
            yield Recording(str(subject_id), "the simulator", tuple(channels), start)


def _number_channels(name: str, count: int) -> list[str]:
    return [name, *(f"{name}_{number}" for number in range(2, count + 1))]


def _simulate_subject_traits(subject_id: object, traits: dict) -> dict:
    rng = np.random.default_rng(hash64("waveform traits", subject_id))
    age = traits["age"]
    is_dark = traits["group"] == "b"
    has_fibrillation = rng.logistic() < (age - 50) / 25 - 1.4
    heart_rate = traits["resting_heart_rate"] + 8 + 8 * has_fibrillation + 6 * rng.normal()
    sinus_hrv = np.exp(4.0 - (age - 20) / 60 + 0.3 * rng.normal())
    stiffness = (age - 50) / 22 + (traits["bmi"] - 26) / 20 + 0.55 * rng.normal()
    return {
        "heart_rate": heart_rate,
        "hrv": 0.28 * 60_000 / heart_rate if has_fibrillation else sinus_hrv,  # RMSSD in ms
        "rhythm": "af" if has_fibrillation else "sinus",
        "stiffness": stiffness,
        "systolic_pressure": 125 + 14 * stiffness + 6 * rng.normal(),
        # In a stiffer artery, the reflected wave is larger and arrives earlier.
        "reflection_amplitude": 0.2 + 0.5 * expit(stiffness + 0.4 * rng.normal()),
        "reflection_delay": 0.33 - 0.17 * expit(stiffness + 0.4 * rng.normal()),  # seconds
        "cadence": 108 + 4 * traits["fitness"] + 8 * rng.normal(),  # steps per minute
        "skin_tone": int(rng.integers(1, 4)) + 3 * is_dark,  # Fitzpatrick scale
        "group": "dark" if is_dark else "light",
    }


def _sample_smooth_noise(
    rng: np.random.Generator, times: np.ndarray, correlation_seconds: float
) -> np.ndarray:
    """Return noise of about unit variance at `times`, interpolated from smoothed knots."""
    white_noise = rng.normal(size=int(4 * times[-1] / correlation_seconds) + 18)
    knots = gaussian_filter1d(white_noise, 2)[8:-8]
    return 2.66 * np.interp(4 * times / correlation_seconds, np.arange(len(knots)), knots)


def _simulate_physiology(
    traits: dict, seconds: float, rate_hz: float, rng: np.random.Generator
) -> _Physiology:
    mean_interval = 60 / (traits["heart_rate"] * np.exp(0.05 * rng.normal()))
    respiration_hz = rng.uniform(0.2, 0.3)
    respiration_phase = rng.uniform(0, 2 * np.pi)

    def compute_respiration(times: np.ndarray) -> np.ndarray:
        return np.sin(2 * np.pi * respiration_hz * times + respiration_phase)

    beat_count = int(1.3 * (seconds + 2 * _PADDING_SECONDS) / mean_interval) + 8
    regular_times = mean_interval * np.arange(beat_count)
    deviations = rng.normal(size=beat_count)
    if traits["rhythm"] == "sinus":
        deviations = 0.3 * deviations + compute_respiration(regular_times - _PADDING_SECONDS)
        deviations += 0.7 * _sample_smooth_noise(rng, regular_times, 5)
    rmssd = np.sqrt(np.mean(np.diff(deviations) ** 2))
    deviations *= traits["hrv"] / 1000 / rmssd
    intervals = np.maximum(mean_interval + deviations, 0.3)
    beat_times = np.cumsum(intervals) - _PADDING_SECONDS - mean_interval * rng.random()

    times = np.arange(round(seconds * rate_hz)) / rate_hz
    gravity, swing_direction = rng.normal(size=(2, 3))
    gravity /= np.linalg.norm(gravity)
    effort = np.clip(_sample_smooth_noise(rng, times, 6) + 0.15 * traits["fitness"] - 0.7, 0, 1)
    stride_phase = np.pi * traits["cadence"] / 60 * times + rng.uniform(0, 2 * np.pi)
    walking = 0.25 * np.outer(gravity, np.sin(2 * stride_phase))
    walking += 0.1 * np.outer(swing_direction, np.sin(stride_phase))
    fidgeting = 0.06 * np.stack([_sample_smooth_noise(rng, times, 0.15) for _ in AXES])
    motion = effort * (walking + fidgeting)
    return _Physiology(
        rate_hz, times, beat_times, intervals, compute_respiration(times), motion, gravity
    )


def _render_beats(
    state: _Physiology, waves: Sequence[_Wave], amplitudes: np.ndarray | float = 1
) -> Float[np.ndarray, " N"]:
    """Return the sum of `waves` at every beat, scaled by that beat's entry of `amplitudes`."""
    first_lag = min(delay - 4 * sd for _, delay, sd in waves)
    last_lag = max(delay + 4 * sd for _, delay, sd in waves)
    starts = np.ceil((state.beat_times + first_lag) * state.rate_hz).astype(int)
    sample_indices = starts[:, None] + np.arange(int((last_lag - first_lag) * state.rate_hz) + 1)
    lags = sample_indices / state.rate_hz - state.beat_times[:, None]
    shapes = sum(height * np.exp(-(((lags - delay) / sd) ** 2) / 2) for height, delay, sd in waves)
    values = shapes * np.reshape(amplitudes, (-1, 1))
    in_range = (sample_indices >= 0) & (sample_indices < len(state.times))
    return np.bincount(sample_indices[in_range], values[in_range], len(state.times))


def _simulate_ppg(
    state: _Physiology,
    traits: dict,
    attenuation: float,
    sensor_rng: np.random.Generator,
    noise_rng: np.random.Generator,
) -> Float[np.ndarray, " N"]:
    peak_delay = 0.32 - 0.02 * traits["stiffness"]
    systolic_wave = 1, peak_delay, sensor_rng.uniform(0.055, 0.07)
    reflected_wave = traits["reflection_amplitude"], peak_delay + traits["reflection_delay"], 0.09
    diastolic_wave = 0.2, peak_delay + 0.35, 0.18
    stroke_volumes = np.sqrt(state.beat_intervals / state.beat_intervals.mean())
    pulse = _render_beats(state, [systolic_wave, reflected_wave, diastolic_wave], stroke_volumes)
    pulse = pulse * (1 + 0.06 * state.respiration)
    wander = 0.08 * state.respiration + 0.15 * _sample_smooth_noise(noise_rng, state.times, 3)
    motion_artifact = 0.5 * sensor_rng.normal(size=3) @ state.motion
    noise = 0.035 * _sample_smooth_noise(noise_rng, state.times, 0.06)
    noise += 0.01 * noise_rng.normal(size=len(pulse))
    gain = sensor_rng.lognormal(0, 0.2)
    return gain * pulse / attenuation + wander + motion_artifact + noise


def _simulate_ecg(
    state: _Physiology,
    traits: dict,
    sensor_rng: np.random.Generator,
    noise_rng: np.random.Generator,
) -> Float[np.ndarray, " N"]:
    is_sinus = traits["rhythm"] == "sinus"
    p_wave = 0.14 * is_sinus, -0.15 - traits["age"] / 4000, 0.022
    qrs_waves = (-0.1, -0.03, 0.01), (1.1, 0, 0.012), (-0.22, 0.032, 0.011)
    t_wave = 0.3, 0.29 * np.sqrt(state.beat_intervals.mean()), 0.05  # Bazett's formula
    waves = np.array([p_wave, *qrs_waves, t_wave])
    waves *= sensor_rng.lognormal(0, (0.2, 0.04, 0.1), waves.shape)
    beats = _render_beats(state, waves.tolist()) * (1 + 0.05 * state.respiration)
    f_wave_phase = 12 * np.pi * state.times + _sample_smooth_noise(noise_rng, state.times, 0.4)
    f_waves = 0.03 * (not is_sinus) * np.sin(f_wave_phase)
    wander = 0.05 * state.respiration + 0.1 * _sample_smooth_noise(noise_rng, state.times, 3)
    motion_artifact = 0.15 * sensor_rng.normal(size=3) @ state.motion
    return beats + f_waves + wander + motion_artifact + 0.015 * noise_rng.normal(size=len(beats))


def _simulate_acceleration(
    state: _Physiology, axis: int, sensor_rng: np.random.Generator, noise_rng: np.random.Generator
) -> Float[np.ndarray, " N"]:
    recoil_waves = [(1, 0.2, 0.03), (-1, 0.28, 0.03)]  # the ballistocardiogram
    recoil = sensor_rng.uniform(0.01, 0.02) * _render_beats(state, recoil_waves)
    noise = noise_rng.normal(0, 0.003, len(recoil))
    return state.gravity[axis] + state.motion[axis] + recoil + noise


def _simulate_gaps(
    segment_times: Float[np.ndarray, " N"], missing_fraction: float, rng: np.random.Generator
) -> Bool[np.ndarray, " N"]:
    """Return a mask with one gap per segment. `segment_times` are in units of one segment."""
    if not missing_fraction:
        return np.zeros(len(segment_times), bool)
    segments = segment_times.astype(int)
    gap_fractions = rng.beta(3 * missing_fraction, 3 * (1 - missing_fraction), segments[-1] + 1)
    gap_phases = rng.random(len(gap_fractions))
    return (segment_times + gap_phases[segments]) % 1 < gap_fractions[segments]
