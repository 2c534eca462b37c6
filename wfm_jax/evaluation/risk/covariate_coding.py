"""Covariates as numbers, in a coding that a saved model can apply to another cohort."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import find_name
from wfm_jax.evaluation.one_hot import encode_one_hot, is_numeric
from wfm_jax.evaluation.targets import check_class_column, get_label_column

type CovariateCoding = dict[str, list[str]]
"""The classes of each covariate. A numeric one has none, unless it has exactly two values."""


def fit_coding(covariates: pd.DataFrame) -> CovariateCoding:
    """Return the coding of the columns of `covariates`. Class names ignore case."""
    coding = {}
    for name, column in covariates.items():
        check_class_column(column)
        is_continuous = is_numeric(column) and column.nunique() != 2
        classes = [] if is_continuous else _to_class_names(column).dropna().unique()
        coding[str(name)] = sorted(classes)
    return coding


def apply_coding(labels: pd.DataFrame, coding: CovariateCoding) -> Float[np.ndarray, "N V"]:
    """Return the covariates in `labels` under `coding`, with NaN where they are missing.

    The first class of each covariate is the reference, and has no column.

    Raises:
        InputError: If `labels` lacks a covariate, or has a class that `coding` lacks.
    """
    blocks = [np.zeros((len(labels), 0))]
    for name, classes in coding.items():
        if not find_name(name, list(labels)):
            raise InputError(f"The model takes the covariate '{name}'. Add it to the labels.")
        column = get_label_column(labels, name)
        if not classes and (is_numeric(column) or column.isna().all()):
            blocks.append(column.to_numpy(float, na_value=np.nan)[:, None])
            continue
        class_names = _to_class_names(column)
        if unknown_classes := sorted(set(class_names.dropna()) - set(classes)):
            expected = format_list(classes) if classes else "numbers"
            raise InputError(
                f"'{name}' has {format_list(unknown_classes)}, but the model was fitted on "
                f"{expected}. Recode it."
            )
        blocks.append(encode_one_hot(class_names, classes[1:]))
    return np.hstack(blocks).astype(np.float32)


def list_coded_columns(coding: CovariateCoding) -> list[str]:
    """Return the names of the columns that `apply_coding` gives for `coding`."""
    column_names = []
    for name, classes in coding.items():
        column_names += [f"{name}: {value}" for value in classes[1:]] if classes else [name]
    return column_names


def _to_class_names(column: pd.Series) -> pd.Series:
    if is_numeric(column):
        column = column.map("{:g}".format, na_action="ignore")
    return column.astype("string").str.casefold()
