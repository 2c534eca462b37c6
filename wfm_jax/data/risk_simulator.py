"""Simulated raw wrist acceleration and later disease, with three planted effects.

- `frailty` weakens movement, and raises the hazard of every outcome in `SHARED_RISK_OUTCOMES`.
- `tremor`, at 4 to 6 Hz and only at rest, raises the hazard of `TREMOR_OUTCOME` alone.
- `prodrome` marks the subjects who get `PRODROMAL_OUTCOME` within `PRODROME_YEARS`. They already
  walk slowly and sleep restlessly. Nothing else predicts that outcome, so a washout period takes
  its concordance to 0.5.

The order of random draws determines the dataset's fingerprint.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Float32

from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import hash64, hash_to_unit_interval
from wfm_jax.data.simulation import minute_simulator
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.readers.recording import AXES, Channel, Recording
from wfm_jax.signals.preprocessing import Preprocessing


class _Hazard(NamedTuple):
    """The yearly event rate of an average subject, and the log hazard ratio of each trait."""

    yearly_rate: float
    frailty: float
    age: float
    male: float
    tremor: float = 0


TREMOR_OUTCOME = "tremor_disease"
PRODROMAL_OUTCOME = "prodromal_disease"
RARE_OUTCOME = "rare_disease"
_DISEASE_HAZARDS = {
    f"disease_{index + 1:02d}": _Hazard(
        yearly_rate=0.011 + 0.0012 * index,
        frailty=0.7 + 0.1 * (index % 3),
        age=0.2 + 0.1 * (index % 4),
        male=0.3 * (-1) ** index,
    )
    for index in range(10)
}
_HAZARDS = {
    "death": _Hazard(0.008, frailty=0.9, age=0.6, male=0.4),
    **_DISEASE_HAZARDS,
    TREMOR_OUTCOME: _Hazard(0.006, frailty=0.5, age=0.3, male=0.2, tremor=2.8),
    RARE_OUTCOME: _Hazard(0.00015, frailty=0.5, age=0.3, male=0),
}
SHARED_RISK_OUTCOMES = tuple(name for name in _HAZARDS if name != RARE_OUTCOME)
PRODROME_YEARS = 2.0
RATE_HZ = 30.0
_REGIONS = ("north", "east", "south", "west")
_START_DATE = np.datetime64("2014-01-06", "us")
_BOUT_SECONDS = 10
_YEARS_AT_RISK_BEFORE_WEAR = 1.5


def simulate_traits(subject_count: int, seed: int) -> pd.DataFrame:
    """Return the traits of `subject_count` subjects drawn from `seed`, indexed by subject ID.

    Frailty, tremor and prodrome are independent of age and of each other.
    """
    cohort = minute_simulator.simulate_traits(subject_count, seed)[["age", "sex", "bmi"]]
    rows = [_simulate_subject_traits(subject_id, age) for subject_id, age in cohort["age"].items()]
    return cohort.join(pd.DataFrame(rows, cohort.index))


def simulate_recordings(
    cohort: pd.DataFrame, preprocessing: Preprocessing, day_count: int = 3, windows_per_day: int = 3
) -> Iterator[Recording]:
    """Yield one recording for each subject and window.

    Args:
        cohort: The result of `simulate_traits`.
        preprocessing: Settings that give the duration of a window.
        day_count: Days recorded for each subject.
        windows_per_day: Evenly spaced windows in a day. Three start at 04:00, 12:00 and 20:00.

    Raises:
        InputError: If a day cannot contain `windows_per_day` windows.
    """
    window_seconds = preprocessing.seconds
    if not 1 <= windows_per_day <= SECONDS_PER_DAY / window_seconds:
        raise InputError(
            f"A day contains 1 to {SECONDS_PER_DAY // window_seconds:.0f} windows of "
            f"{window_seconds:g} s, got {windows_per_day}."
        )
    spacing = SECONDS_PER_DAY / windows_per_day
    first_start = min(spacing / 2, spacing - window_seconds)
    starts = spacing * np.arange(day_count * windows_per_day) + first_start
    times = np.arange(round(window_seconds * RATE_HZ)) / RATE_HZ
    for subject_id, traits in cohort.to_dict("index").items():
        rng = np.random.default_rng(hash64("risk signals", subject_id))
        phases = _simulate_phases(traits, times, rng)
        for start_seconds in starts.tolist():
            effort = _simulate_effort(traits, start_seconds, times, rng)
            acceleration = _simulate_acceleration(traits, effort, phases, rng)
            channels = tuple(
                Channel(name, "g", values, RATE_HZ)
                for name, values in zip(AXES, acceleration, strict=True)
            )
            start = _START_DATE + np.timedelta64(round(start_seconds * 1e6), "us")
            yield Recording(str(subject_id), "the simulator", channels, start)


def simulate_outcomes(cohort: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return the table `subject, outcome, time, event` of `cohort`, drawn from `seed`.

    Times are in years, and are negative for prevalent cases.
    """

    def sample_uniform(*salt: str) -> Float[np.ndarray, " S"]:
        return hash_to_unit_interval(cohort.index, repr((seed, *salt)))

    def sample_exponential(rate: np.ndarray | float, *salt: str) -> Float[np.ndarray, " S"]:
        return -np.log1p(-sample_uniform(*salt)) / rate

    standardized_age = (cohort["age"] - 50) / 17
    centered_sex = (cohort["sex"] == "male") - 0.5
    covariates = np.column_stack(
        [cohort["frailty"], standardized_age, centered_sex, cohort["tremor"]]
    )
    onset_years = {}
    for name, (yearly_rate, *log_hazard_ratios) in _HAZARDS.items():
        hazard = yearly_rate * np.exp(covariates @ log_hazard_ratios)
        is_prevalent = sample_exponential(hazard, name, "prevalent") < _YEARS_AT_RISK_BEFORE_WEAR
        is_prevalent &= name != "death"
        onset_years[name] = np.where(
            is_prevalent, -sample_exponential(0.3, name), sample_exponential(hazard, name)
        )
    early_onset = PRODROME_YEARS * sample_uniform(PRODROMAL_OUTCOME)
    late_onset = PRODROME_YEARS + sample_exponential(0.015, PRODROMAL_OUTCOME)
    onset_years[PRODROMAL_OUTCOME] = np.where(cohort["prodrome"], early_onset, late_onset)

    study_end = 9 + 2 * sample_uniform("study ends")
    censoring = np.minimum(study_end, sample_exponential(0.01, "lost"))
    end = np.minimum(censoring, onset_years["death"])
    frames = [
        pd.DataFrame(
            {"outcome": name, "time": np.minimum(onset, end), "event": (onset <= end).astype(int)},
            cohort.index.rename("subject"),
        )
        for name, onset in onset_years.items()
    ]
    return pd.concat(frames).reset_index()


def _simulate_subject_traits(subject_id: object, age: float) -> dict:
    rng = np.random.default_rng(hash64("risk traits", subject_id))
    frailty = rng.normal()
    has_prodrome = rng.random() < 0.12
    return {
        "region": _REGIONS[rng.integers(len(_REGIONS))],
        "frailty": frailty,
        "tremor": float(rng.random() < 0.15),
        "prodrome": float(has_prodrome),
        "vigour": np.exp(-0.4 * frailty - (age - 50) / 200 + 0.08 * rng.normal()),
        "cadence": 112 - 36 * has_prodrome + 5 * rng.normal(),  # steps per minute
    }


def _simulate_phases(
    traits: dict, times: Float[np.ndarray, " L"], rng: np.random.Generator
) -> Float32[np.ndarray, "4 L"]:
    """Return the phases of steps, arm swing, tremor and respiration at `times`, in radians."""
    step_hz = traits["cadence"] / 60
    frequencies_hz = [step_hz, step_hz / 2, rng.uniform(4.2, 5.8), rng.uniform(0.2, 0.3)]
    return (2 * np.pi * (np.outer(frequencies_hz, times) % 1)).astype(np.float32)


def _simulate_effort(
    traits: dict, start_seconds: float, times: Float[np.ndarray, " L"], rng: np.random.Generator
) -> Float32[np.ndarray, " L"]:
    """Return the intensity of movement, from 0 at rest to 1 in a bout."""
    bout_starts = np.arange(0, times[-1] + _BOUT_SECONDS, _BOUT_SECONDS)
    is_awake = ((start_seconds + bout_starts) / 3600 - 7) % 24 < 16
    # Subjects also move during sleep, so that no night is classified as non-wear.
    probabilities = np.where(is_awake, 0.5, 0.04 + 0.3 * traits["prodrome"])
    is_moving = rng.random(len(bout_starts)) < probabilities
    effort = np.clip(5 * np.interp(times, bout_starts, is_moving) - 2, 0, 1)
    return effort.astype(np.float32)


def _simulate_acceleration(
    traits: dict,
    effort: Float32[np.ndarray, " L"],
    phases: Float32[np.ndarray, "4 L"],
    rng: np.random.Generator,
) -> Float32[np.ndarray, "3 L"]:
    directions = np.array([[0.3, -0.4, 0.85], [1, 0.3, 0], [0.3, 1, 0.3], [0.6, 0.6, 0.6]])
    directions += 0.15 * rng.normal(size=directions.shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    vigor = traits["vigour"] * rng.lognormal(0, 0.1)
    amplitudes = np.array([0.3 * vigor, 0.2 * vigor, 0.12 * traits["tremor"], 0.004])
    waves = np.sin(phases + rng.uniform(0, 2 * np.pi, (4, 1)).astype(np.float32))
    waves[:2] *= effort
    waves[2:] *= 1 - effort
    values = rng.standard_normal((3, len(effort)), np.float32)
    values *= 0.003 + np.float32(0.02 * vigor) * effort
    values += np.einsum("wa,wl->al", (amplitudes[:, None] * directions).astype(np.float32), waves)
    gravity = directions[0, :, None].astype(np.float32)  # Steps are along gravity.
    return values + gravity
