"""Times a joint-law fit to 250 simulated runs with 1,000 bootstrap resamples, against SciPy.

The SciPy loop gets the same initial guesses and resamples, and an analytic gradient. Its tolerances
are tight enough to reach the same optimum.
"""

import json
import time

import numpy as np
import pandas as pd
from scipy.optimize import OptimizeResult, minimize

from wfm_jax import fit
from wfm_jax.scaling.laws.fitting import draw_run_weights
from wfm_jax.scaling.laws.forms import make_joint_law
from wfm_jax.scaling.laws.solver import HUBER_DELTA

BOOTSTRAP_COUNT = 1000
ALPHA_INDEX = 3  # in theta = (log E, log A, log B, alpha, beta)


def simulate_runs() -> pd.DataFrame:
    """Return 10 sizes by 25 lengths of a known law, with 1% noise."""
    grid = np.meshgrid(np.geomspace(1e5, 1e9, 10), np.geomspace(1e7, 1e11, 25))
    params, tokens = (values.ravel() for values in grid)
    noise = np.exp(np.random.default_rng(0).normal(0, 0.01, len(params)))
    loss = (0.5 + 20 / params**0.3 + 80 / tokens**0.28) * noise
    return pd.DataFrame({"params": params, "tokens": tokens, "loss": loss})


def fit_with_scipy(runs: pd.DataFrame, bootstrap_count: int) -> tuple[float, np.ndarray]:
    """Return the cost of the best fit to `runs`, and the 95% bootstrap interval of alpha."""
    log_x = np.log(runs[["params", "tokens"]].to_numpy())
    log_y = np.log(runs["loss"].to_numpy())

    def compute_cost_and_gradient(
        theta: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        log_terms = np.stack([np.full(len(log_x), theta[0]), *(theta[1:3] - theta[3:] * log_x).T])
        log_predicted = np.logaddexp.reduce(log_terms)
        residuals = log_predicted - log_y
        clipped = residuals.clip(-HUBER_DELTA, HUBER_DELTA)
        cost = weights @ (clipped * (residuals - clipped / 2))
        term_gradients = np.exp(log_terms - log_predicted) * clipped * weights
        return cost, np.r_[term_gradients.sum(1), -(term_gradients[1:] * log_x.T).sum(1)]

    def minimize_cost(initial_theta: np.ndarray, weights: np.ndarray) -> OptimizeResult:
        options = {"ftol": 1e-15, "gtol": 1e-10}
        return minimize(
            compute_cost_and_gradient,
            initial_theta,
            (weights,),
            "L-BFGS-B",
            jac=True,
            options=options,
        )

    guesses = make_joint_law().make_initial_guesses(log_x, np.exp(log_y))
    optima = [minimize_cost(guess, np.ones(len(runs))) for guess in guesses]
    best = min(optima, key=lambda optimum: optimum.fun)
    resamples = draw_run_weights(np.arange(len(runs)), bootstrap_count)
    alphas = [minimize_cost(best.x, weights).x[ALPHA_INDEX] for weights in resamples]
    return best.fun, np.percentile(alphas, [2.5, 97.5])


def main() -> None:
    """Print the time, cost and interval of both fits, and the ratio of their times, as JSON."""
    runs = simulate_runs()
    start_time = time.perf_counter()
    summary = fit(runs, draws=BOOTSTRAP_COUNT)
    our_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    scipy_cost, scipy_interval = fit_with_scipy(runs, BOOTSTRAP_COUNT)
    scipy_seconds = time.perf_counter() - start_time

    alpha = summary["coefficients"]["alpha"]
    result = {
        "ours": {
            "seconds": our_seconds,
            "cost": summary["objective_value"],
            "alpha": [alpha["low"], alpha["high"]],
        },
        "scipy": {"seconds": scipy_seconds, "cost": scipy_cost, "alpha": scipy_interval.tolist()},
        "ratio": scipy_seconds / our_seconds,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
