"""The six activity summaries of epidemiology: the baseline that a risk model has to beat."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from wfm_jax.core.names import find_name
from wfm_jax.data.dataset import Dataset
from wfm_jax.inference.embedder import iterate_feature_chunks
from wfm_jax.readers.recording import AXES

_CUT_POINTS = {"counts": (100, 2020), "enmo": (30, 100), "steps": (1, 100)}
"""A minute is sedentary below the first, and at least moderate from the second. ENMO is in mg."""
_TOTAL_COUNT = 6
_MG_PER_G = 1000


class _ActivityMeasure(NamedTuple):
    """Where a dataset holds movement, and how to convert it to the unit of its cut points."""

    kind: str
    channel_indices: list[int]
    is_raw_acceleration: bool
    scale: float


def compute_activity_summaries(
    dataset: Dataset, day_counts: Int[np.ndarray, " N"]
) -> pd.DataFrame | None:
    """Return the daily summaries of each subject of `dataset`, who has `day_counts` days.

    The result is None if no channel measures movement.
    """
    measure = _find_activity_measure(dataset)
    if measure is None:
        return None
    preprocessing = dataset.preprocessing
    epoch_samples = min(preprocessing.samples, max(1, round(60 * preprocessing.rate_hz)))
    epoch_minutes = epoch_samples / preprocessing.rate_hz / 60
    used_samples = preprocessing.samples // epoch_samples * epoch_samples

    def compute_totals(values: Float[np.ndarray, "B C L"]) -> Float[np.ndarray, "B 6"]:
        values = values[:, measure.channel_indices, :used_samples]
        if measure.is_raw_acceleration:
            activity = np.maximum(np.sqrt((values * values).sum(1)) - 1, 0)
        else:
            activity = values[:, 0]
        epochs = activity.reshape(len(activity), -1, epoch_samples).mean(-1) * measure.scale
        return _sum_epochs(epochs, epoch_minutes, *_CUT_POINTS[measure.kind])

    totals = np.zeros((len(day_counts), _TOTAL_COUNT))
    for segments, values in iterate_feature_chunks(dataset, dataset.read_segments, compute_totals):
        np.add.at(totals, dataset.get_subject_indices(segments), values)
    daily_totals = totals.T / np.where(day_counts > 0, day_counts, np.nan)
    activity, log_activity, vigorous, sedentary, worn, transitions = daily_totals
    return pd.DataFrame(
        {
            "log total activity": np.log1p(np.maximum(activity, 0)),
            "total log activity": log_activity,
            "log vigorous minutes": np.log1p(vigorous),
            "sedentary minutes": sedentary,
            "wear minutes": worn,
            "active to sedentary rate": transitions / np.maximum(worn - sedentary, 1),
        }
    )


def _find_activity_measure(dataset: Dataset) -> _ActivityMeasure | None:
    channel_names = [channel["name"] for channel in dataset.channels]
    if dataset.preprocessing.is_waveform and all(axis in channel_names for axis in AXES):
        axis_indices = [channel_names.index(axis) for axis in AXES]
        return _ActivityMeasure("enmo", axis_indices, is_raw_acceleration=True, scale=_MG_PER_G)
    for kind in _CUT_POINTS:
        if name := find_name(kind, channel_names):
            index = channel_names.index(name)
            if kind == "enmo":
                scale = 1 if dataset.channels[index]["unit"] == "mg" else _MG_PER_G
            else:
                scale = 60 * dataset.preprocessing.rate_hz  # From per sample to per minute.
            return _ActivityMeasure(kind, [index], is_raw_acceleration=False, scale=scale)
    return None


def _sum_epochs(
    epochs: Float[np.ndarray, "B epochs"],
    epoch_minutes: float,
    sedentary_below: float,
    moderate_from: float,
) -> Float[np.ndarray, "B 6"]:
    """Sum activity, log activity, vigorous, sedentary and wear time, and transitions to rest."""
    is_sedentary = epochs < sedentary_below
    log_activity = np.log1p(np.maximum(epochs, 0))
    is_worn = epochs >= 0  # False for NaN.
    quantities = (epochs, log_activity, epochs >= moderate_from, is_sedentary, is_worn)
    totals = [np.nansum(quantity, 1) * epoch_minutes for quantity in quantities]
    transitions = ((epochs[:, :-1] >= sedentary_below) & is_sedentary[:, 1:]).sum(1)
    return np.stack([*totals, transitions], 1)
