"""Determines which features of a TFDS dataset are channels, labels, the subject and the time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.logging import logger
from wfm_jax.core.names import find_name, resolve_name
from wfm_jax.readers import limits
from wfm_jax.readers.options import ReadOptions, parse_conditions
from wfm_jax.readers.tfds.examples import Example, FeatureDecoder

_SUBJECT_NAMES = (
    "subject",
    "subject_id",
    "participant",
    "participant_id",
    "patient_id",
    "user_id",
)


@dataclass(frozen=True)
class FeatureLayout:
    """The role of each feature of a dataset.

    Attributes:
        path: The dataset's directory.
        options: The read options, with `subject`, `time` and `observed` as exact feature names.
        signal_names: The series features that can be channels.
        sample_label_names: The series features that hold a label for each sample.
        units: The unit of each channel that has one.
    """

    path: Path
    options: ReadOptions
    signal_names: list[str]
    sample_label_names: list[str]
    units: Mapping[str, str]

    @classmethod
    def from_features(
        cls, path: Path, decoder: FeatureDecoder, options: ReadOptions, units: Mapping[str, str]
    ) -> FeatureLayout:
        """Assign a role to each feature.

        Args:
            path: The dataset's directory.
            decoder: The decoder, which has the shape and the dtype of each feature.
            options: The read options.
            units: The units in the dataset's metadata. Their order is that of the first channels.

        Returns:
            The layout.

        Raises:
            InputError: If an option names no suitable feature, the sample rate is unknown, a
                boolean series has no role, or there is no numeric series.
        """
        names = [name for name in dict(units) | decoder.shapes if name in decoder.shapes]
        scalar_names = [name for name in names if not decoder.shapes[name]]

        def resolve_feature(name: str | None) -> str | None:
            return name and resolve_name(name, names, "feature", path)

        subject = resolve_feature(options.subject)
        if not subject and not options.subject_from:
            matches = (find_name(name, scalar_names) for name in _SUBJECT_NAMES)
            subject = next(filter(None, matches), None)
        time = resolve_feature(options.time)
        observed = resolve_feature(options.observed)
        if subject and subject not in scalar_names:
            raise InputError(
                f"{path}: --subject needs one value per example, but '{subject}' is a series."
            )
        if not options.rate and (not time or time in scalar_names):
            raise InputError(
                f"{path} states no sampling rate. Pass --rate, such as 25 or 1/60, "
                "or name the samples' times with --time."
            )

        kinds = decoder.dtype_kinds
        series_names = [name for name in names if name not in (*scalar_names, time, observed)]
        label_names = {resolve_feature(name) for name in options.label_columns}
        conditions = parse_conditions(options.where)
        assigned_names = label_names | {resolve_feature(item.column) for item in conditions}
        masks = [name for name in series_names if kinds[name] == "b" and name not in assigned_names]
        if masks and not (observed or options.channels):
            raise InputError(
                f"{path}: '{masks[0]}' looks like a mask. Pass --observed {masks[0]} if it marks "
                "the observed samples, or name the channels with --channels."
            )
        sample_label_names = [
            name for name in series_names if name in label_names or kinds[name] in "OU"
        ]
        signal_kinds = "biuf" if options.channels else "iuf"
        signal_names = [
            name for name in series_names if kinds[name] in signal_kinds and name not in label_names
        ]
        if not signal_names:
            raise InputError(f"{path} has no series of numbers among {format_list(names, 12)}.")
        if not subject and not options.subject_from:
            logger.info(f"{path}: each example counts as a subject, since --subject is not set.")
        options = replace(options, subject=subject, time=time, observed=observed)
        return cls(path, options, signal_names, sample_label_names, units)

    def extract_channels(
        self, example: Example, example_id: str
    ) -> dict[str, Float[np.ndarray, " N"]]:
        """Return the selected, nonempty channels of `example`, with NaN for unobserved samples.

        Row `i` of a matrix feature is the channel `NAME_i`. `example_id` is used in messages.

        Raises:
            InputError: If a requested channel is absent, or the channels differ in length.
        """
        sources = self._locate_channels(example)
        requested_names = [
            resolve_name(column, list(sources), "series", self.path)
            for _, column in self.options.requested_channels
        ]
        channel_names = requested_names or list(sources)
        if len(channel_names) > limits.MAX_CHANNELS:
            raise InputError(
                f"{self.path} has too many channels (over {limits.MAX_CHANNELS}). "
                "Select some with --channels."
            )
        channels = {}
        for channel_name in channel_names:
            feature_name, row = sources[channel_name]
            if example[feature_name].size:
                channels[channel_name] = self._extract_row(example, example_id, feature_name, row)
        if len({len(values) for values in channels.values()}) > 1:
            lengths = format_list(f"{name} {len(values)}" for name, values in channels.items())
            raise InputError(
                f"{self.path}, example {example_id}: the series differ in length ({lengths}). "
                "Name those that share a rate with --channels."
            )
        return channels

    def make_feature_error(self, example_id: str, name: str) -> InputError:
        """Return the error for the feature `name`, whose value in `example_id` is unusable."""
        return InputError(
            f"{self.path}, example {example_id}: '{name}' needs one usable value, or one for each "
            "sample. Name another feature."
        )

    def _locate_channels(self, example: Example) -> dict[str, tuple[str, int]]:
        """Return the feature and the row of each channel in `example`."""
        sources = {}
        for name in self.signal_names:
            if example[name].ndim == 1:
                sources[name] = (name, 0)
                continue
            for row in range(min(len(example[name]), limits.MAX_CHANNELS + 1)):
                sources[f"{name}_{row}"] = (name, row)
        return sources

    def _extract_row(
        self, example: Example, example_id: str, name: str, row: int
    ) -> Float[np.ndarray, " N"]:
        values = np.atleast_2d(example[name])[row].astype(np.float32)
        is_valid = np.isfinite(values)
        if mask_name := self.options.observed:
            mask = example[mask_name]
            valid_shapes = ((), values.shape, example[name].shape)
            if mask.shape not in valid_shapes or mask.dtype.kind not in "biuf":
                raise self.make_feature_error(example_id, mask_name)
            is_valid &= np.nan_to_num(mask[row] if mask.ndim == 2 else mask) != 0
        return np.where(is_valid, values, np.nan)
