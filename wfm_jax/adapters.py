"""Adapters from a model to scikit-learn and OpenMHC. They need the `sklearn` extra."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

import wfm_jax
from wfm_jax.core.errors import InputError
from wfm_jax.core.imports import import_extra
from wfm_jax.core.paths import PathLike

_sklearn_base: Any = import_extra("sklearn.base", "sklearn")
_OPENMHC_RATE_HZ = 1 / 60


class Embeddings(_sklearn_base.TransformerMixin, _sklearn_base.BaseEstimator):
    """A scikit-learn transformer that maps each recording to one embedding, with frozen weights.

    Args:
        path: An export or a run.
        rate: The sample rate of the recordings, in Hz.
        channels: The names of the recordings' channels. Defaults to the model's, in its order.
    """

    def __init__(self, path: PathLike, rate: float, channels: Sequence[str] | None = None) -> None:
        self.path = path
        self.rate = rate
        self.channels = channels

    def fit(self, X: Any = None, y: Any = None) -> Embeddings:
        """Load the model. Nothing is learned from the data.

        Args:
            X: Ignored.
            y: Ignored.

        Returns:
            This transformer.
        """
        self.model_ = wfm_jax.load(self.path)
        return self

    def transform(self, X: Any) -> Float[np.ndarray, "recordings E"]:
        """Embed recordings, loading the model first if necessary.

        Args:
            X: An array [recordings, channels, samples], or a list of recordings of any lengths.

        Returns:
            The mean embedding of the windows of each recording.
        """
        if not hasattr(self, "model_"):
            self.fit()
        if isinstance(X, np.ndarray) and X.ndim == 3:
            return self._embed_array(X)
        # The mean of pandas skips the NaN rows of empty windows.
        return np.array([pd.DataFrame(self._embed_array(recording)).mean() for recording in X])

    def _embed_array(self, array: Any) -> np.ndarray:
        return self.model_.embed(array, self.rate, self.channels)

    def __getstate__(self) -> dict[str, Any]:
        return self.get_params()  # the model is loaded again from its path


class OpenMHCMethod:
    """A method for OpenMHC's prediction track: its linear probe on each subject's mean embedding.

    Args:
        path: An export or a run whose channels have OpenMHC's names, such as `watch_hr`.

    Raises:
        InputError: If the `openmhc` package is not installed.
    """

    def __init__(self, path: PathLike) -> None:
        try:
            self._openmhc: Any = importlib.import_module("openmhc")
        except ModuleNotFoundError:
            raise InputError(
                "OpenMHCMethod needs the openmhc package. Install it from its authors' repository."
            ) from None
        self._model = wfm_jax.load(path)
        self.data_spec = self._openmhc.DataSpec("minute", "day")

    def fit(self, data: Iterable[np.ndarray], labels: np.ndarray, task_type: str) -> None:
        """Fit the probe.

        Args:
            data: For each subject, an array [days, 1440, 2 x channels]: the values of OpenMHC's
                channels, followed by their missingness flags.
            labels: The label of each subject.
            task_type: The task type, as OpenMHC's `LinearProbe` takes it.
        """
        embeddings = self._embed_subjects(data)
        self._mean_embedding = np.nanmean(embeddings, 0)
        probe = self._openmhc.LinearProbe(task_type)
        self._probe = probe.fit(self._fill_missing(embeddings), labels)

    def predict(self, data: Iterable[np.ndarray]) -> np.ndarray:
        """Apply the probe. A subject with no observed patch gets the mean training embedding.

        Args:
            data: The days of each subject, as for `fit`.

        Returns:
            The prediction for each subject.
        """
        return self._probe.predict(self._fill_missing(self._embed_subjects(data)))

    def _fill_missing(self, embeddings: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(embeddings), self._mean_embedding, embeddings)

    def _embed_subjects(self, data: Iterable[Float[np.ndarray, "days 1440 38"]]) -> np.ndarray:
        all_names = self._openmhc.SENSOR_CHANNELS
        indices = [index for index, name in enumerate(all_names) if name in self._model.channels]
        indices = indices or [0]  # with no shared channel, `embed` raises the descriptive error
        names = [all_names[index] for index in indices]
        embeddings = []
        for days in data:
            values, missing_flags = np.split(days.reshape(-1, days.shape[-1]).T, 2)
            recording = np.where(missing_flags[indices] > 0, np.nan, values[indices])
            embeddings.append(self._model.embed(recording[None], _OPENMHC_RATE_HZ, names)[0])
        return np.array(embeddings)
