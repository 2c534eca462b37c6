"""Build the encoder, the objective and the train functions that a config names."""

from typing import Any

from jax.sharding import Mesh

from wfm_jax.core.errors import InputError
from wfm_jax.core.imports import import_object, instantiate
from wfm_jax.core.migrations import select_inherited_defaults
from wfm_jax.core.schema import RunConfig, TrainConfig
from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.models.encoder import Encoder
from wfm_jax.models.route import Route
from wfm_jax.objectives.base import Objective
from wfm_jax.objectives.features import get_batch_features
from wfm_jax.training.devices.kernels import select_kernels
from wfm_jax.training.optimizer import Optimizer
from wfm_jax.training.train_step import TrainFunctions, get_train_functions


def build_encoder(config: RunConfig, inputs: InputSpec, route: Route) -> Encoder:
    """Return the encoder in `config.model`, sized for `inputs` and computed by `route`."""
    return instantiate(
        config.model.to_json(),
        channels=len(inputs.channels),
        samples=inputs.preprocessing.samples,
        route=route,
    )


def resolve_objective_section(config: RunConfig) -> dict[str, Any]:
    """Return the objective's section of `config`, with the `inherited_defaults` that apply."""
    section = config.objective_section.to_json()
    constructor = import_object(section["constructor"])
    if not isinstance(constructor, type):
        return section
    return select_inherited_defaults(constructor, config.inherited_defaults or {}) | section


def build_objective(config: RunConfig, inputs: InputSpec, route: Route) -> Objective:
    """Return the objective in `config` with its encoders, for `inputs` and computed by `route`."""
    encoder = build_encoder(config, inputs, route)
    objective = instantiate(resolve_objective_section(config), encoder=encoder)
    objective = objective.clone(channel_names=tuple(inputs.channel_names))
    for feature in get_batch_features(objective):
        objective = feature.configure_objective(objective, config, inputs)

    if config.partner and not objective.reads_paired:
        raise InputError(
            f"data.paired is set, but objective={config.objective} reads no paired channels. "
            "Leave it empty, or use objective=cross_modal or forecast."
        )
    if config.partner and objective.has_partner:
        partner = instantiate(
            config.partner.model.to_json(),
            channels=config.partner.channels,
            samples=inputs.preprocessing.samples,
            route=route,
        )
        objective = objective.clone(partner=partner, partner_frozen=bool(config.data.paired_run))
    return objective


def build_optimizer(train: TrainConfig) -> Optimizer:
    """Return the optimizer with the settings in `train`."""
    return Optimizer(train.weight_decay, train.beta2, train.clip, train.rate_rules)


def build_train_functions(config: RunConfig, inputs: InputSpec, mesh: Mesh) -> TrainFunctions:
    """Return the jitted functions that train `config` on `inputs`, with the kernels for `mesh`."""
    route = select_kernels(mesh, config.train.dtype, config.train.remat)
    objective = build_objective(config, inputs, route)
    optimizer = build_optimizer(config.train)
    return get_train_functions(objective, optimizer, mesh, config.train.accumulate)
