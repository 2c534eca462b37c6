"""The functional forms of the scaling laws.

A parameter vector `theta` holds exponents as they are, and every other coefficient as its
logarithm, which keeps it positive. In shapes, `P` counts coefficients, and `fits` counts parameter
vectors that are evaluated together.
"""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

Theta = Float[np.ndarray, "fits P"]
LogInputs = Float[np.ndarray, "runs axes"]

MAX_EXPONENT = 4.0
_MAX_LOG_COEFFICIENT = 200
_FINITE_DIFFERENCE_STEP = 1e-6
_INITIAL_EXPONENTS = (0.05, 0.15, 0.35, 0.7, 1.3)
_INITIAL_FLOORS = (0.1, 0.6, 0.9, 0.99)  # multiples of the lowest observed value
_INITIAL_CEILINGS = (1.01, 1.1, 1.5)  # multiples of the highest observed value


class ScalingLaw(ABC):
    """A parametric law that maps the logarithms of a run's axes to its loss or score.

    Attributes:
        coefficient_names: The name of each entry of `theta`. The first is the asymptote `E`.
        exponent_names: The coefficients that are exponents.
        sign: 1 if lower values are better, and -1 for a score that rises with scale.
    """

    coefficient_names: tuple[str, ...]
    exponent_names: tuple[str, ...]
    sign: int

    @abstractmethod
    def predict(self, theta: Theta, log_x: LogInputs) -> Float[np.ndarray, "fits runs"]:
        """Return the law's value for each row of `theta` at each row of `log_x`."""

    @abstractmethod
    def make_initial_guesses(self, log_x: LogInputs, y: Float[np.ndarray, " runs"]) -> Theta:
        """Return the starting points of a multi-start fit to the observations `y` at `log_x`."""

    def compute_jacobian(self, theta: Theta, log_x: LogInputs) -> Float[np.ndarray, "fits P runs"]:
        """Return the derivative of `predict(theta, log_x)` in `theta`, by central differences."""
        steps = _FINITE_DIFFERENCE_STEP * np.eye(len(self.coefficient_names))
        differences = [
            self.predict(theta + step, log_x) - self.predict(theta - step, log_x) for step in steps
        ]
        return np.stack(differences, 1) / (2 * _FINITE_DIFFERENCE_STEP)

    @property
    def is_log_scaled(self) -> Bool[np.ndarray, " P"]:
        """Whether each entry of `theta` is the logarithm of its coefficient."""
        return ~np.isin(self.coefficient_names, self.exponent_names)

    def get_bounds(self) -> tuple[Float[np.ndarray, " P"], Float[np.ndarray, " P"]]:
        """Return the lower and upper bounds of `theta`."""
        lower = np.where(self.is_log_scaled, -_MAX_LOG_COEFFICIENT, 0)
        upper = np.where(self.is_log_scaled, _MAX_LOG_COEFFICIENT, MAX_EXPONENT)
        return lower, upper

    def get_coefficients(self, theta: Theta) -> dict[str, Float[np.ndarray, " fits"]]:
        """Return the coefficients in `theta` by name, on their natural scale."""
        values = np.where(self.is_log_scaled, np.exp(theta), theta)
        return dict(zip(self.coefficient_names, values.T, strict=True))


class PowerTerm(NamedTuple):
    """A term `scale / product(x[axis] ** exponent)` of a law.

    Attributes:
        scale: The name of the multiplicative coefficient.
        exponents: The name of the exponent of each axis, by axis index.
    """

    scale: str
    exponents: dict[int, str]


@dataclass
class SumOfPowers(ScalingLaw):
    """The asymptote `E` plus decaying power `terms`, or minus them if `sign` is -1."""

    terms: tuple[PowerTerm, ...]
    sign: int = 1

    def __post_init__(self) -> None:
        exponents = (name for term in self.terms for name in term.exponents.values())
        self.exponent_names = tuple(dict.fromkeys(exponents))
        self.coefficient_names = ("E", *(term.scale for term in self.terms), *self.exponent_names)

    def _make_design_matrices(self, log_x: LogInputs) -> list[Float[np.ndarray, "P runs"]]:
        """Return one matrix per term, such that `theta @ matrix` is the term's logarithm."""
        matrices = []
        for term in self.terms:
            matrix = np.zeros((len(self.coefficient_names), len(log_x)))
            matrix[self.coefficient_names.index(term.scale)] = 1
            for axis, exponent in term.exponents.items():
                matrix[self.coefficient_names.index(exponent)] -= log_x[:, axis]
            matrices.append(matrix)
        return matrices

    def predict(self, theta: Theta, log_x: LogInputs) -> Float[np.ndarray, "fits runs"]:
        """Return the law's value for each row of `theta` at each row of `log_x`."""
        term_sum = sum(np.exp(theta @ matrix) for matrix in self._make_design_matrices(log_x))
        return np.exp(theta[:, :1]) + self.sign * term_sum

    def compute_jacobian(self, theta: Theta, log_x: LogInputs) -> Float[np.ndarray, "fits P runs"]:
        """Return the derivative of `predict(theta, log_x)` in `theta`, in closed form."""
        jacobian = np.zeros((*theta.shape, len(log_x)))
        jacobian[:, 0] = np.exp(theta[:, :1])
        for matrix in self._make_design_matrices(log_x):
            term = self.sign * np.exp(theta @ matrix)
            for index in np.flatnonzero(matrix.any(1)):
                jacobian[:, index] += term * matrix[index]
        return jacobian

    def make_initial_guesses(self, log_x: LogInputs, y: Float[np.ndarray, " runs"]) -> Theta:
        """Return a grid of asymptotes and exponents, with scales that match `y` at `log_x`."""
        if self.sign > 0:
            asymptotes = y.min() * np.array(_INITIAL_FLOORS)
        else:
            asymptotes = y.max() * np.array(_INITIAL_CEILINGS)
        # Each row divides the distance to the asymptote among the terms. One term takes 95%.
        term_count = len(self.terms)
        divisions = np.eye(term_count) * 0.9 + 0.05 if term_count > 1 else np.ones((1, 1))
        exponent_grid = itertools.product(_INITIAL_EXPONENTS, repeat=len(self.exponent_names))
        matrices = self._make_design_matrices(log_x)

        guesses = []
        for asymptote, fractions, exponents in itertools.product(
            asymptotes, divisions, exponent_grid
        ):
            theta = np.r_[np.log(asymptote), np.zeros(term_count), exponents]
            for index, (matrix, fraction) in enumerate(zip(matrices, fractions, strict=True), 1):
                theta[index] = np.mean(np.log(fraction * np.abs(y - asymptote)) - theta @ matrix)
            guesses.append(theta)
        return np.array(guesses)


def make_power_law(sign: int = 1) -> SumOfPowers:
    """Return `E + sign * A / x^alpha`."""
    return SumOfPowers((PowerTerm("A", {0: "alpha"}),), sign)


def make_joint_law(shared_exponent: bool = False, sign: int = 1) -> SumOfPowers:
    """Return `E + sign * (A / params^alpha + B / tokens^beta)` (Hoffmann et al., 2022).

    With `shared_exponent`, beta is alpha.
    """
    data_exponent = "alpha" if shared_exponent else "beta"
    return SumOfPowers((PowerTerm("A", {0: "alpha"}), PowerTerm("B", {1: data_exponent})), sign)


def make_cohort_law(sign: int = 1) -> SumOfPowers:
    """Return `E + sign * (A / params^alpha + B / (people^beta_people * hours^beta_hours))`.

    Equal data exponents would mean that only the total number of hours matters.
    """
    data_term = PowerTerm("B", {1: "beta_people", 2: "beta_hours"})
    return SumOfPowers((PowerTerm("A", {0: "alpha"}), data_term), sign)


class RepeatedDataLaw(ScalingLaw):
    """The joint law with repeated tokens and excess parameters discounted.

    This is the data-constrained law of Muennighoff et al. (2023). Its axes are parameters, tokens
    and unique tokens.
    """

    coefficient_names = ("E", "A", "B", "alpha", "beta", "R_D_star", "R_N_star")
    exponent_names = ("alpha", "beta")
    sign = 1

    _MIN_EXPONENT = 1e-3  # `predict` divides by the exponents
    _LOG_DECAY_BOUNDS = (-5, 12)
    _INITIAL_DATA_DECAYS = (2, 15, 100)
    _INITIAL_PARAMS_DECAYS = (1, 5, 30)
    _JOINT_GUESS_STRIDE = 7  # subsamples the joint law's guesses, to bound their total number

    def predict(self, theta: Theta, log_x: LogInputs) -> Float[np.ndarray, "fits runs"]:
        """Return the law's value for each row of `theta` at each row of `log_x`."""
        log_e, log_a, log_b, alpha, beta, log_data_decay, log_params_decay = theta.T[..., None]
        log_params = log_x[:, 0]
        log_tokens = log_x[:, 1]
        log_unique_tokens = np.minimum(log_tokens, log_x[:, 2])
        # Parameters beyond the compute-optimal size for the unique tokens count as excess.
        log_g = (np.log(alpha / beta) + log_a - log_b) / (alpha + beta)
        log_optimal_params = log_g + (log_g + log_unique_tokens) * beta / alpha
        log_useful_params = np.minimum(log_params, log_optimal_params)

        log_size = _compute_log_effective_count(log_params, log_useful_params, log_params_decay)
        log_data = _compute_log_effective_count(log_tokens, log_unique_tokens, log_data_decay)
        return np.exp(log_e) + np.exp(log_a - alpha * log_size) + np.exp(log_b - beta * log_data)

    def get_bounds(self) -> tuple[Float[np.ndarray, " P"], Float[np.ndarray, " P"]]:
        """Return the lower and upper bounds of `theta`."""
        lower, upper = super().get_bounds()
        is_decay = np.isin(self.coefficient_names, ("R_D_star", "R_N_star"))
        lower = np.where(self.is_log_scaled, lower, self._MIN_EXPONENT)
        lower[is_decay], upper[is_decay] = self._LOG_DECAY_BOUNDS
        return lower, upper

    def make_initial_guesses(self, log_x: LogInputs, y: Float[np.ndarray, " runs"]) -> Theta:
        """Return the joint law's guesses for `y` at `log_x`, crossed with decay constants."""
        joint_guesses = make_joint_law().make_initial_guesses(log_x, y)[:: self._JOINT_GUESS_STRIDE]
        decays = itertools.product(self._INITIAL_DATA_DECAYS, self._INITIAL_PARAMS_DECAYS)
        log_decays = np.log(list(decays))
        return np.array([np.r_[guess, pair] for guess in joint_guesses for pair in log_decays])


def _compute_log_effective_count(
    log_total: np.ndarray, log_unique: np.ndarray, log_decay: np.ndarray
) -> np.ndarray:
    """Return the logarithm of `unique * (1 + decay * (1 - exp(-repeats / decay)))`."""
    decay = np.exp(log_decay)
    repeats = np.expm1(log_total - log_unique)
    return log_unique + np.log1p(-decay * np.expm1(-repeats / decay))
