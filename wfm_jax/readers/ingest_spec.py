"""The ingest spec: read options for each file pattern, for a cohort stored in several files."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.logging import logger
from wfm_jax.readers import registry
from wfm_jax.readers.options import ReadOptions


def matches_any_pattern(path: Path, patterns: Sequence[str]) -> bool:
    """Return whether one of the glob `patterns` matches the end of `path`, ignoring case."""
    casefolded_path = PurePath(path.absolute().as_posix().casefold())
    return any(casefolded_path.match(pattern.casefold()) for pattern in patterns)


@dataclass(frozen=True)
class FileRule:
    """One `[[files]]` section of an ingest spec.

    Attributes:
        patterns: The glob patterns of the files that the rule applies to.
        options: The options with which those files are read.
        skip: Whether those files are skipped instead.
    """

    patterns: tuple[str, ...]
    options: ReadOptions
    skip: bool = False

    def matches_path(self, path: Path) -> bool:
        """Return whether one of the rule's patterns matches `path`."""
        return matches_any_pattern(path, self.patterns)

    def can_read(self, path: Path) -> bool:
        """Return whether the rule has a reader for `path`.

        A wildcard selects only files of a known format, unless the pattern ends with the file's
        suffix or the rule has a custom reader.
        """
        suffix = (path.suffix or path.name).casefold()
        has_explicit_suffix = any(pattern.casefold().endswith(suffix) for pattern in self.patterns)
        return bool(has_explicit_suffix or self.options.reader or registry.detect_format(path))


@dataclass(frozen=True)
class IngestSpec:
    """A parsed `--spec` file.

    Attributes:
        rules: The `[[files]]` sections in order. The first rule that matches a file applies.
        labels: The pattern and the read options of each label table.
        source: The path of the spec file, or an empty string if there were only flags.
    """

    rules: list[FileRule]
    labels: list[tuple[str, ReadOptions]] = field(default_factory=list)
    source: str = ""

    @classmethod
    def from_file(
        cls, source: str | os.PathLike[str] | None, flags: Mapping[str, Any]
    ) -> IngestSpec:
        """Parse a spec file and combine it with the command's flags.

        Args:
            source: The path of a TOML file. None gives one rule that matches every file.
            flags: Default read options. The top-level keys of the file override them, and the keys
                of a section override both. A `[[labels]]` section inherits only `timezone`.

        Returns:
            The spec.

        Raises:
            InputError: If the TOML, a pattern or an option is invalid.
        """
        if source is None:
            return cls([FileRule(("*",), ReadOptions.from_keywords(**flags))])
        try:
            document = tomllib.loads(Path(source).expanduser().read_text("utf-8-sig"))
            file_sections = _parse_sections(document.pop("files", []), "files")
            label_sections = _parse_sections(document.pop("labels", []), "labels")
            defaults = dict(flags) | document

            rules = []
            for section in file_sections or [_SpecSection(("*",), False, {})]:
                options = ReadOptions.from_keywords(**defaults | section.keywords)
                rules.append(FileRule(section.patterns, options, section.skip))

            label_defaults = {"timezone": defaults.get("timezone")}
            label_tables = []
            for section in label_sections:
                options = ReadOptions.from_keywords(**label_defaults | section.keywords)
                label_tables += [(pattern, options) for pattern in section.patterns]
        except ValueError as error:
            raise InputError(
                f"{source}: {error} (`--dry-run` prints a spec to start from.)"
            ) from None
        return cls(rules, label_tables, os.fspath(source))

    def assign_rules(self, paths: Sequence[Path]) -> list[tuple[Path, int]]:
        """Assign each file to the first rule that matches it, and log the files that have none.

        Args:
            paths: The candidate files.

        Returns:
            Each file to read, with the index of its rule. A label table is included only if its
            rule names channels.

        Raises:
            InputError: If a rule without `skip` is the first match of no file.
        """
        matches = [
            (path, index) for path in paths if (index := self._find_rule_index(path)) is not None
        ]
        used_indices = {index for _, index in matches}
        for index, rule in enumerate(self.rules):
            if index not in used_indices and not rule.skip:
                raise self._make_unmatched_error(rule.patterns, paths)

        handled_paths = set()
        assignments = []
        for path, index in matches:
            rule = self.rules[index]
            if rule.skip:
                handled_paths.add(path)
            elif rule.can_read(path):
                handled_paths.add(path)
                if rule.options.channels or not self._is_label_table(path):
                    assignments.append((path, index))
        self._log_unhandled_files([path for path in paths if path not in handled_paths])
        return assignments

    def find_label_tables(self, paths: Sequence[Path]) -> list[tuple[Path, ReadOptions]]:
        """Return the label tables among `paths`, each with its read options.

        Raises:
            InputError: If the pattern of a `[[labels]]` section matches no file.
        """
        tables = []
        for pattern, options in self.labels:
            matching_paths = [path for path in paths if matches_any_pattern(path, [pattern])]
            if not matching_paths:
                raise self._make_unmatched_error([pattern], paths)
            tables += [(path, options) for path in matching_paths]
        return tables

    def _find_rule_index(self, path: Path) -> int | None:
        indices = (index for index, rule in enumerate(self.rules) if rule.matches_path(path))
        return next(indices, None)

    def _is_label_table(self, path: Path) -> bool:
        return matches_any_pattern(path, [pattern for pattern, _ in self.labels])

    def _log_unhandled_files(self, paths: Sequence[Path]) -> None:
        names = [path.name for path in paths if not self._is_label_table(path)]
        if names:
            reason = f"match no section of {self.source}" if self.source else "have no known format"
            logger.info(f"{len(names)} files {reason}, and are skipped: {format_list(names)}.")

    def _make_unmatched_error(self, patterns: Sequence[str], paths: Sequence[Path]) -> InputError:
        file_names = format_list(path.name for path in paths) or "none"
        return InputError(
            f"{self.source or 'The sources'}: no file is left for the pattern "
            f"'{format_list(patterns)}', among {file_names}. Correct or remove the pattern."
        )


class _SpecSection(NamedTuple):
    patterns: tuple[str, ...]
    skip: bool
    keywords: dict[str, Any]


def _parse_sections(sections: Any, section_name: str) -> list[_SpecSection]:
    """Return the parsed `[[section_name]]` sections, or raise ValueError if one has no pattern."""
    message = f'each [[{section_name}]] section needs a pattern, such as match = "*.csv".'
    if not isinstance(sections, list) or not all(isinstance(item, dict) for item in sections):
        raise ValueError(message)
    parsed = []
    for keywords in sections:
        match = keywords.pop("match", "")
        patterns = tuple(match) if isinstance(match, list) else (match,)
        if not patterns or not all(isinstance(item, str) and item.strip("./") for item in patterns):
            raise ValueError(message)
        skip = bool(keywords.pop("skip", False))
        parsed.append(_SpecSection(patterns, skip, keywords))
    return parsed
