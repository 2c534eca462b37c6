"""Demographic covariates: which labels are used, and which would leak a target."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float

from wfm_jax.core.names import split_unit
from wfm_jax.evaluation.one_hot import encode_one_hot, is_numeric
from wfm_jax.evaluation.targets import Target, check_class_column

_DEMOGRAPHIC_NAME = re.compile(r"age(_(in_)?(years?|yrs?|y))?|sex|gender|bmi|body_mass_index")
_LEAK_SOMERS_D = 0.95

# With less data than this, a high Somers' D is no evidence of a leak.
_MIN_ROWS = 10
_MIN_MINORITY_ROWS = 3
_MIN_ROWS_PER_CLASS = 5

_MAX_NUMERIC_SUBGROUPS = 10


def find_default_covariates(labels: pd.DataFrame) -> list[str]:
    """Return the columns of `labels` that are named for age, sex or BMI."""
    return [name for name in labels if _DEMOGRAPHIC_NAME.fullmatch(split_unit(name)[0])]


def encode_covariates(covariates: pd.DataFrame) -> Float[np.ndarray, "N D"]:
    """Return the numeric columns of `covariates`, then an indicator for each class of the others.

    A missing number stays NaN, and a missing class has no indicator set.
    """
    numbers = []
    indicators = []
    for _, column in covariates.items():
        check_class_column(column)
        if is_numeric(column):
            numbers.append(column.to_numpy(float))
        else:
            classes = sorted(column.dropna().unique())
            indicators.append(encode_one_hot(column, classes, missing_value=0))
    return np.column_stack([*numbers, *indicators])


def make_subgroups(column: pd.Series) -> pd.Series:
    """Return the name of each row's subgroup. A `column` of many numbers is cut into quartiles."""
    if not is_numeric(column):
        return column
    if column.nunique() > _MAX_NUMERIC_SUBGROUPS:
        return pd.qcut(column, 4, duplicates="drop").astype("str")
    return column.map("{:g}".format, na_action="ignore").astype("str")


def leaks_target(column: pd.Series, target: pd.Series) -> bool:
    """Return whether `column` and `target` are the same variable, but for a few rows.

    They may differ in coding, units or binning. The measure is Somers' D: how well the variable
    with more distinct values orders the pairs that the other one tells apart. Both series are
    indexed by subject.
    """
    if column.name == target.name:
        return True
    rows = pd.DataFrame({"subject": column.index, "column": column.array, "target": target.array})
    rows = rows.dropna().drop_duplicates()  # A subject's segments count once.
    coarse, fine = sorted((rows["column"], rows["target"]), key=pd.Series.nunique)
    if len(rows) < _MIN_ROWS or len(rows) - coarse.value_counts().iloc[0] < _MIN_MINORITY_ROWS:
        return False

    # Text has no order, so its classes are ordered by their mean of the other variable.
    if not is_numeric(fine):
        if fine.nunique() > len(rows) / _MIN_ROWS_PER_CLASS:
            return False
        fine = coarse.rank(method="dense").groupby(fine).transform("mean")
    if not is_numeric(coarse):
        coarse = coarse.map(fine.groupby(coarse).mean().rank(method="first"))

    kendall_tau = scipy.stats.kendalltau(coarse, fine).statistic
    somers_d = abs(kendall_tau) * (_count_untied_pairs(fine) / _count_untied_pairs(coarse)) ** 0.5
    return bool(somers_d >= _LEAK_SOMERS_D)


def _count_untied_pairs(column: pd.Series) -> float:
    return len(column) ** 2 - (column.value_counts().astype(float) ** 2).sum()


def drop_leaking_covariates(
    labels: pd.DataFrame, covariates: Sequence[str], targets: Sequence[Target]
) -> tuple[dict[str, list[str]], list[str]]:
    """Select the `covariates` of `labels` that may be used to predict each of `targets`.

    Returns:
        The covariates that do not leak each target, by its name, and a warning for each dropped
        covariate other than the target itself.
    """
    covariates_by_target = {}
    warnings = []
    for target in targets:
        kept = []
        for name in covariates:
            if not leaks_target(labels[name], labels[target.name]):
                kept.append(name)
            elif name != target.name:
                warnings.append(
                    f"Covariate '{name}' leaks the target '{target.name}', and is excluded from "
                    "its demographics baseline."
                )
        covariates_by_target[target.name] = kept
    return covariates_by_target, warnings
