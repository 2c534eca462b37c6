"""The probe protocol of the PaPaGei paper (Pillai et al., 2025), for comparison with its tables.

There is one train-test split. The grid search is unshuffled and not grouped by subject, and the
intervals resample test rows under fixed predictions.
"""

import warnings

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import logit

from wfm_jax.core.imports import import_extra
from wfm_jax.evaluation.targets import Target

TEST_FOLD = 0
BOOTSTRAP_COUNT = 500
PROTOCOL_WARNING = (
    "PaPaGei's protocol scores only fold 0. Its intervals resample rows and omit the variance of "
    "fitting, so they are too narrow, especially per segment."
)
_INNER_FOLD_COUNT = 4
_RIDGE_ALPHAS = [0.1, 1, 10, 100, 1000]
_LOGISTIC_CS = [0.01, 0.1, 1, 10, 100]
_MAX_ITERATIONS = 200  # The paper's limit, which is kept even where the solver does not converge.


def get_skip_reason(target: Target, training_mask: Bool[np.ndarray, " N"]) -> str | None:
    """Return why the rows in `training_mask` are too few to fit `target`, or None if they do."""
    strata = target.class_masks if target.classes else target.label_mask[None]
    if (strata & training_mask).sum(1).min() >= _INNER_FOLD_COUNT:
        return None
    return (
        f"Too few rows to fit '{target.name}': --protocol papagei needs {_INNER_FOLD_COUNT} of "
        f"each class outside fold {TEST_FOLD}."
    )


def fit_and_predict(
    training_features: Float[np.ndarray, "N D"],
    training_target: Target,
    test_features: Float[np.ndarray, "n D"],
) -> Float[np.ndarray, "n K"]:
    """Return values or logits for `test_features`, from the paper's grid search.

    The head is fitted on `training_features` and `training_target`, which have the same rows.
    """
    linear_model = import_extra("sklearn.linear_model", "sklearn")
    model_selection = import_extra("sklearn.model_selection", "sklearn")
    preprocessing = import_extra("sklearn.preprocessing", "sklearn")
    exceptions = import_extra("sklearn.exceptions", "sklearn")

    scaler = preprocessing.StandardScaler().fit(training_features)
    training_features = scaler.transform(training_features)
    test_features = np.nan_to_num(scaler.transform(test_features))
    if not training_target.classes:
        search = model_selection.GridSearchCV(
            linear_model.Ridge(),
            {"alpha": _RIDGE_ALPHAS},
            scoring="neg_mean_squared_error",
            cv=_INNER_FOLD_COUNT,
        )
        search.fit(training_features, training_target.y[:, 0])
        return search.predict(test_features)[:, None]

    search = model_selection.GridSearchCV(
        linear_model.LogisticRegression(max_iter=_MAX_ITERATIONS),
        {"alpha": [1 / c for c in _LOGISTIC_CS]},
        scoring="accuracy",
        cv=_INNER_FOLD_COUNT,
    )
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        search.fit(training_features, training_target.class_masks.argmax(0))
    if len(training_target.classes) == 2:
        return search.decision_function(test_features)[:, None]
    return logit(search.predict_proba(test_features).clip(1e-300, 1 - 1e-16))
