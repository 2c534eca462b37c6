"""Split off the channels in `data.paired` for a second encoder, which may be another run's."""

import dataclasses
from typing import NamedTuple

import jax

from wfm_jax.core.errors import InputError
from wfm_jax.core.names import parse_name_list, resolve_name
from wfm_jax.core.schema import PartnerConfig, RunConfig
from wfm_jax.data.leakage import read_subject_hashes
from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.data.normalization import Normalization
from wfm_jax.objectives.base import get_encoder_variables
from wfm_jax.training.initial_weights import InitialWeights
from wfm_jax.training.run import Run

_FREEZE_PARTNER = "^partner/=0"


class ChannelPairing(NamedTuple):
    """A run's channels, divided between its encoder and the objective."""

    config: RunConfig
    """The config with `partner` set, so that the run opens without `data.paired_run`."""
    encoder_inputs: InputSpec
    paired_inputs: InputSpec
    partner_weights: InitialWeights | None
    """The frozen encoder of `data.paired_run`, if that is set."""


def pair_channels(config: RunConfig, inputs: InputSpec) -> ChannelPairing:
    """Divide the channels of `inputs` as `data.paired` or `data.paired_run` in `config` says."""
    run = Run(config.data.paired_run, require_finished=True) if config.data.paired_run else None
    requested_names = run.inputs.channel_names if run else parse_name_list(config.data.paired)
    paired_names = [
        resolve_name(name, inputs.channel_names, "channel", "data.paired")
        for name in requested_names
    ]
    encoder_names = [name for name in inputs.channel_names if name not in paired_names]
    if not encoder_names:
        raise InputError("data.paired leaves no channel for the encoder. Ingest both signals.")
    encoder_inputs = _select_channels(inputs, encoder_names)

    partner_model = run.config.model if run else config.model
    partner = PartnerConfig(model=partner_model, channels=len(paired_names))
    config = config.model_copy(update={"partner": partner})
    if run is None:
        return ChannelPairing(config, encoder_inputs, _select_channels(inputs, paired_names), None)

    rate_rules = [_FREEZE_PARTNER, *config.train.rate_rules]
    config = config.apply_overrides({"train.rate_rules": rate_rules})
    variables = jax.device_get(get_encoder_variables(run.load_variables()))
    weights = InitialWeights("partner", variables, read_subject_hashes(run.path), run.imported)
    return ChannelPairing(config, encoder_inputs, run.inputs, weights)


def _select_channels(inputs: InputSpec, names: list[str]) -> InputSpec:
    indices = [inputs.channel_names.index(name) for name in names]
    source = inputs.normalisation
    normalization = Normalization(
        log=[source.log[index] for index in indices],
        mean=[source.mean[index] for index in indices],
        sd=[source.sd[index] for index in indices],
        clip=source.clip,
    )
    channels = [inputs.channels[index] for index in indices]
    return dataclasses.replace(inputs, channels=channels, normalisation=normalization)
