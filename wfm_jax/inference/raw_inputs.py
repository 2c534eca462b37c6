"""The steps of ingest that prepare raw recordings for a trained model, without a dataset."""

from dataclasses import replace

from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Recording
from wfm_jax.signals.channel_selection import select_channels
from wfm_jax.signals.units import convert_units


def get_sum_option(input_spec: InputSpec) -> list[str]:
    """Return the value of `--sum` that aggregates channels as the training data of `input_spec`.

    The trailing `none` keeps the list non-empty, so no other channel is summed because of its name.
    """
    return [*input_spec.summed, "none"]


def standardize_channels(recording: Recording, options: ReadOptions) -> Recording:
    """Return the channels of `recording` that `options` select, with canonical names and units."""
    recording = select_channels(recording, options)
    return replace(recording, channels=tuple(map(convert_units, recording.channels)))
