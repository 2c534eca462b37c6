"""Writes the ingest spec of `--dry-run`, which states every option that ingest would infer."""

import functools
import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import tomli_w

from wfm_jax.core.errors import AmbiguousInputError, InputError
from wfm_jax.core.logging import make_progress_bar
from wfm_jax.readers import registry
from wfm_jax.readers.ingest_spec import IngestSpec, matches_any_pattern
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.tables import sensor_table

_MAX_RATE_DENOMINATOR = 10**6


def infer_spec_toml(
    spec: IngestSpec, paths: Sequence[Path], min_rate_hz: float, signal: str
) -> str:
    """Infer the read options of each file, and format them as an ingest spec.

    Args:
        spec: The options that the user has given so far.
        paths: The input files.
        min_rate_hz: A table that is sampled more slowly gets `skip = true`, unless the user named
            its channels.
        signal: The recipe's waveform, such as `ppg`, or an empty string. If it is set, the recipe
            selects the channels, so the spec does not list them.

    Returns:
        The spec as TOML. Files with identical options share a section.
    """
    paths_by_body: dict[str, list[Path]] = defaultdict(list)
    for path, rule_index in make_progress_bar(spec.assign_rules(paths), desc="files"):
        options = spec.rules[rule_index].options
        keywords, comment = _infer_section(path, options, min_rate_hz, signal)
        comment_line = f"# {' '.join(comment.split())}\n" if comment else ""
        paths_by_body[comment_line + tomli_w.dumps(keywords)].append(path)

    sections = []
    for body, section_paths in paths_by_body.items():
        match_line = tomli_w.dumps({"match": _choose_patterns(section_paths, paths)})
        sections.append(f"[[files]]\n{match_line}{body}")
    for pattern, options in spec.labels:
        body = tomli_w.dumps({"match": pattern} | _serialize_options(options))
        sections.append(f"[[labels]]\n{body}")
    return "\n".join(sections)


def _choose_patterns(section_paths: list[Path], all_paths: Sequence[Path]) -> str | list[str]:
    """Return the most general patterns that match `section_paths` and no other of `all_paths`."""
    other_paths = set(all_paths) - set(section_paths)

    @functools.cache
    def is_exclusive(pattern: str) -> bool:
        return not any(matches_any_pattern(path, [pattern]) for path in other_paths)

    patterns = []
    for path in section_paths:
        candidates = _list_wildcard_patterns(path) if len(section_paths) > 1 else []
        candidates.append(glob.escape(path.name))
        absolute_pattern = glob.escape(path.absolute().as_posix())
        patterns.append(next(filter(is_exclusive, candidates), absolute_pattern))
    patterns = list(dict.fromkeys(patterns))
    return patterns[0] if len(patterns) == 1 else patterns


def _list_wildcard_patterns(path: Path) -> list[str]:
    """Return wildcard patterns that match `path`, in order of preference."""
    patterns = [f"*{path.suffix}"] if path.suffix else []
    patterns.append(re.sub(r"\d+", "*", glob.escape(path.name)))
    if path.parent.name:
        patterns += [f"{glob.escape(path.parent.name)}/{pattern}" for pattern in patterns]
    return patterns


def _infer_section(
    path: Path, options: ReadOptions, min_rate_hz: float, signal: str
) -> tuple[dict[str, Any], str]:
    """Return the keys of the `[[files]]` section for `path`, and a comment to put above them."""
    if options.reader or registry.detect_format(path) not in (sensor_table, None):
        return _serialize_options(options), ""
    try:
        inferred_options, rate_hz = sensor_table.infer_options(path, options)
    except AmbiguousInputError as error:
        return _serialize_options(options), str(error)
    except InputError as error:
        return _serialize_options(options) | {"skip": True}, str(error)
    if signal:
        inferred_options = replace(inferred_options, channels=options.channels, sum=options.sum)
    keywords = _serialize_options(inferred_options)
    if 0 < rate_hz < min_rate_hz and not options.channels:
        return keywords | {"skip": True}, "Too slow for the recipe's grid."
    return keywords, ""


def _serialize_options(options: ReadOptions) -> dict[str, Any]:
    """Return the options that are set, as the keys and values of a spec."""
    keywords: dict[str, Any] = {}
    for key, value in asdict(options).items():
        if value and key != "expected_hz":
            keywords[key] = ", ".join(value) if isinstance(value, list | tuple) else value
    if options.rate and 0 < options.rate < 1:
        keywords["rate"] = str(Fraction(options.rate).limit_denominator(_MAX_RATE_DENOMINATOR))
    return keywords
