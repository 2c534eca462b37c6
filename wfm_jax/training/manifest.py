"""`run.json`: a run's config, inputs and provenance. docs/formats.md describes the file."""

from importlib.metadata import version
from typing import Any, Self

import jax
import pydantic
from jax.sharding import Mesh

from wfm_jax.core.manifests import read_manifest
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.core.validation import FrozenModel
from wfm_jax.training.optimizer import WarmupStableDecaySchedule


class DatasetIdentity(FrozenModel):
    """The dataset that a run was trained on."""

    fingerprint: str
    simulated: bool


class RunMetadata(FrozenModel):
    """The size of a run's model and data. An imported run has only what describes its model."""

    params: int
    encoder_params: int
    loss_compares: bool
    """Whether the objective's loss can be compared between runs."""
    imported: str | None = None
    """The file of imported weights that the run is, or descends from."""
    people: int | None = None
    hours_per_person: float | None = None
    segments: int | None = None
    unique_tokens: int | None = None
    split: str | None = None
    """A digest of the training and validation subjects."""
    validation: str | None = None
    """A digest of all that defines the validation loss. Only equal ones may be compared."""
    start: str | None = None
    """A digest of the initial weights, labels or events, which the fingerprint does not cover."""
    targets: list[dict[str, Any]] | None = None
    """For a fine-tuned run, the name, classes and scale of each head."""
    earlier: list[dict[str, Any]] | None = None
    """For a fine-tuned run, the stages of training that its weights went through before."""


class Provenance(FrozenModel):
    """The software, devices and dataset path with which a run was last trained."""

    versions: dict[str, str]
    devices: str
    processes: int
    data: str


class RunManifest(FrozenModel):
    """The content of `run.json`."""

    config: RunConfig
    steps: int
    inputs: dict[str, Any]
    """The fields of the run's `InputSpec`."""
    dataset: DatasetIdentity
    metadata: RunMetadata = pydantic.Field(alias="facts")
    code: dict[str, str]
    """The digest of each user module that `config` names."""
    provenance: Provenance

    model_config = pydantic.ConfigDict(extra="ignore")  # The file also has `format` and `version`.

    @classmethod
    def read_from(cls, run_directory: Path) -> Self:
        """Return the manifest in `run_directory`, migrated to the current format."""
        return cls.parse(read_manifest(run_directory, "run"), run_directory / "run.json")

    def to_json(self) -> dict[str, Any]:
        """Return the content of the file as plain data."""
        content = self.model_dump(mode="json", exclude_none=True, exclude={"config"})
        return {"config": self.config.to_json(), **content}

    @property
    def schedule(self) -> WarmupStableDecaySchedule:
        """The run's learning-rate schedule."""
        return WarmupStableDecaySchedule.from_config(self.config.train, self.steps)


def get_provenance(mesh: Mesh, data_path: str) -> Provenance:
    """Describe this process, which trains on `mesh` with the dataset at `data_path`."""
    return Provenance(
        versions={name: version(name) for name in ("wfm-jax", "jax", "flax")},
        devices=f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
        processes=jax.process_count(),
        data=data_path,
    )
