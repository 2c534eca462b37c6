"""What the metrics need of one outcome, computed once for all sets of scores."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.data.outcomes.time_codes import compute_time_codes

_MAX_SAMPLE_CELLS = 1_000_000
_MAX_TIMES_PER_CENSORING = 10  # With rarer censoring, the default times follow the events too.
_FINE_MANTISSAS = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9)
_COARSE_MANTISSAS = (1, 2, 3, 5)
_MIDDLE_HORIZON_FRACTION = 0.5
_WASHOUT_FRACTIONS = (0.2, 0.43)


class CensoringCurve(NamedTuple):
    """The Kaplan-Meier probability of staying uncensored. At a tied time, events leave first.

    Attributes:
        times: The distinct censoring times, ascending.
        survival: 1, then the probability just after each of `times`.
    """

    times: np.ndarray
    survival: np.ndarray

    def evaluate_at(self, times: np.ndarray | float) -> np.ndarray:
        """Return the probability at `times`, including the censorings at those times."""
        times = np.asarray(times, self.times.dtype)
        return self.survival[np.searchsorted(self.times, times, "right")]

    def evaluate_before(self, times: np.ndarray) -> np.ndarray:
        """Return the probability just before `times`."""
        return self.survival[np.searchsorted(self.times, times)]


class OutcomeFollowUp:
    """The times and events of one outcome.

    Args:
        time: The time of each subject's event or censoring. NaN excludes the subject.
        event: Whether that time is an event.
        fold: The fold of each subject, with each fold's rows adjacent. Scores are compared only
            within a fold. By default there is one.

    Attributes:
        time: The times, as floats.
        included: Whether each subject has a time.
        event: Whether each subject is included and has the event.
        codes: The time code of each subject.
        cases: The indices of the subjects with the event.
        case_times: Their times.
        fold_slices: The rows of each fold.
    """

    def __init__(
        self,
        time: Float[np.ndarray, " N"],
        event: Bool[np.ndarray, " N"],
        fold: Int[np.ndarray, " N"] | None = None,
    ) -> None:
        self.time = time.astype(np.result_type(time.dtype, np.float32))
        self.included = ~np.isnan(self.time)
        self.event = event.astype(bool) & self.included
        self.codes = compute_time_codes(self.time, self.event)
        self.cases = np.flatnonzero(self.event)
        self.case_times = self.time[self.cases]
        boundaries = [] if fold is None else np.flatnonzero(fold[1:] != fold[:-1]) + 1
        self.fold_slices = [slice(*bounds) for bounds in pairwise([0, *boundaries, len(time)])]

    @cached_property
    def censoring_curve(self) -> CensoringCurve:
        """The censoring distribution of the included subjects, over all folds."""
        times, counts = np.unique(self.time[self.included & ~self.event], return_counts=True)
        later_cases = len(self.cases) - np.searchsorted(np.sort(self.case_times), times, "right")
        at_risk = counts.sum() - counts.cumsum() + counts + later_cases
        return CensoringCurve(times, np.r_[1, np.cumprod(1 - counts / at_risk)])

    def truncate_codes(self, horizon: float) -> Int[np.ndarray, " N"]:
        """Return the time codes as if all subjects had been censored just after `horizon`."""
        last_event_code = self.codes[self.cases[self.case_times <= horizon]].max(initial=-1)
        return np.minimum(self.codes, last_event_code + 1)


def compute_default_times(
    time: Float[np.ndarray, "N K"], event: Bool[np.ndarray, "N K"]
) -> tuple[list[float], list[float]]:
    """Return round horizons and washouts in the unit of `time`, or none if there is no follow-up.

    The last horizon is one that more than a quarter of the subjects without an `event` outlast.
    """
    stride = max(time.size // _MAX_SAMPLE_CELLS, 1)
    rows = np.argsort(np.nansum(time, 1))[::stride]  # A sample that row order does not change.
    time = time[rows]
    has_time = ~np.isnan(time)
    follow_up_times = time[has_time & ~event[rows].astype(bool)]
    if len(follow_up_times) < has_time.sum() / _MAX_TIMES_PER_CENSORING:
        follow_up_times = time[has_time]
    if not len(follow_up_times):
        return [], []
    upper_quartile = float(np.quantile(follow_up_times, 0.75))
    if not upper_quartile > 0:
        return [], []
    # Strictly below the quartile, so that subjects censored exactly there remain as controls.
    last = _round_down(upper_quartile * (1 - 1e-5), _FINE_MANTISSAS)
    middle = _round_down(last * _MIDDLE_HORIZON_FRACTION, _COARSE_MANTISSAS)
    washouts = {_round_down(last * fraction, _COARSE_MANTISSAS) for fraction in _WASHOUT_FRACTIONS}
    return [middle, last], sorted(washouts)


def _round_down(value: float, mantissas: tuple[float, ...]) -> float:
    """Return the largest of `mantissas` times a power of ten that does not exceed `value`."""
    power = 10 ** np.floor(np.log10(value))
    mantissa = max(candidate for candidate in mantissas if candidate <= value / power + 1e-9)
    return float(f"{power * mantissa:.3g}")
