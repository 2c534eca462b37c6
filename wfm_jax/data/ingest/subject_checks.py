"""Checks across files for ambiguous subject IDs and for incompatible clocks."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wfm_jax.core.errors import AmbiguousInputError
from wfm_jax.data.ingest.staging import StagedFileMetadata
from wfm_jax.readers.options import ReadOptions

_SESSION_WORD = r"(?:day|night|visit|session|part|rec|record|recording|week|trial|run|take|clip)"
_STEM_PATTERNS = (
    r"(\D*\d+[a-z]*)[-_. ].+",  # 2_1, p07_wrist
    r"(.*\D)[-_. ]?\d{4}-?[01]\d-?[0-3]\d.*",  # alice_2024-03-12
    rf"(.+?)[-_. ]?{_SESSION_WORD}[-_. ]?\d+",  # alice_day2
)
_SESSION_ONLY_PATTERN = rf"\d{{4}}-?[01]\d-?[0-3]\d.*|{_SESSION_WORD}[-_. ]?\d+"  # 2024-03-12, day2
_SUGGESTED_PATTERNS = {
    "stem": "([^/_]+)_[^/]*$",
    "directory": "([^/]+)/[^/]+$",
    "digits": r"(\d+)[^/]*$",
}
"""A value for `--subject-from`, for each kind of stem that `_iterate_name_stems` yields."""


class _SubjectFile(NamedTuple):
    subject_id: str
    metadata: StagedFileMetadata


class SubjectIdValidator:
    """Detects one subject under two IDs, two subjects under one ID, and mixed UTC and local times.

    A subject with two IDs could be in both the training set and the test set.
    """

    def __init__(self) -> None:
        # Each dictionary holds the first file that was seen with its key.
        self._by_clock: dict[tuple[str, bool], StagedFileMetadata] = {}
        self._by_column_id: dict[str, _SubjectFile] = {}
        self._by_subject_id: dict[str, StagedFileMetadata] = {}
        self._by_stem: dict[tuple[str, str], _SubjectFile] = {}

    def check_file(self, metadata: StagedFileMetadata, options: ReadOptions) -> None:
        """Raise AmbiguousInputError if the file of `metadata` conflicts with an earlier one.

        IDs are checked only if they come from a path by default, and not from `options`.
        """
        subject_ids = {track.subject for track in metadata.origins}
        for subject_id in subject_ids:
            self._check_clocks(subject_id, metadata)
        if options.subject or options.subject_from or not metadata.by_name or len(subject_ids) != 1:
            return
        subject_id = subject_ids.pop()
        self._check_id_column(subject_id, metadata)
        self._check_same_id(subject_id, metadata)
        self._check_similar_ids(subject_id, metadata)

    def _check_clocks(self, subject_id: str, metadata: StagedFileMetadata) -> None:
        for clock in metadata.clocks:
            self._by_clock.setdefault((subject_id, clock == "utc"), metadata)
        utc_file = self._by_clock.get((subject_id, True))
        local_file = self._by_clock.get((subject_id, False))
        if utc_file and local_file:
            raise AmbiguousInputError(
                f"Subject '{subject_id}' has times in UTC in {utc_file.source}, and local times in "
                f"{local_file.source}. Pass --timezone, such as Europe/London, or UTC if they are "
                "the same."
            )

    def _check_id_column(self, subject_id: str, metadata: StagedFileMetadata) -> None:
        if not metadata.claims:
            return
        column, value = metadata.claims
        first = self._by_column_id.setdefault(value, _SubjectFile(subject_id, metadata))
        if first.subject_id != subject_id:
            raise AmbiguousInputError(
                f"{first.metadata.source} and {metadata.source} both have {column} '{value}', but "
                f"would be two subjects. Pass --subject '{column}', or --subject-from."
            )

    def _check_same_id(self, subject_id: str, metadata: StagedFileMetadata) -> None:
        first = self._by_subject_id.setdefault(subject_id, metadata)
        same_directory = Path(first.source).parent == Path(metadata.source).parent
        if not same_directory and _has_common_channel(first, metadata):
            raise AmbiguousInputError(
                f"{first.source} and {metadata.source} would both be the subject '{subject_id}'. "
                "Select the subject ID from the path with --subject-from, such as "
                f"'{_SUGGESTED_PATTERNS['directory']}' for the name of its directory."
            )

    def _check_similar_ids(self, subject_id: str, metadata: StagedFileMetadata) -> None:
        for kind, stem in _iterate_name_stems(subject_id.casefold()):
            first = self._by_stem.setdefault((kind, stem), _SubjectFile(subject_id, metadata))
            if first.subject_id == subject_id:
                continue
            # A shared number suggests one subject only across sensors, as in hr_7 and steps_7.
            if kind == "digits" and _has_common_channel(first.metadata, metadata):
                continue
            raise AmbiguousInputError(
                f"{first.metadata.source} and {metadata.source} appear to belong to one subject. "
                "Select the subject ID from the path with --subject-from, such as "
                rf"'{_SUGGESTED_PATTERNS[kind]}', or '([^/]+)\.\w+$' if each file is a different "
                "subject. Or pass --subject COLUMN."
            )


def _has_common_channel(first: StagedFileMetadata, second: StagedFileMetadata) -> bool:
    return not first.units.keys().isdisjoint(second.units)


def _iterate_name_stems(name: str) -> Iterator[tuple[str, str]]:
    """Yield the kind and text of each part of `name` that one subject's files might share."""
    yield "stem", name
    for pattern in _STEM_PATTERNS:
        if match := re.fullmatch(pattern, name):
            yield "stem", match[1].rstrip("-_. ")
    if re.fullmatch(_SESSION_ONLY_PATTERN, name):
        yield "directory", ""
    numbers = re.findall(r"\d+", name)
    if len(numbers) == 1:
        yield "digits", numbers[0]
