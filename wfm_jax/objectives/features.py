"""Batch features: the inputs besides the signal that an objective reads for each row.

To add a kind, subclass `BatchFeature` and list an instance in the objective's `extra_features`.
The trainer then reads it on the host, shards it, and passes it in `batch.features[name]`.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np

from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.logging import logger
from wfm_jax.core.names import parse_name_list
from wfm_jax.core.schema import RunConfig
from wfm_jax.data.model_inputs import InputSpec, NormalizedDataset
from wfm_jax.data.samplers import BatchIndices, SegmentSubset, sample_eval_batch
from wfm_jax.models.positions import CALENDAR_PERIODS, compute_calendar_phases
from wfm_jax.signals.window_transforms import count_measures
from wfm_jax.text.captions import Captioner
from wfm_jax.text.vocabulary import TextTokenizer, TokenizedText, build_vocabulary

if TYPE_CHECKING:
    from wfm_jax.objectives.base import Objective

type FeatureReader = Callable[[BatchIndices], Any]
"""Maps a batch's indices to an array, or a tree of arrays, whose first axis is the row."""

_MEASURES_SAMPLE_SIZE = 512
_EVENTS_SAMPLE_SIZE = 4096


@dataclass(frozen=True)
class TrainingData:
    """The data of a run, from which features are read."""

    signal: NormalizedDataset
    """The encoder's channels. `signal.dataset` also has the labels, events and start times."""
    train_segments: SegmentSubset
    """The segments that the run trains on."""
    paired_signal: NormalizedDataset | None = None
    """The channels in `data.paired`, if there are any."""


class BatchFeature(abc.ABC):
    """One kind of per-row input. Subclasses define `name`, `get_row_shape` and `make_reader`."""

    name: ClassVar[str]
    """The key in `Batch.features`. A built-in feature is the attribute of `Batch` of this name."""

    @abc.abstractmethod
    def get_row_shape(self, objective: Objective) -> Any:
        """Describe the feature of one row.

        Args:
            objective: The objective that reads the feature.

        Returns:
            A `jax.ShapeDtypeStruct`, or a tree of them.
        """

    @abc.abstractmethod
    def make_reader(self, objective: Objective, data: TrainingData) -> FeatureReader:
        """Prepare to read the feature on the host.

        Args:
            objective: The objective that reads the feature.
            data: The run's data.

        Returns:
            A function from `BatchIndices` to the feature, with a leading axis of rows. For a run
            to resume exactly, it must depend only on `segment_indices` and `random_keys`.
        """

    def validate(self, objective: Objective, data: TrainingData) -> None:  # noqa: B027
        """Raise InputError if the data cannot supply the feature. Called before training starts.

        Args:
            objective: The objective that reads the feature.
            data: The run's data.
        """

    def compute_digest(self, data: TrainingData) -> str | None:
        """Identify data outside the dataset's fingerprint, so that a resume notices a change.

        Args:
            data: The run's data.

        Returns:
            A digest of the labels, events or files that the feature reads, or None.
        """
        return None

    def extend_config(
        self, config: RunConfig, objective: Objective, signal: NormalizedDataset
    ) -> RunConfig:
        """Store in the config whatever `configure_objective` needs from the dataset.

        Args:
            config: The run's config.
            objective: The objective that reads the feature.
            signal: The encoder's channels of the dataset.

        Returns:
            The config to train with and to store.
        """
        return config

    def configure_objective(
        self, objective: Objective, config: RunConfig, inputs: InputSpec
    ) -> Objective:
        """Set fields of the objective that depend on the data. Also called when a run is opened.

        Args:
            objective: The objective that reads the feature.
            config: The run's config.
            inputs: The encoder's channels and preprocessing.

        Returns:
            The objective, or a clone of it with other fields.
        """
        return objective


class MeasuresFeature(BatchFeature):
    """`Batch.targets`: the values that `segments.measures` computed at ingest."""

    name = "targets"

    def get_row_shape(self, objective: Objective) -> Any:
        """Return the shape [measures]."""
        return jax.ShapeDtypeStruct((objective.measures,), np.float32)

    def make_reader(self, objective: Objective, data: TrainingData) -> FeatureReader:
        """Return a reader of the measures in the dataset's index."""
        return lambda indices: data.signal.dataset.get_measures(indices.segment_indices)

    def validate(self, objective: Objective, data: TrainingData) -> None:
        """Raise InputError if no segment has valid measures, and warn if most have none."""
        indices = sample_eval_batch(data.train_segments, "single", _MEASURES_SAMPLE_SIZE)
        measures = self.make_reader(objective, data)(indices)
        valid_fraction = objective.get_valid_target_mask(measures).mean()
        cause = "Morphology requires a whole window with no gap, so short recordings have none."
        if not valid_fraction:
            raise InputError(
                f"{data.signal.dataset.path}: no window has the measures that "
                f"{type(objective).__name__} learns from. {cause} Ingest with a smaller "
                "segments.seconds, or use papagei-p."
            )
        if valid_fraction < 0.5:
            logger.info(f"Only {valid_fraction:.0%} of the windows have valid measures. {cause}")

    def configure_objective(
        self, objective: Objective, config: RunConfig, inputs: InputSpec
    ) -> Objective:
        """Set `objective.measures` to the number of measures in the dataset."""
        if not inputs.preprocessing.measures:
            raise InputError(
                f"objective={config.objective} requires targets that this dataset lacks. "
                "Ingest again with --set segments.measures=morphology, =pulse or =motion."
            )
        return objective.clone(measures=count_measures(inputs.preprocessing))


class PairedChannelsFeature(BatchFeature):
    """`Batch.paired`: the normalized channels in `data.paired`."""

    name = "paired"

    def get_row_shape(self, objective: Objective) -> Any:
        """Return the shape [paired channels, samples]."""
        return jax.ShapeDtypeStruct((objective.paired, objective.encoder.grid.samples), np.float32)

    def make_reader(self, objective: Objective, data: TrainingData) -> FeatureReader:
        """Return a reader of `data.paired_signal`."""
        paired_signal = data.paired_signal
        assert paired_signal is not None
        return lambda indices: paired_signal.read_segments(indices.segment_indices)

    def configure_objective(
        self, objective: Objective, config: RunConfig, inputs: InputSpec
    ) -> Objective:
        """Set `objective.paired` to the number of paired channels."""
        if config.partner is None:
            raise InputError(
                f"objective={config.objective} requires data.paired, which names the channels "
                "that are withheld from the encoder. Set it to one or more channels."
            )
        return objective.clone(paired=config.partner.channels)


class CalendarFeature(BatchFeature):
    """`Batch.clock`: the phase of each segment's start in the hour, day, week and year."""

    name = "clock"

    def get_row_shape(self, objective: Objective) -> Any:
        """Return the shape [periods, 2]."""
        return jax.ShapeDtypeStruct((len(CALENDAR_PERIODS), 2), np.float32)

    def make_reader(self, objective: Objective, data: TrainingData) -> FeatureReader:
        """Return a reader that derives the phases from the start times in the index."""

        def read_phases(indices: BatchIndices) -> np.ndarray:
            start_times = data.signal.get_start_times(indices.segment_indices)
            return compute_calendar_phases(start_times, data.signal.inputs.preprocessing.seconds)

        return read_phases


class CaptionFeature(BatchFeature):
    """`Batch.text`: a tokenized caption that is generated for each segment."""

    name = "text"

    def get_row_shape(self, objective: Objective) -> Any:
        """Return a `TokenizedText` whose fields each have the shape [caption length]."""
        dtypes = (np.int32, np.int32, np.float32, bool)
        fields: Any = [jax.ShapeDtypeStruct((objective.length,), dtype) for dtype in dtypes]
        return TokenizedText(*fields)

    def make_reader(self, objective: Objective, data: TrainingData) -> FeatureReader:
        """Return a reader that generates captions from templates, and tokenizes them."""
        tokenizer = TextTokenizer(objective.words)
        captioner = Captioner(
            data.signal.dataset,
            data.signal.inputs.channel_names,
            parse_name_list(objective.captions),
            objective.sentences,
        )

        def read_captions(indices: BatchIndices) -> TokenizedText:
            captions = captioner.generate_captions(indices.segment_indices, indices.random_keys)
            return tokenizer.encode(captions, objective.length)

        return read_captions

    def compute_digest(self, data: TrainingData) -> str:
        """Return a digest of the events in a sample of the training segments."""
        indices = sample_eval_batch(data.train_segments, "single", _EVENTS_SAMPLE_SIZE)
        return compute_digest(data.signal.dataset.get_events(indices.segment_indices))

    def extend_config(
        self, config: RunConfig, objective: Objective, signal: NormalizedDataset
    ) -> RunConfig:
        """Add the vocabulary of the dataset's channels and events as `config.words`."""
        event_labels = signal.dataset.list_event_labels()
        if parse_name_list(objective.captions) == ["semantic"] and not event_labels:
            raise InputError(
                f"{signal.dataset.path} has no events to caption. Attach a table of subject, "
                "start, end and activity with `wfm label`, or add to objectives.language.captions."
            )
        units = [channel["unit"] for channel in signal.inputs.channels]
        words = build_vocabulary(signal.inputs.channel_names, units, event_labels)
        return config.model_copy(update={"words": tuple(words)})

    def configure_objective(
        self, objective: Objective, config: RunConfig, inputs: InputSpec
    ) -> Objective:
        """Set `objective.words` to the vocabulary in `config`."""
        return objective.clone(words=config.words or ())


def get_batch_features(objective: Objective) -> list[BatchFeature]:
    """Return the features that `objective` selects with `reads_*` and `extra_features`."""
    encoders = filter(None, (objective.encoder, objective.partner))
    reads_clock = objective.reads_clock or any(encoder.reads_clock for encoder in encoders)
    is_requested = {
        MeasuresFeature: objective.reads_measures,
        PairedChannelsFeature: objective.reads_paired,
        CalendarFeature: reads_clock,
        CaptionFeature: objective.reads_text,
    }
    built_in = [feature() for feature, requested in is_requested.items() if requested]
    return [*built_in, *objective.extra_features]
