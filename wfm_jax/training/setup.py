"""Apply a config to a dataset: check that they fit, and assemble what the trainer needs."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jax.sharding import Mesh

from wfm_jax.core.errors import InputError
from wfm_jax.core.schema import RunConfig
from wfm_jax.data.model_inputs import InputSpec, NormalizedDataset
from wfm_jax.data.prefetch import make_batch_reader
from wfm_jax.data.samplers import VIEW_COUNTS, BatchIndices, SegmentSubset, sample_train_batch
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.data.splits import SubjectSplit, split_subjects
from wfm_jax.models.route import Route
from wfm_jax.objectives.base import Objective
from wfm_jax.objectives.features import FeatureReader, TrainingData, get_batch_features
from wfm_jax.training.budget import StepCost, convert_budget_to_steps, estimate_step_cost
from wfm_jax.training.build import build_objective, build_train_functions
from wfm_jax.training.data_selection import (
    fit_input_spec,
    select_train_segments,
    select_validation_indices,
)
from wfm_jax.training.devices.sharding import count_batch_shards, make_mesh
from wfm_jax.training.flops import FlopCounter, make_flop_counter
from wfm_jax.training.initial_weights import InitialWeights
from wfm_jax.training.optimizer import WarmupStableDecaySchedule
from wfm_jax.training.packing import BatchPacker, HostBatch, compute_bucket_sizes
from wfm_jax.training.paired_encoder import pair_channels
from wfm_jax.training.storage.code_snapshots import read_user_sources
from wfm_jax.training.storage.trackers import import_tracker_library
from wfm_jax.training.token_statistics import TokenMasks, sample_token_masks
from wfm_jax.training.train_step import TrainFunctions


@dataclass(frozen=True, eq=False)
class TrainingSetup:
    """The parts of one run, from `prepare_training`. Costly parts are built on first use."""

    config: RunConfig
    mesh: Mesh
    objective: Objective
    """The objective on the reference route, for masks and FLOPs. `functions` has the fast one."""
    split: SubjectSplit
    data: TrainingData
    validation_indices: BatchIndices
    user_sources: dict[str, str]
    """The source of each user module that `config` names, as it was when the run was planned."""
    feature_readers: Mapping[str, FeatureReader]
    initial_weights: InitialWeights | None = None
    extra_metadata: Mapping[str, Any] = field(default_factory=dict)
    """Values for the fields of `RunMetadata` that describe a fine-tuning."""

    @property
    def dataset(self) -> SegmentSource:
        """The dataset or mixture that the run trains on."""
        return self.data.signal.dataset

    @property
    def inputs(self) -> InputSpec:
        """The encoder's channels, preprocessing and normalization."""
        return self.data.signal.inputs

    @property
    def row_count(self) -> int:
        """The number of rows in a global batch: one for each view of each example."""
        return self.config.train.batch * VIEW_COUNTS[self.objective.sampler]

    @property
    def pack_count(self) -> int:
        """The number of packs in a global batch: one for each microbatch of each batch shard."""
        return count_batch_shards(self.mesh) * self.config.train.accumulate

    @cached_property
    def functions(self) -> TrainFunctions:
        """The jitted functions that initialize, train and evaluate the model."""
        return build_train_functions(self.config, self.inputs, self.mesh)

    @cached_property
    def token_sample(self) -> TokenMasks:
        """Masks from all training subjects, so that all seeds and cohort sizes share buckets."""
        segments = SegmentSubset.from_subjects(self.dataset.subjects, self.split.training)
        segments = segments.filter_for_sampler(self.objective.sampler)
        return sample_token_masks(self.objective, self.data.signal, segments)

    @cached_property
    def packer(self) -> BatchPacker:
        """What masks this host's rows, packs their tokens and moves them to the devices."""
        bucket_sizes = compute_bucket_sizes(
            self.token_sample,
            rows_per_pack=self.row_count // self.pack_count,
            view_count=VIEW_COUNTS[self.objective.sampler],
        )
        return BatchPacker(
            self.objective,
            self.data.signal,
            self.mesh,
            self.pack_count,
            bucket_sizes,
            self.feature_readers,
        )

    @cached_property
    def count_flops(self) -> FlopCounter:
        """The training FLOPs of a global batch, as a function of its token counts."""
        return make_flop_counter(self.objective, self.row_count)

    @cached_property
    def step_cost(self) -> StepCost:
        """The expected tokens, passes and FLOPs of one step."""
        segments = self.data.train_segments
        sample = sample_token_masks(self.objective, self.data.signal, segments)
        return estimate_step_cost(sample, self.count_flops, self.row_count, len(segments))

    @cached_property
    def schedule(self) -> WarmupStableDecaySchedule:
        """The learning-rate schedule, which also holds the number of steps."""
        train = self.config.train
        steps = convert_budget_to_steps(train, self.step_cost) if train.budgets else train.steps
        return WarmupStableDecaySchedule.from_config(train, steps)

    def sample_batch_indices(self, step: int, examples: np.ndarray | None = None) -> BatchIndices:
        """Return the segments and random keys of `step`, for all examples or only `examples`."""
        return sample_train_batch(
            self.data.train_segments,
            self.objective.sampler,
            self.config.seed,
            self.config.train.batch,
            step,
            examples,
        )

    @cached_property
    def load_host_batch(self) -> Callable[[int], HostBatch]:
        """A pure function from a step to this host's rows of its batch, read and masked."""
        local_examples = self.packer.get_local_indices(self.config.train.batch)
        read_batch = make_batch_reader(
            self.data.signal, lambda step: self.sample_batch_indices(step, local_examples)
        )
        return lambda step: self.packer.make_host_batch(*read_batch(step))


def prepare_training(
    config: RunConfig,
    dataset: SegmentSource,
    mesh: Mesh | None = None,
    *,
    split: SubjectSplit | None = None,
    inputs: InputSpec | None = None,
) -> TrainingSetup:
    """Check `config` against `dataset` and assemble a run. Nothing is compiled or written.

    Args:
        config: The run's config.
        dataset: The dataset or mixture to train on.
        mesh: The devices to train on. By default, `config.mesh` over all devices.
        split: The training, validation and held-out subjects. By default, as `config.data` says.
        inputs: The channels and normalization. By default, fitted on the training subjects.

    Raises:
        InputError: If the config, the data and the mesh are incompatible.
    """
    for tracker_name in config.train.trackers:
        import_tracker_library(tracker_name)
    config = config.model_copy(update={"segments": asdict(dataset.preprocessing)})
    mesh = mesh or make_mesh(config.mesh)
    split = split or split_subjects(
        dataset.subjects, config.data.holdout, config.data.validation_share, dataset.path
    )
    inputs = inputs or fit_input_spec(dataset, split, config.data)

    paired_signal = None
    partner_weights = None
    if config.data.paired or config.data.paired_run:
        config, inputs, paired_inputs, partner_weights = pair_channels(config, inputs)
        paired_signal = NormalizedDataset(dataset, paired_inputs)
    signal = NormalizedDataset(dataset, inputs)

    config = _extend_config(config, signal)
    objective = build_objective(config, inputs, Route())
    features = get_batch_features(objective)

    train_segments = select_train_segments(dataset, split, config.data, objective.sampler)
    data = TrainingData(signal, train_segments, paired_signal)
    setup = TrainingSetup(
        config=config,
        mesh=mesh,
        objective=objective,
        split=split,
        data=data,
        validation_indices=select_validation_indices(
            dataset, split, config.data, objective.sampler
        ),
        user_sources=read_user_sources(config),
        feature_readers={each.name: each.make_reader(objective, data) for each in features},
        initial_weights=partner_weights,
    )
    _check_batch_size(setup)
    _check_tokens_exist(setup)
    for feature in features:
        feature.validate(objective, data)
    return setup


def _extend_config(config: RunConfig, signal: NormalizedDataset) -> RunConfig:
    """Add what the batch features derive from the data. Only a built objective can list them."""
    objective = build_objective(config, signal.inputs, Route())
    for feature in get_batch_features(objective):
        config = feature.extend_config(config, objective, signal)
    return config


def _check_batch_size(setup: TrainingSetup) -> None:
    batch_size = setup.config.train.batch
    if batch_size % setup.pack_count:
        raise InputError(
            f"train.batch={batch_size} must be a multiple of {setup.pack_count}, which is "
            "mesh.data x mesh.fsdp x train.accumulate."
        )
    if setup.objective.sampler == "pair" and batch_size < 2:
        raise InputError(f'train.batch must be at least 2 when sampler="pair", got {batch_size}.')


def _check_tokens_exist(setup: TrainingSetup) -> None:
    sample = setup.token_sample
    if not sample.observed.any():
        raise InputError(
            f"{setup.dataset.path}: no patch has enough observed samples to be a token. Lower "
            "model.min_observed, or ingest at the data's own sample rate."
        )
    if setup.objective.narrows and not any(mask.any() for mask in sample.selected.values()):
        raise InputError(
            f"{setup.dataset.path}: objective={setup.config.objective} finds no patch to learn "
            "from. It needs a still wrist, as in sleep, and values in g (data.physical=true)."
        )
