"""Standardization and PCA of features, shared by the probes and the risk models."""

import numpy as np
from jaxtyping import Float

_MIN_RELATIVE_SD = 1e-6  # Below this fraction of its mean, a column varies only by rounding.


def compute_unit_scale(
    sd: Float[np.ndarray, " D"],
    mean: Float[np.ndarray, " D"],
    min_sd: Float[np.ndarray, " D"] | float = 0,
) -> Float[np.ndarray, " D"]:
    """Return the factor 1 / max(`sd`, `min_sd`) that standardizes each column.

    The factor is 0 for a column whose `sd` is only the rounding error of its `mean`.
    """
    varies = sd > _MIN_RELATIVE_SD * abs(mean)
    return np.divide(1, np.maximum(sd, min_sd), out=np.zeros(len(sd)), where=varies)


def standardize_gram(
    gram: Float[np.ndarray, "D D"],
    mean: Float[np.ndarray, " D"],
    row_count: float = 1,
    min_sd: Float[np.ndarray, " D"] | float = 0,
) -> tuple[Float[np.ndarray, "D D"], Float[np.ndarray, " D"]]:
    """Standardize features through their Gram matrix, with no pass over the rows.

    Args:
        gram: The Gram matrix of the centered features.
        mean: The mean that was subtracted from each feature.
        row_count: The number of rows that `gram` sums over, or 1 if it is their average.
        min_sd: A lower bound on each feature's standard deviation.

    Returns:
        The Gram matrix of the standardized features, and the factor that standardizes each one.
    """
    sd = np.sqrt(np.maximum(gram.diagonal(), 0) / row_count)
    scale = compute_unit_scale(sd, mean, min_sd)
    return gram * np.outer(scale, scale), scale


def compute_principal_axes(
    gram: Float[np.ndarray, "D D"], component_count: int = 0
) -> tuple[Float[np.ndarray, " C"], Float[np.ndarray, "D C"]]:
    """Return the `component_count` largest eigenvalues of `gram`, ascending, and their vectors.

    A `component_count` of 0 keeps all of them.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return eigenvalues[-component_count:], eigenvectors[:, -component_count:]


def center_features(
    features: Float[np.ndarray, "N D"],
    mean: Float[np.ndarray, " D"],
    scale: Float[np.ndarray, " D"] | None = None,
) -> Float[np.ndarray, "N D"]:
    """Return `features` less `mean`, times any `scale`, in float32. NaN becomes 0, the mean."""
    centered = features - mean
    if scale is not None:
        centered = centered * scale
    centered = centered.astype(np.float32, copy=False)
    centered[np.isnan(centered)] = 0
    return centered
