"""Merging of the channel lists of several files or datasets."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from wfm_jax.core.errors import InputError
from wfm_jax.readers.recording import AXES


class ChannelSchema(NamedTuple):
    """The channels of one file or dataset.

    Attributes:
        source: Name of the file or dataset, for error messages.
        units: Unit of each channel, or an empty string if none is stated.
        summed: Names of the count channels.
        rescaled: Names of the channels that were converted from another unit.
    """

    source: str
    units: Mapping[str, str]
    summed: Collection[str]
    rescaled: Collection[str] = ()


def merge_channel_schemas(schemas: Iterable[ChannelSchema]) -> list[dict[str, str]]:
    """Return the `name` and `unit` of each channel in any of `schemas`.

    Acceleration axes come first, then the other channels in order of first appearance.

    Raises:
        InputError: If two schemas disagree on a channel's unit or on whether it is a count, or
            one converts a channel's unit and another states none.
    """
    units: dict[str, str] = {}
    # The first source in which each channel has each property.
    summed_in: dict[str, str] = {}
    averaged_in: dict[str, str] = {}
    rescaled_in: dict[str, str] = {}
    unitless_in: dict[str, str] = {}
    for schema in schemas:
        for name, unit in schema.units.items():
            units[name] = units.get(name) or unit
            if unit not in ("", units[name]):
                raise InputError(
                    f"{schema.source}: '{name}' is in {unit}, but in {units[name]} elsewhere, and "
                    "wfm_jax has no conversion between them. Convert one of them."
                )

            aggregated_in = summed_in if name in schema.summed else averaged_in
            aggregated_in.setdefault(name, schema.source)
            if name in summed_in and name in averaged_in:
                raise InputError(
                    f"'{name}' is a count in {summed_in[name]} and a level in "
                    f"{averaged_in[name]}. Name the count channels with --sum."
                )

            if name in schema.rescaled:
                rescaled_in.setdefault(name, schema.source)
            elif not unit:
                unitless_in.setdefault(name, schema.source)
            if name in rescaled_in and name in unitless_in:
                raise InputError(
                    f"'{name}' of {rescaled_in[name]} was converted to {units[name]}, but "
                    f"{unitless_in[name]} states no unit for it. Pass --units {name}=UNIT."
                )
    axes = [name for name in AXES if name in units]
    others = [name for name in units if name not in AXES]
    return [{"name": name, "unit": units[name]} for name in axes + others]
