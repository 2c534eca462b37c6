"""The typed config of a run. The reference of config keys is generated from these classes."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from wfm_jax.core.config import BUDGET_NAMES, check_single_run_length, override_config
from wfm_jax.core.errors import make_unknown_name_error
from wfm_jax.core.validation import FrozenModel


class DataConfig(FrozenModel):
    """Which subjects and channels a run uses, and how their values are normalized."""

    holdout: int = 0
    """The fold of subjects that the run never sees, or -1 for none."""
    validation_share: float = 0.1
    """The fraction of the other subjects that is set aside for validation. It is at most 0.5."""
    validation_segments: int = Field(default=2048, ge=2)
    """The maximum number of segments in the validation loss."""
    people: int = Field(default=0, ge=0)
    """The number of training subjects, or 0 for all. Smaller subsets are nested in larger ones."""
    hours: float = Field(default=0.0, ge=0)
    """The hours taken from the start of each training subject's data, or 0 for all.

    Smaller subsets are nested in larger ones.
    """
    log: Literal["auto", "none"] = "auto"
    """With `auto`, heavy-tailed channels take log(1 + x) before the z-score.

    A channel is heavy-tailed if it is never negative and its SD exceeds its mean.
    """
    clip: float = Field(default=5.0, ge=1)
    """The maximum absolute value of a normalized sample."""
    physical: bool = False
    """Whether values stay in their physical units, and are only clipped."""
    paired: str = ""
    """Comma-separated channels that go to the objective in place of the encoder."""
    paired_run: str = ""
    """A finished run whose frozen encoder embeds the paired channels."""


class TrainConfig(FrozenModel):
    """The length of a run, its optimizer, and how often it logs, evaluates and saves."""

    steps: int = Field(default=1000, ge=1)
    """The number of optimizer steps, unless `tokens`, `passes` or `flops` is set."""
    tokens: float = Field(default=0.0, ge=0)
    """The length of the run in observed tokens, counted before masking."""
    passes: float = Field(default=0.0, ge=0)
    """The length of the run in epochs over the training segments."""
    flops: float = Field(default=0.0, ge=0)
    """The length of the run in training FLOPs."""
    batch: int = Field(default=32, ge=1)
    """The global batch size. For an objective that samples pairs, it counts pairs."""
    lr: float = Field(default=0.003, ge=0)
    """The peak learning rate. Under muP, a matrix's rate is this times 64 / fan-in."""
    warmup: int = Field(default=100, ge=0)
    """The number of steps over which the learning rate rises linearly."""
    cooldown: float = Field(default=0.2, ge=0, le=1)
    """The final fraction of the run over which the learning rate decays linearly.

    The rate is constant between the warmup and the cooldown.
    """
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's weight decay. It applies only to matrices, the parameters named `kernel`."""
    beta2: float = Field(default=0.95, ge=0, le=0.9999)
    """AdamW's decay rate for the second moment."""
    clip: float = Field(default=1.0, ge=1e-6)
    """The maximum global norm of the gradient."""
    rate_rules: tuple[str, ...] = ()
    """Learning-rate multipliers on parameter paths, as `REGEX=FACTOR`. A factor of 0 freezes."""
    accumulate: int = Field(default=1, ge=1)
    """The number of microbatches in a step. The loss still covers the whole batch."""
    remat: bool = False
    """Whether each block is recomputed in the backward pass, which saves memory."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of activations. `auto` is `float32` on a CPU and `bfloat16` on accelerators."""
    log_every: int = Field(default=10, ge=1)
    """The number of steps between records in `metrics.jsonl`."""
    eval_every: int = Field(default=500, ge=1)
    """The number of steps between evaluations on the validation subjects."""
    save_every: int = Field(default=500, ge=1)
    """The number of steps between checkpoints."""
    patience: int = Field(default=0, ge=0)
    """Stop after this many evaluations without a lower validation loss. 0 never stops early."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where else to send the metrics: `tensorboard` or `wandb`, each an extra of that name."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    @property
    def budgets(self) -> dict[str, float]:
        """Whichever of `tokens`, `passes` and `flops` is set, by name. There is at most one."""
        return {name: getattr(self, name) for name in BUDGET_NAMES if getattr(self, name)}

    @pydantic.model_validator(mode="after")
    def _check_budgets(self) -> Self:
        check_single_run_length([f"train.{name}" for name in self.budgets])
        return self


class MeshConfig(FrozenModel):
    """The sizes of the device mesh's axes. One may be -1, to take the remaining devices."""

    data: int = -1
    """The number of data-parallel replicas."""
    fsdp: int = 1
    """The number of devices across which both the batch and the train state are sharded."""
    tensor: int = 1
    """The number of devices across which each block's matrices and heads are sharded."""


class ComponentConfig(FrozenModel):
    """An encoder or an objective. Every other key is an argument of its constructor."""

    constructor: str
    """The import path, as `package.module:name` or `file.py:name`."""

    model_config = pydantic.ConfigDict(extra="allow")

    def to_json(self) -> dict[str, Any]:
        """Return the section as plain data, including arguments that are None."""
        return self.model_dump()


class PartnerConfig(FrozenModel):
    """The second encoder, which embeds the channels in `data.paired`."""

    model: ComponentConfig
    channels: int


class RunConfig(FrozenModel):
    """Everything that defines a run besides its dataset. An export stores a part of it."""

    seed: int = Field(default=0, ge=0, le=2**32 - 1)
    """The seed of the initial weights, the data order and the training masks.

    It does not affect the subject split or the validation masks.
    """
    segments: dict[str, Any] = Field(default_factory=dict)
    """The fields of the dataset's `Preprocessing`."""
    model: ComponentConfig
    """The encoder."""
    objective: str = ""
    """The name of a section of `objectives`, or the import path of a class."""
    objectives: dict[str, ComponentConfig] = Field(default_factory=dict)
    """The objectives that `objective` can select, by name."""
    data: DataConfig = Field(default_factory=DataConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    mesh: MeshConfig = Field(default_factory=MeshConfig)

    # Training derives the rest and stores it, so that a run opens without its dataset.
    partner: PartnerConfig | None = None
    """The encoder of the paired channels."""
    words: tuple[str, ...] | None = None
    """The vocabulary of the captions."""
    inherited_defaults: dict[str, dict[str, Any]] | None = None
    """For each built-in objective class, the defaults that its subclasses inherit in this run."""

    @property
    def objective_section(self) -> ComponentConfig:
        """The section that `objective` selects."""
        if ":" in self.objective:
            return ComponentConfig(constructor=self.objective)
        if self.objective not in self.objectives:
            raise make_unknown_name_error("objective", self.objective, self.objectives)
        return self.objectives[self.objective]

    @property
    def constructor_paths(self) -> set[str]:
        """The import paths of the code that the run or export is built from."""
        sections = [self.model]
        if self.objective:
            sections.append(self.objective_section)
        if self.partner:
            sections.append(self.partner.model)
        return {section.constructor for section in sections}

    def to_json(self) -> dict[str, Any]:
        """Return the config as a tree of plain data, without the derived keys that are unset."""
        # JSON mode would turn a constructor's tuples into lists, and its infinities into None.
        tree = self.model_dump() | self.model_dump(mode="json", include={"train", "words"})
        return {key: value for key, value in tree.items() if value is not None}

    def apply_overrides(self, overrides: Mapping[str, Any] | None) -> Self:
        """Return a validated copy with the dotted keys of `overrides` replaced, as by `--set`."""
        return self.parse(override_config(self.to_json(), overrides))
