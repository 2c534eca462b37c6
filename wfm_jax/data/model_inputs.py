"""A model's input specification, and the view of a dataset that conforms to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.logging import logger
from wfm_jax.data.normalization import Normalization
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.signals.preprocessing import SIGNAL_TRANSFORM_KEYS, Preprocessing


@dataclass(frozen=True)
class InputSpec:
    """The inputs that a model expects. The field names are keys of run and export manifests.

    Attributes:
        channels: The `name` and `unit` of each channel, in the model's order.
        preprocessing: Settings that its segments must have.
        normalisation: Transform from physical units to model inputs.
        summed: Names of the count channels.
    """

    channels: list[dict[str, str]]
    preprocessing: Preprocessing
    normalisation: Normalization
    summed: Sequence[str] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> InputSpec:
        """Return the specification that `dataclasses.asdict` serialized as `stored`."""
        return cls(
            stored["channels"],
            Preprocessing(**stored["preprocessing"]),
            Normalization(**stored["normalisation"]),
            stored["summed"],
        )

    @property
    def channel_names(self) -> list[str]:
        """The names of `channels`, in order."""
        return [channel["name"] for channel in self.channels]

    def match_channels(
        self, available: list[dict[str, str]], source: object
    ) -> Int[np.ndarray, " C"]:
        """Match the model's channels by name, and log those that are absent.

        Args:
            available: The `name` and `unit` of each channel of the data.
            source: Name of the data, for messages.

        Returns:
            The index in `available` of each of the model's channels, or -1 if it is absent.

        Raises:
            InputError: If no channel matches, or a matching one has another unit.
        """
        names = [channel["name"] for channel in available]
        indices = [names.index(name) if name in names else -1 for name in self.channel_names]
        if all(index < 0 for index in indices):
            raise InputError(
                f"{source} has none of the model's channels ({format_list(self.channel_names)}), "
                f"only {format_list(names)}. Rename its columns."
            )
        for channel, index in zip(self.channels, indices, strict=True):
            unit = available[index]["unit"] if index >= 0 else ""
            if unit and channel["unit"] and unit != channel["unit"]:
                raise InputError(
                    f"{source} has '{channel['name']}' in {unit}, but the model was trained on "
                    f"{channel['unit']}. Convert it."
                )
        if absent := [name for name in self.channel_names if name not in names]:
            logger.info(f"{source} lacks {format_list(absent, 30)}: treated as missing.")
        return np.array(indices)


def reorder_channels(
    values: np.ndarray, channel_indices: Int[np.ndarray, " C"], fill_value: float
) -> np.ndarray:
    """Select `channel_indices` from `[B, stored, L]` `values`, with `fill_value` for index -1."""
    if np.array_equal(channel_indices, np.arange(values.shape[1])):
        return values
    is_present = channel_indices[:, None] >= 0
    return np.where(is_present, values[:, channel_indices], np.array(fill_value, values.dtype))


class NormalizedDataset:
    """A view of `dataset` with the channels, channel order and normalization of `inputs`.

    Attributes:
        dataset: The underlying dataset or mixture.
        inputs: The model's input specification.
        channel_indices: Index in `dataset` of each of the model's channels, or -1 if absent.

    Raises:
        InputError: If `dataset` has another time grid, filter or unit than `inputs`.
    """

    def __init__(self, dataset: SegmentSource, inputs: InputSpec) -> None:
        _check_preprocessing(dataset, inputs.preprocessing)
        self.dataset = dataset
        self.inputs = inputs
        self.channel_indices = inputs.match_channels(dataset.channels, dataset.path)

    def read_segments(self, segment_indices: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B C L"]:
        """Return the normalized values of `segment_indices`, with NaN where missing."""
        return self.normalize_segments(self.dataset.read_segments(segment_indices))

    def normalize_segments(
        self, stored: Float[np.ndarray, "B stored L"]
    ) -> Float[np.ndarray, "B C L"]:
        """Convert `stored`, in the dataset's channels and physical units, to model inputs."""
        values = reorder_channels(stored, self.channel_indices, np.nan)
        return self.inputs.normalisation.normalize_values(values)

    def get_start_times(self, segment_indices: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B 2"]:
        """Return the start of each of `segment_indices` in seconds, and a flag.

        The flag is 1 if the time counts from the Unix epoch, and 0 if from the recording's start.
        """
        timestamps = self.dataset.get_start_times(segment_indices, dated=True)
        offsets = self.dataset.get_start_times(segment_indices, dated=False)
        is_dated = ~np.isnan(timestamps)
        return np.stack([np.where(is_dated, timestamps, offsets), is_dated], 1)

    def count_observed_samples(
        self, segment_indices: Int[np.ndarray, " B"], patch_size: int
    ) -> Int[np.ndarray, "B C P"]:
        """Count the observed samples in each patch of `patch_size`. Absent channels have none."""
        counts = self.dataset.count_observed_samples(segment_indices, patch_size)
        return reorder_channels(counts, self.channel_indices, 0)


def _check_preprocessing(dataset: SegmentSource, expected: Preprocessing) -> None:
    actual = dataset.preprocessing
    if expected.samples != actual.samples or not math.isclose(expected.seconds, actual.seconds):
        raise InputError(
            f"{dataset.path} has {actual.seconds:g} s windows at {actual.rate_hz:g} Hz, but the "
            f"run requires {expected.seconds:g} s at {expected.rate_hz:g} Hz. "
            "Ingest again with --for RUN."
        )
    for key in SIGNAL_TRANSFORM_KEYS:
        if getattr(actual, key) != getattr(expected, key):
            raise InputError(
                f"{dataset.path} has segments.{key}={getattr(actual, key)}, but the run requires "
                f"{getattr(expected, key)}. Ingest again with --for RUN."
            )
