"""Selecting and naming the channels of a recording."""

import re
from dataclasses import replace

from wfm_jax.core.errors import InputError
from wfm_jax.core.names import (
    find_name,
    get_canonical_channel_name,
    is_count,
    normalize_name,
    split_unit,
)
from wfm_jax.readers.options import ReadOptions, replace_missing_codes
from wfm_jax.readers.recording import AXES, Channel, Recording

_PLACEHOLDER_NAME_PATTERN = re.compile(r"(column|channel|signal|sig|arr|value)s?_?\d*")
# Channels such as `ppg_quality` describe a signal and are not the signal.
_AUXILIARY_NAME_PATTERN = re.compile(
    r"(^|_)(quality|sqi|flag|off|on|valid|status|time|ts|hr|rate|peaks?)(_|$)"
)
_SIGNAL_NAME_PATTERNS = {
    "ppg": re.compile(r"(.*_)?(ppg|pleth|bvp).*"),
    "ecg": re.compile(r"(.*_)?(ecg|ekg|lead).*|(ml)?i{1,3}|av[rlf]|v\d?|mcl\d?"),
}


def matches_signal(signal: str, name: str) -> bool:
    """Return whether `name` is a usual channel name for `signal`, which is `ppg` or `ecg`."""
    return bool(_SIGNAL_NAME_PATTERNS[signal].fullmatch(normalize_name(name)))


def select_channels(recording: Recording, options: ReadOptions, signal: str = "") -> Recording:
    """Select channels, and apply the user's names, units, missing-value codes and `--sum`.

    Args:
        recording: A recording as its reader yields it.
        options: The user's options. Requested channels that `recording` lacks are skipped.
        signal: The `segments.signal` that decides the selection if `options` request no channels.
            If it is empty too, all channels are selected.

    Returns:
        `recording` with the selected channels, under their canonical names.

    Raises:
        InputError: If two selected channels have the same name.
    """
    if options.channels:
        selection = _select_requested(recording.channels, options)
    else:
        selection = _select_for_signal(recording.channels, signal)
    channels = tuple(_apply_options(header, channel, options) for header, channel in selection)
    names = [channel.name for channel in channels]
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise InputError(
            f"{recording.source}: two channels are named '{duplicate}'. Select one with --channels."
        )
    return replace(recording, channels=channels)


def _select_requested(
    channels: tuple[Channel, ...], options: ReadOptions
) -> list[tuple[str, Channel]]:
    """Return each of `channels` that `options` request, with its new header."""
    names = [channel.name for channel in channels]
    return [
        (header, channels[names.index(name)])
        for header, column in options.requested_channels
        if (name := find_name(column, names))
    ]


def _select_for_signal(channels: tuple[Channel, ...], signal: str) -> list[tuple[str, Channel]]:
    """Return each of `channels` that carries `signal`, with its new header or "" for none."""
    if not signal:
        return [("", channel) for channel in channels]
    headers = AXES if signal == "acceleration" else (signal,)
    are_unnamed = all(_PLACEHOLDER_NAME_PATTERN.fullmatch(channel.name) for channel in channels)
    if are_unnamed and len(channels) == len(headers):
        return list(zip(headers, channels, strict=True))
    if signal == "acceleration":
        return [
            (axis, channel)
            for axis in AXES
            for channel in channels
            if get_canonical_channel_name(channel.name) == axis
        ]
    candidates = [
        channel
        for channel in channels
        if matches_signal(signal, channel.name)
        and not _AUXILIARY_NAME_PATTERN.search(normalize_name(channel.name))
    ]
    # Prefer a channel with the signal's exact name, and otherwise take the first candidate.
    candidates.sort(key=lambda channel: get_canonical_channel_name(channel.name) != signal)
    return [(signal, channel) for channel in candidates[:1]]


def _apply_options(header: str, channel: Channel, options: ReadOptions) -> Channel:
    """Return `channel` under `header`, if not empty, with the `options` that refer to it."""
    name, unit = split_unit(header) if header else (channel.name, "")
    canonical_name = get_canonical_channel_name(name)

    def refers_to_channel(query: str) -> bool:
        return bool(find_name(query, [canonical_name]) or find_name(query, [channel.name]))

    # Entries are `CHANNEL=VALUE` or `VALUE`. A bare unit applies only to channels without one.
    for entry in options.units:
        target, _, stated_unit = entry.rpartition("=")
        applies = refers_to_channel(target) if target else not (unit or channel.unit)
        if applies:
            unit = stated_unit
    missing_codes = []
    for entry in options.missing:
        target, _, code = entry.rpartition("=")
        if not target or refers_to_channel(target):
            missing_codes.append(code)

    if options.sum:
        summed = any(map(refers_to_channel, options.sum))
    else:
        is_renamed = normalize_name(name) != normalize_name(channel.name)
        summed = channel.summed or (is_renamed and is_count(header))
    return replace(
        channel,
        name=canonical_name,
        unit=unit or channel.unit,
        values=replace_missing_codes(channel.values, missing_codes),
        summed=summed,
    )
