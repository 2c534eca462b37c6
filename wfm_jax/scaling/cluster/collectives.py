"""The collective operations of a compiled program, parsed from its HLO text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_ENTRY_NAME = re.compile(r"^ENTRY %?([\w.-]+)", re.MULTILINE)
_COLLECTIVE = re.compile(
    r" = (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALL = re.compile(r" (?:while|call)\(.*?(?:body|to_apply)=%?([\w.-]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_PREDICATE_BITS = 8


class Collective(NamedTuple):
    """One collective instruction.

    Attributes:
        kind: Its HLO opcode, such as `all-reduce`.
        shapes: The shape of each of its results.
        sent_bytes: The bytes that each device sends per execution of the program, under a ring
            algorithm, over all iterations of the enclosing loops.
    """

    kind: str
    shapes: list[tuple[int, ...]]
    sent_bytes: float


def parse_collectives(hlo: str, device_count: int) -> list[Collective]:
    """Return the collectives in `hlo`, the text of a program for `device_count` devices."""
    computations = dict(_COMPUTATION.findall(hlo))
    (entry_name,) = _ENTRY_NAME.findall(hlo)

    def walk_computation(name: str, execution_count: int) -> Iterator[Collective]:
        for line in computations[name].splitlines():
            if match := _COLLECTIVE.search(line):
                result_type, kind = match.groups()
                shapes, result_bytes = _parse_result_type(result_type)
                factor = _get_ring_factor(kind, _parse_group_size(line, device_count))
                yield Collective(kind, shapes, execution_count * result_bytes * factor)
            elif call := _CALL.search(line):
                trip_count = _TRIP_COUNT.search(line)
                iteration_count = int(trip_count[1]) if trip_count else 1
                yield from walk_computation(call[1], execution_count * iteration_count)

    return list(walk_computation(entry_name, 1))


def _parse_result_type(result_type: str) -> tuple[list[tuple[int, ...]], float]:
    """Return the shapes and total bytes of the arrays in a type such as `(f32[2,3], pred[])`."""
    shapes = []
    total_bytes = 0.0
    for bits, dimensions in _ARRAY_TYPE.findall(result_type):
        shape = tuple(int(size) for size in dimensions.split(",") if size)
        shapes.append(shape)
        total_bytes += math.prod(shape) * int(bits or _PREDICATE_BITS) / 8
    return shapes, total_bytes


def _get_ring_factor(kind: str, group_size: int) -> float:
    """Return the bytes that a device sends per byte of the result, in a ring of `group_size`."""
    remote_fraction = (group_size - 1) / group_size
    match kind:
        case "all-reduce":
            return 2 * remote_fraction
        case "reduce-scatter":
            return group_size - 1
        case "collective-permute":
            return 1
        case _:
            return remote_fraction


def _parse_group_size(line: str, device_count: int) -> int:
    """Return the size of a replica group, which XLA prints as a list, an iota or mesh axes."""
    if id_list := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return id_list[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(iota[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line):
        axis_sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(subaxis_size or axis_sizes[axis]) for axis, subaxis_size in axes)
    return device_count
