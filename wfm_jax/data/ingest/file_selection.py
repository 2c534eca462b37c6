"""Selection of the staged files that enter a dataset, and validation of requested channels."""

from collections.abc import Sequence
from typing import NamedTuple

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import resolve_name
from wfm_jax.data.ingest.staging import MAX_BINS_PER_SAMPLE, StagedFile
from wfm_jax.readers.ingest_spec import IngestSpec
from wfm_jax.readers.options import ReadOptions
from wfm_jax.signals.preprocessing import Preprocessing


class FileSelection(NamedTuple):
    """The `usable` files, and the reason for each `unreadable` or `skipped` one by source path."""

    usable: list[StagedFile]
    unreadable: dict[str, str]
    skipped: dict[str, str]


def select_files(
    staged_files: Sequence[StagedFile],
    spec: IngestSpec,
    options: ReadOptions,
    preprocessing: Preprocessing,
) -> FileSelection:
    """Exclude files that are unreadable, have no selected channel or are sampled too slowly.

    Args:
        staged_files: All staged files.
        spec: The ingest spec that they were read with.
        options: The command-line options alone.
        preprocessing: Settings that define the grid.

    Raises:
        InputError: If no file remains, or an option names a channel that no file has.
    """
    unreadable = {
        staged.metadata.source: staged.metadata.error
        for staged in staged_files
        if staged.metadata.error
    }
    readable = [staged for staged in staged_files if not staged.metadata.error]
    if not readable:
        message = next(iter(unreadable.values()), "No file is left to read.")
        if len(staged_files) > 1:
            message += f" The {len(staged_files) - 1} other files cannot be read either."
        raise InputError(message)
    _check_channel_names(readable, spec, options)
    preprocessing.check_sample_rate(max(staged.metadata.fastest_hz for staged in readable))

    skipped = {}
    min_rate_hz = preprocessing.rate_hz / MAX_BINS_PER_SAMPLE
    for metadata, _, rule_index in readable:
        if not metadata.units and not metadata.labels:
            available = format_list(metadata.offered) or "text"
            skipped[metadata.source] = f"has none of the channels, only {available}"
        elif 0 < metadata.fastest_hz < min_rate_hz and not spec.rules[rule_index].options.channels:
            skipped[metadata.source] = f"too slow: a sample every {1 / metadata.fastest_hz:g} s"
    if len(skipped) == len(readable):
        source, reason = next(iter(skipped.items()))
        raise InputError(f"{source} {reason}. Name them with --channels, as NAME or NAME=COLUMN.")
    usable = [staged for staged in readable if staged.metadata.source not in skipped]
    return FileSelection(usable, unreadable, skipped)


def _check_channel_names(
    staged_files: Sequence[StagedFile], spec: IngestSpec, options: ReadOptions
) -> None:
    """Raise InputError for a misspelled channel, which would otherwise be treated as absent."""
    all_names = _list_channel_names(staged_files)
    for rule_index, rule in enumerate(spec.rules):
        rule_files = [staged for staged in staged_files if staged.rule_index == rule_index]
        rule_names = _list_channel_names(rule_files)
        if not rule_names:
            continue
        for _, column in rule.options.requested_channels:
            resolve_name(column, rule_names, "channel", rule_files[0].metadata.source)
        assignments_by_flag = {"--missing": rule.options.missing, "--units": rule.options.units}
        for flag, assignments in assignments_by_flag.items():
            for assignment in assignments:
                if name := assignment.rpartition("=")[0]:
                    resolve_name(name, all_names, "channel", flag)
    for name in options.sum:
        if name != "none":
            resolve_name(name, all_names, "channel", "--sum")


def _list_channel_names(staged_files: Sequence[StagedFile]) -> list[str]:
    names: dict[str, None] = {}
    for staged in staged_files:
        names |= dict.fromkeys([*staged.metadata.offered, *staged.metadata.units])
    return list(names)
