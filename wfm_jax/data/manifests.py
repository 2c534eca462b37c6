"""Typed contents of `dataset.json` and `mixture.json`. docs/formats.md describes both files."""

import json
from dataclasses import asdict
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt

from wfm_jax.core.errors import InputError
from wfm_jax.core.manifests import read_manifest, write_manifest
from wfm_jax.core.paths import Path
from wfm_jax.core.validation import FrozenModel
from wfm_jax.signals.preprocessing import Preprocessing


def _parse_preprocessing(stored: Any) -> Preprocessing:
    """Validate `stored` without converting integers to floats, which would change digests."""
    if isinstance(stored, Preprocessing):
        return stored
    adapter = pydantic.TypeAdapter(Preprocessing)
    try:
        adapter.validate_json(json.dumps(stored), strict=True, extra="forbid")
    except pydantic.ValidationError as error:
        if cause := error.errors()[0].get("ctx", {}).get("error"):
            raise ValueError(f"preprocessing is invalid. {cause}") from None
        raise
    return Preprocessing(**stored)


def _preserve_number_type(value: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> float:
    """Validate `value` as a float, but return an integer unchanged so that it is stored as one."""
    validate(value)
    return value


class _StrictModel(FrozenModel):
    """A record that converts no values, and ignores keys that it does not declare."""

    model_config = pydantic.ConfigDict(strict=True, extra="ignore")


class _DirectoryManifest(_StrictModel):
    """A record that is stored as `KIND.json` in its directory."""

    KIND: ClassVar[str]

    @classmethod
    def read_from(cls, directory: Path) -> Self:
        """Return the manifest in `directory`, or raise InputError naming the invalid field."""
        stored = read_manifest(directory, cls.KIND)
        try:
            return cls.parse(stored)
        except InputError as error:
            raise InputError(
                f"{directory / cls.KIND}.json is corrupt: {error} Restore it from a backup."
            ) from None

    def write_to(self, directory: Path) -> None:
        """Write the manifest atomically to `directory`."""
        write_manifest(directory, self.KIND, self.to_json())

    def to_json(self) -> dict[str, Any]:
        """Return the fields that were set, including those set to None, as plain data."""
        return self.model_dump(exclude_unset=True)


class ChannelEntry(_StrictModel):
    """The `name` and `unit` of a stored channel. The unit is empty if it is unknown."""

    name: str
    unit: str


class DatasetManifest(_DirectoryManifest):
    """The contents of `dataset.json`, with the fields in their stored order.

    Attributes:
        subjects: Number of subjects that have at least one segment.
        segments: Number of segments.
        shards: Number of records in each ArrayRecord shard.
        rejected: Number of rejected windows, by reason.
        fingerprint: Hash of the subjects, times, values, channels and preprocessing.
        layout: Record layout. Every dataset is on a regular time grid.
        channels: Channels, in record order.
        summed: Names of the count channels, which are summed instead of averaged.
        preprocessing: Settings that produced the segments.
        simulated: Whether a simulator generated the recordings.
        lost: Number of discarded items, by source file and cause.
        notes: Number of occurrences of each preprocessing notice.
        without_segments: Number of subjects whose windows were all rejected.
        unreadable: Error message of each source file that could not be read. This field and
            those below are stored only for a dataset that was ingested from files.
        skipped: Reason for which each readable but unused source file was skipped.
        ingest: Digest of the inputs, by which a `--part` job recognizes a finished ingest.
        timezone: The `--timezone` of the ingest, which is the default for later labels.
    """

    KIND: ClassVar[str] = "dataset"

    subjects: NonNegativeInt
    segments: NonNegativeInt
    shards: list[NonNegativeInt]
    rejected: dict[str, int]
    fingerprint: str
    layout: Literal["grid"]
    channels: list[ChannelEntry] = Field(min_length=1)
    summed: list[str]
    preprocessing: Annotated[
        Preprocessing,
        pydantic.PlainValidator(_parse_preprocessing),
        pydantic.PlainSerializer(asdict, return_type=dict),
    ]
    simulated: bool
    lost: dict[str, dict[str, int]]
    notes: dict[str, int]
    without_segments: NonNegativeInt
    unreadable: dict[str, str] = Field(default_factory=dict)
    skipped: dict[str, str] = Field(default_factory=dict)
    ingest: str | None = None
    timezone: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_record_count(self) -> Self:
        if sum(self.shards) != self.segments:
            raise ValueError(
                f"segments is {self.segments}, but shards has {sum(self.shards)} records."
            )
        return self


class MixtureMember(_StrictModel):
    """A dataset in a mixture.

    Attributes:
        path: Absolute path of the dataset.
        fingerprint: The dataset's fingerprint when the mixture was written.
        weight: Unnormalized sampling weight.
    """

    path: str
    fingerprint: str
    weight: Annotated[float, Field(gt=0), pydantic.WrapValidator(_preserve_number_type)]


class MixtureManifest(_DirectoryManifest):
    """The contents of `mixture.json`: its `members`, in concatenation order."""

    KIND: ClassVar[str] = "mixture"

    members: list[MixtureMember] = Field(min_length=1)
