"""The model that `wfm_jax.load` returns, which embeds raw arrays."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from wfm_jax.core.schema import RunConfig
from wfm_jax.data.model_inputs import InputSpec, reorder_channels
from wfm_jax.inference.embedder import Embedder
from wfm_jax.inference.raw_inputs import get_sum_option, standardize_channels
from wfm_jax.objectives.base import Tree
from wfm_jax.readers.in_memory import convert_to_recordings
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Recording
from wfm_jax.signals.tracks import group_into_tracks
from wfm_jax.signals.window_transforms import pad_windows, standardize_and_check_windows
from wfm_jax.signals.windows import Windower

_CHUNK_SAMPLES = 2**19  # embedded at a time, which bounds memory


class _WindowChunk(NamedTuple):
    recording_indices: Int[np.ndarray, " W"]
    start_times: Float[np.ndarray, "W 2"]
    values: Float[np.ndarray, "W C L"]


class Model:
    """A trained encoder with its preprocessing. `wfm_jax.load` returns one.

    Args:
        config: The config of a run or an export.
        inputs: The channels, preprocessing and normalization that the encoder was trained with.
        variables: The variables of an objective, with the encoder's under `encoder`.
    """

    def __init__(self, config: RunConfig, inputs: InputSpec, variables: Tree) -> None:
        self.inputs = inputs
        self._embedder = Embedder.from_variables(config, inputs, variables)

    @property
    def channels(self) -> list[str]:
        """The names of the model's channels, in order."""
        return self.inputs.channel_names

    def embed(
        self,
        array: Any,
        rate: float | str | None = None,
        channels: Sequence[str] | None = None,
        units: Sequence[str] | None = None,
        start: Any = None,
    ) -> Float[np.ndarray, "rows E"]:
        """Embed raw samples, with the same preprocessing as an ingested dataset.

        Args:
            array: Samples in physical units, with NaN for gaps. One recording is an array
                [channels, samples], or a data frame or dictionary of channels. A stack of
                recordings is an array [recordings, channels, samples].
            rate: The sample rate in Hz, as a number or a fraction such as `"1/60"`. A data frame
                with a column or an index of times needs neither `rate` nor `start`.
            channels: The names of the channels of `array`. Defaults to the model's, in its order.
            units: The unit of each channel of `array`. Known units are converted to the model's.
            start: The time of the first sample, which aligns the windows to the clock. By default
                the first window begins at the first sample.

        Returns:
            For one recording, a row for each window, and for a data frame with times, a row for
            each window that contains one of them. For a stack, a row for each recording: the mean
            over its windows. A window with no observed patch gives NaN.

        Raises:
            InputError: If the shape, channels, units or rate do not fit the model.
        """
        names = self.channels if channels is None else [str(name) for name in channels]
        recordings, is_stack = convert_to_recordings(array, names, units, rate, start)
        recording_indices = []
        chunk_embeddings = []
        for chunk in _merge_small_chunks(self._iterate_windows(recordings)):
            values = self.inputs.normalisation.normalize_values(chunk.values)
            chunk_embeddings.append(self._embedder(values, chunk.start_times))
            recording_indices.append(chunk.recording_indices)
        embeddings = np.concatenate(chunk_embeddings)
        if not is_stack:
            return embeddings
        return pd.DataFrame(embeddings).groupby(np.concatenate(recording_indices)).mean().to_numpy()

    def _iterate_windows(self, recordings: Iterable[Recording]) -> Iterator[_WindowChunk]:
        """Yield the preprocessed windows of `recordings`, in the model's channel order."""
        preprocessing = self.inputs.preprocessing
        channel_indices = None
        for recording_index, recording in enumerate(recordings):
            windower = self._make_windower(recording)
            if channel_indices is None:  # the recordings of a stack have the same channels
                available = [
                    {"name": name, "unit": unit} for name, (unit, _) in windower.channels.items()
                ]
                channel_indices = self.inputs.match_channels(available, "The array")
            for start_times, values in _split_windows(windower):
                values = reorder_channels(values, channel_indices, np.nan)
                values = standardize_and_check_windows(values, preprocessing).values
                values = pad_windows(values, preprocessing)
                yield _WindowChunk(np.full(len(values), recording_index), start_times, values)

    def _make_windower(self, recording: Recording) -> Windower:
        preprocessing = self.inputs.preprocessing
        preprocessing.check_sample_rate(max(channel.rate_hz for channel in recording.channels))
        options = ReadOptions(sum=get_sum_option(self.inputs))
        track = next(group_into_tracks([standardize_channels(recording, options)], preprocessing))
        return Windower(track, preprocessing, options)


def _split_windows(
    windower: Windower,
) -> Iterator[tuple[Float[np.ndarray, "W 2"], Float[np.ndarray, "W C L"]]]:
    """Yield the start times and values of the windows, about `_CHUNK_SAMPLES` at a time at most."""
    for window_indices, values in windower:
        part_count = max(1, min(len(values), values.size // _CHUNK_SAMPLES))
        start_times = windower.get_start_times(window_indices)
        yield from zip(
            np.array_split(start_times, part_count), np.array_split(values, part_count), strict=True
        )


def _merge_small_chunks(chunks: Iterable[_WindowChunk]) -> Iterator[_WindowChunk]:
    """Concatenate consecutive `chunks` until each but the last has `_CHUNK_SAMPLES` samples."""
    pending: list[_WindowChunk] = []
    pending_samples = 0
    for chunk in chunks:
        pending.append(chunk)
        pending_samples += chunk.values.size
        if pending_samples >= _CHUNK_SAMPLES:
            yield _concatenate_chunks(pending)
            pending = []
            pending_samples = 0
    if pending:
        yield _concatenate_chunks(pending)


def _concatenate_chunks(chunks: list[_WindowChunk]) -> _WindowChunk:
    return _WindowChunk(*(np.concatenate(field) for field in zip(*chunks, strict=True)))
