"""Simulated workouts. Their effects on the signals are plausible, but not fitted to any data."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.core.hashing import hash64

MINUTES_PER_DAY = 1440
_MAX_WORKOUTS_PER_DAY = 3
_MIN_WORKOUT_MINUTES = 20
_MAX_WORKOUT_MINUTES = 90
_REST_MINUTES = 30  # awake and without another workout, both before and after


class _WorkoutProfile(NamedTuple):
    steps_per_minute: float
    cardiac_load: float  # in units of the load at 90 steps per minute
    load_modulation: float  # relative amplitude of the load's variation between sets
    log_hrv_change: float  # beyond what heart rate explains
    skin_temperature_change: float


_PROFILES = {
    "walking": _WorkoutProfile(112, 0.8, 0.0, 0.0, -0.3),
    "running": _WorkoutProfile(162, 2.0, 0.05, -0.2, 0.9),
    "cycling": _WorkoutProfile(6, 1.5, 0.15, -0.1, -0.9),
    "swimming": _WorkoutProfile(1, 1.3, 0.1, 0.2, -3.0),
    "weightlifting": _WorkoutProfile(14, 0.9, 0.9, -0.4, 0.5),
    "yoga": _WorkoutProfile(2, 0.25, 0.1, 0.5, 0.8),
}


class Workout(NamedTuple):
    """A workout of the kind `label`. `start` and `end` are minutes from the recording's start."""

    label: str
    start: int
    end: int


class WorkoutEffects(NamedTuple):
    """The effects of workouts on each of N minutes. All are zero where `is_active` is false."""

    is_active: Bool[np.ndarray, " N"]
    steps: Int[np.ndarray, " N"]
    cardiac_load: Float[np.ndarray, " N"]
    log_hrv_change: Float[np.ndarray, " N"]
    skin_temperature_change: Float[np.ndarray, " N"]


def schedule_workouts(subject_id: str, is_asleep: Bool[np.ndarray, " N"]) -> list[Workout]:
    """Return 0 to 3 workouts a day for `subject_id`, none across midnight or while `is_asleep`."""
    rng = np.random.default_rng(hash64("workouts", subject_id))
    is_busy = is_asleep.copy()
    workouts = []
    for midnight in range(0, len(is_asleep), MINUTES_PER_DAY):
        for _ in range(rng.integers(_MAX_WORKOUTS_PER_DAY + 1)):
            duration = rng.integers(_MIN_WORKOUT_MINUTES, _MAX_WORKOUT_MINUTES + 1)
            label = rng.choice(list(_PROFILES))
            busy_before = np.r_[0, is_busy[midnight : midnight + MINUTES_PER_DAY].cumsum()]
            required = duration + 2 * _REST_MINUTES
            free_starts = np.flatnonzero(busy_before[required:] == busy_before[:-required])
            if len(free_starts):
                start = midnight + rng.choice(free_starts) + _REST_MINUTES
                is_busy[start : start + duration] = True
                workouts.append(Workout(str(label), int(start), int(start + duration)))
    return workouts


def simulate_effects(subject_id: str, workouts: list[Workout], minute_count: int) -> WorkoutEffects:
    """Return the effects of the `workouts` of `subject_id` on a recording of `minute_count`."""
    rng = np.random.default_rng(hash64("workout effects", subject_id))
    effects = WorkoutEffects(
        is_active=np.zeros(minute_count, bool),
        steps=np.zeros(minute_count, int),
        cardiac_load=np.zeros(minute_count),
        log_hrv_change=np.zeros(minute_count),
        skin_temperature_change=np.zeros(minute_count),
    )
    for label, start, end in workouts:
        profile = _PROFILES[label]
        set_cycle = np.sin(2 * np.pi * np.arange(end - start) / rng.uniform(5, 9))
        step_rate = profile.steps_per_minute * rng.lognormal(0, 0.07)
        effects.is_active[start:end] = True
        effects.steps[start:end] = rng.poisson(step_rate, end - start)
        mean_load = profile.cardiac_load * rng.lognormal(0, 0.15)
        effects.cardiac_load[start:end] = mean_load * (1 + profile.load_modulation * set_cycle)
        effects.log_hrv_change[start:end] = rng.normal(profile.log_hrv_change, 0.1)
        effects.skin_temperature_change[start:end] = rng.normal(
            profile.skin_temperature_change, 0.3
        )
    return effects
