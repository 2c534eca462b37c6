"""The `segments` section of a recipe, which is stored with each dataset, run and export."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error

SIGNAL_TRANSFORM_KEYS = ("low_hz", "high_hz", "filter", "smooth_seconds", "standardise")
"""The keys, besides those of the grid, in which a model and its data must agree."""
SECOND_NS = 10**9
"""Times are integer nanoseconds, so that no bin depends on floating-point rounding."""

_CHOICES = {
    "signal": ("", "ppg", "ecg", "acceleration"),
    "filter": ("butterworth", "chebyshev"),
    "short": ("mask", "drop", "pad"),
    "measures": ("", "morphology", "pulse", "motion"),
}
_MAX_WINDOW_SAMPLES = 2**24
_MAX_WINDOW_SECONDS = 366 * 86_400
_MIN_MEASURES_RATE_HZ = 20
_RATE_SNAP_TOLERANCE = 3e-3
_MAX_WAVEFORM_UPSAMPLING = 8
_MAX_BINNED_UPSAMPLING = 1.5


@dataclass(frozen=True)
class Preprocessing:
    """How recordings become fixed-length segments. Invalid values raise InputError.

    Attributes:
        rate_hz: Sample rate of the grid. A window must have an integer number of samples, at most
            2^24.
        seconds: Duration of a window, from 1 ms to 366 days.
        min_seconds: A window is kept if some channel is observed for at least this long.
        signal: The signal type: `ppg`, `ecg`, `acceleration`, or empty for all channels. Unless
            `--channels` is passed, ingest selects the first channel whose name matches the type.
        low_hz: Lower edge of the band-pass filter, or 0 for none. It is from 0.01 Hz to 90% of the
            upper edge.
        high_hz: Upper edge of the band-pass filter, or 0 for none. It is at most half of `rate_hz`.
            Both edges require a `rate_hz` above 1.
        filter: The zero-phase band-pass filter, which is applied at the native sample rate:
            `butterworth` (order 4), or `chebyshev` for PaPaGei's type II filter, whose edges are
            those of its stop band.
        smooth_seconds: Width of PaPaGei's moving average, from 0 to 1. It applies only to signals
            sampled at 75 Hz or more.
        standardise: Whether to z-score each window, for signals whose scale depends on the device.
        max_flat: With `standardise`, the largest fraction of a window that may be flat, or 0 for no
            limit. A flatter window is rejected.
        short: How to handle an incomplete window. `mask` marks the remainder as missing, `drop`
            discards the window, and `pad` centers it between zeros, after the quality checks.
        measures: Targets to precompute for each window, or empty for none. `morphology` computes
            PaPaGei's sVRI, IPA and SQI, for windows without gaps. `pulse` adds 58 measures of rate,
            rhythm and pulse shape. `motion` computes features of acceleration. Each requires a
            `rate_hz` of at least 20.
        as_recorded: Whether to leave raw acceleration uncalibrated and keep its non-wear.
    """

    rate_hz: float
    seconds: float
    min_seconds: float
    signal: str = ""
    low_hz: float = 0.0
    high_hz: float = 0.0
    filter: str = "butterworth"
    smooth_seconds: float = 0.0
    standardise: bool = False
    max_flat: float = 0.0
    short: str = "mask"
    measures: str = ""
    as_recorded: bool = False

    def __post_init__(self) -> None:
        self._check_grid()
        for key, choices in _CHOICES.items():
            value = getattr(self, key)
            if value not in choices:
                raise make_unknown_name_error(f"segments.{key}", value, filter(None, choices))
        self._check_measures()
        check_range("segments.max_flat", self.max_flat, 0, 1)
        self._check_filters()

    def _check_grid(self) -> None:
        exact_count = self.rate_hz * self.seconds
        if (
            not 1 <= self.samples <= _MAX_WINDOW_SAMPLES
            or abs(exact_count - self.samples) > 1e-3 * exact_count**0.5
        ):
            raise InputError(
                "segments.seconds x segments.rate_hz must be an integer sample count from 1 to "
                f"2^24, got {exact_count:g}. Write the rate as a fraction, such as 1/60."
            )
        check_range("segments.seconds", self.seconds, 1e-3, _MAX_WINDOW_SECONDS)
        check_range("segments.min_seconds", self.min_seconds, 0, self.seconds)

    def _check_measures(self) -> None:
        is_motion = self.measures == "motion"
        has_required_signal = is_motion == (self.signal == "acceleration")
        if self.measures and (self.rate_hz < _MIN_MEASURES_RATE_HZ or not has_required_signal):
            required_signal = "acceleration" if is_motion else "PPG or ECG"
            raise InputError(
                f"segments.measures={self.measures} needs {required_signal} at "
                f"{_MIN_MEASURES_RATE_HZ} Hz or more, got segments.signal='{self.signal}' and "
                f"segments.rate_hz={self.rate_hz:g}."
            )

    def _check_filters(self) -> None:
        if self.filter == "chebyshev" and not (self.low_hz and self.high_hz):
            raise InputError(
                "segments.filter=chebyshev needs segments.low_hz and segments.high_hz above 0, "
                f"got {self.low_hz:g} and {self.high_hz:g}."
            )
        check_range("segments.smooth_seconds", self.smooth_seconds, 0, 1)
        max_edge_hz = self.rate_hz / 2 if self.is_waveform else 0
        check_range("segments.high_hz", self.high_hz, 0, max_edge_hz)
        if self.low_hz:
            check_range("segments.low_hz", self.low_hz, 0.01, 0.9 * (self.high_hz or max_edge_hz))

    @property
    def samples(self) -> int:
        """Number of samples in a window."""
        return round(self.rate_hz * self.seconds)

    @property
    def window_ns(self) -> int:
        """Duration of a window in nanoseconds, rounded to a microsecond."""
        return round(self.seconds * 1e6) * 1000

    @property
    def step_ns(self) -> float:
        """Nanoseconds between grid points."""
        return self.window_ns / self.samples

    @property
    def is_waveform(self) -> bool:
        """Whether the grid is above 1 Hz, where samples are interpolated instead of binned."""
        return self.rate_hz > 1

    def has_enough_samples(self, observed: Bool[np.ndarray, "W C L"]) -> Bool[np.ndarray, " W"]:
        """Return which windows have some channel `observed` for at least `min_seconds`."""
        return observed.any(1).sum(1) >= max(1, self.min_seconds * self.rate_hz - 1e-6)

    def snap_sample_rate(self, stated_hz: float) -> float:
        """Return the grid's rate if `stated_hz` is below 1 and within 0.3% of it, else `stated_hz`.

        `--rate 0.0167` means 1/60. Taken literally, it would drift by minutes a day.
        """
        grid_hz = self.samples / self.seconds
        is_rounded = stated_hz < 1 and abs(stated_hz / grid_hz - 1) < _RATE_SNAP_TOLERANCE
        return grid_hz if is_rounded else stated_hz

    def check_sample_rate(self, rate_hz: float) -> None:
        """Raise InputError if data at `rate_hz` are too slow for the grid. 0 means unknown."""
        max_upsampling = _MAX_WAVEFORM_UPSAMPLING if self.is_waveform else _MAX_BINNED_UPSAMPLING
        if 0 < rate_hz < self.rate_hz / max_upsampling:
            raise InputError(
                f"The data have a sample every {1 / rate_hz:g} s, but segments.rate_hz requires "
                f"one every {1 / self.rate_hz:g} s. Train on a dataset ingested with --set "
                f"segments.rate_hz=1/{1 / rate_hz:g}, or pass --time-unit if the timestamps were "
                "misread."
            )
