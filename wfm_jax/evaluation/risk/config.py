"""The hyperparameters of the risk model, and the manifests of a `wfm risk` output directory."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from wfm_jax.core.config import override_config
from wfm_jax.core.validation import FrozenModel
from wfm_jax.objectives.losses.cox import Ties

_MAX_VALUE = 2**31


class RiskConfig(FrozenModel):
    """The keys of `wfm risk --set`."""

    seed: int = Field(0, ge=0, le=_MAX_VALUE, description="Seed of the first ensemble member.")
    seeds: int = Field(4, ge=1, description="Number of transformers in the ensemble.")
    days: int = Field(3, ge=1, description="Number of successive recorded days in a window.")
    components: int = Field(256, ge=1, description="Number of principal components of a day.")
    width: int = Field(64, ge=1, description="Width of the transformer.")
    depth: int = Field(1, ge=0, description="Number of transformer layers.")
    dropout: float = Field(
        0.5, ge=0, le=0.95, description="Dropout rate of the components, scaled down below 64."
    )
    ties: Ties = Field("efron", description="Handling of tied event times in the Cox loss.")
    damping: float = Field(
        100.0,
        ge=0,
        le=_MAX_VALUE,
        description="An outcome with n events has the weight n / (n + damping) in the loss.",
    )
    batch: int = Field(4096, ge=64, description="Number of subjects in a step's risk sets.")
    steps: int = Field(300, ge=1, description="Maximum number of training steps.")
    lr: float = Field(0.003, ge=0, le=_MAX_VALUE, description="Peak learning rate.")
    weight_decay: float = Field(0.1, ge=0, le=_MAX_VALUE, description="AdamW weight decay.")
    eval_every: int = Field(10, ge=1, description="Number of steps between validations.")
    patience: int = Field(
        3,
        ge=0,
        le=_MAX_VALUE,
        description="Validations without improvement before stopping. 0 disables early stopping.",
    )

    @classmethod
    def from_overrides(cls, overrides: Mapping[str, Any] | None) -> Self:
        """Return the defaults with `overrides` applied, whose values may be command-line text."""
        return cls.parse(override_config(cls().to_json(), overrides))


class RiskManifest(FrozenModel):
    """The `risk.json` of a fitted model. The field names and their order are the stored format.

    Attributes:
        outcomes: The names of the outcomes, in the order of the model's outputs.
        horizons: The times at which absolute risks are predicted.
        settings: The hyperparameters.
        coding: The classes of each covariate. A numeric covariate has none.
        enough: Whether each outcome had enough events for its scores to be written.
        views: For each fold's model, the digest of the features that it takes. None until the
            weights are written.
        finished: True once all files are written, and None until then.
    """

    outcomes: list[str]
    horizons: list[float]
    settings: RiskConfig
    coding: dict[str, list[str]]
    enough: list[bool]
    views: list[str] | None = None
    finished: bool | None = None

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.enough) != len(self.outcomes):
            raise ValueError(
                f"enough must have an entry for each of the {len(self.outcomes)} outcomes, got "
                f"{len(self.enough)}."
            )
        return self


class RiskScoresManifest(FrozenModel):
    """The `risk.json` of a directory that holds only the scores of a saved model.

    Attributes:
        model: The directory of that model, as it was given.
        finished: True once all files are written, and None until then.
    """

    model: str
    finished: bool | None = None
