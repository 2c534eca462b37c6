"""The schema of `export.json`. Importing this module does not import JAX."""

from dataclasses import asdict
from typing import Any, Self

import pydantic

from wfm_jax.core.manifests import read_manifest
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.core.validation import FrozenModel
from wfm_jax.data.model_inputs import InputSpec


class TargetHead(FrozenModel):
    """The output of a fine-tuned head for one label.

    Attributes:
        name: The label.
        classes: The class names. Empty for regression.
        centre: The offset from the head's output to the label's unit.
        scale: The factor from the head's output to the label's unit.
    """

    name: str
    classes: tuple[str, ...]
    centre: float
    scale: float


class TrainingStage(FrozenModel):
    """One run that the exported weights went through.

    Attributes:
        objective: The name of the objective.
        step: The step whose weights were kept.
        people: The number of training subjects. None for imported weights.
        targets: The labels of a fine-tuning run. None for other runs.
        fingerprint: The fingerprint of the training dataset. Empty for imported weights.
        simulated: Whether the training dataset was simulated.
    """

    # Provenance affects no result, so keys that a later release adds are not errors.
    model_config = pydantic.ConfigDict(extra="allow")

    objective: str
    step: pydantic.NonNegativeInt
    people: pydantic.NonNegativeInt | None = None
    targets: tuple[TargetHead, ...] | None = None
    fingerprint: str
    simulated: pydantic.StrictBool


class TrainingSummary(TrainingStage):
    """The last training stage, with the history of the weights.

    Attributes:
        versions: The versions of wfm-jax, JAX and Flax that trained the run.
        encoder_params: The number of encoder parameters.
        imported: The name of the file that the weights were originally imported from, if any.
        earlier: The stages before a fine-tuning run, oldest first. None for other runs.
    """

    versions: dict[str, str]
    encoder_params: pydantic.NonNegativeInt
    imported: str | None = None
    earlier: tuple[TrainingStage, ...] | None = None


class ExportManifest(FrozenModel):
    """The contents of `export.json`, apart from its format name and version.

    Attributes:
        config: The sections of the run's config that build the exported model.
        inputs: The channels, preprocessing and normalization of the model.
        training: How the weights were trained.
        code: The source digest of each user module that `config` names.
    """

    config: RunConfig
    inputs: InputSpec
    training: TrainingSummary
    code: dict[str, str] = pydantic.Field(default_factory=dict)

    @pydantic.field_validator("inputs", mode="before")
    @classmethod
    def _require_summed_channels(cls, inputs: Any) -> Any:
        """Reject a lost key, for which the default of `InputSpec` would average the counts."""
        if isinstance(inputs, dict) and "summed" not in inputs:
            raise ValueError("The key inputs.summed is missing.")
        return inputs

    @pydantic.model_validator(mode="after")
    def _check_channels(self) -> Self:
        channels = self.inputs.channels
        if not channels:
            raise ValueError("inputs.channels must not be empty.")
        for index, channel in enumerate(channels):
            for key in ("name", "unit"):
                if key not in channel:
                    raise ValueError(f"The key inputs.channels.{index}.{key} is missing.")
        normalization = self.inputs.normalisation
        for key in ("log", "mean", "sd"):
            if (count := len(getattr(normalization, key))) != len(channels):
                raise ValueError(
                    f"inputs.normalisation.{key} must have an entry for each of {len(channels)} "
                    f"channels, got {count}."
                )
        if min(normalization.sd) <= 0:
            raise ValueError(f"inputs.normalisation.sd must be above 0, got {normalization.sd}.")
        return self

    def to_json(self) -> dict[str, Any]:
        """Return the object to store. `config` has only the sections that were set."""
        return {
            "config": self.config.model_dump(exclude_unset=True),
            "inputs": asdict(self.inputs),
            "training": self.training.to_json(),
            "code": self.code,
        }


def read_export_manifest(directory: Path) -> ExportManifest:
    """Read, migrate and validate the manifest of the export in `directory`.

    Raises:
        InputError: If `directory` is not an export, or if a field is invalid, which it names.
    """
    content = read_manifest(directory, "export")
    fields = {key: value for key, value in content.items() if key in ExportManifest.model_fields}
    return ExportManifest.parse(fields, f"{directory / 'export.json'} is corrupt")
