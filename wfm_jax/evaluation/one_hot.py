"""One-hot encoding of label columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float


def is_numeric(column: pd.Series) -> bool:
    """Return whether `column` holds integers or floats."""
    return column.dtype.kind in "iuf"


def encode_one_hot(
    column: pd.Series, classes: Sequence[object], missing_value: float = np.nan
) -> Float[np.ndarray, "N classes"]:
    """Return an indicator of each of `classes` for each entry of `column`.

    An entry outside `classes`, such as a reference class, gives a row of zeros. A missing entry
    gives a row of `missing_value`.
    """
    indicators = np.empty((len(column), len(classes)))
    for index, value in enumerate(classes):
        indicators[:, index] = column.isin([value])
    indicators[column.isna().to_numpy()] = missing_value
    return indicators
