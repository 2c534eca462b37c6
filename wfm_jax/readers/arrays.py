"""The reader for NumPy files.

An `.npz` file has a `[subjects, samples]` array for each channel, and optionally `[subjects]`
arrays of metadata. A single array, as in an `.npy` file, may also have a channel axis.
"""

import math
import tokenize
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from numpy.lib import format as npy_format

from wfm_jax.core.errors import AmbiguousInputError, InputError
from wfm_jax.core.names import find_name, resolve_name
from wfm_jax.readers import limits
from wfm_jax.readers.containers import READ_ERRORS
from wfm_jax.readers.options import ReadOptions, replace_missing_codes
from wfm_jax.readers.recording import LABEL_COLUMNS, Recording
from wfm_jax.readers.tables.table_reader import make_table

_MAX_CHANNEL_AXIS_LENGTH = 64
_MAX_READ_BYTES = 2**26


class _ArrayStream:
    """Reads the elements of an `.npy` file sequentially, in row-major order."""

    def __init__(self, file: IO[bytes]) -> None:
        if npy_format.read_magic(file) == (1, 0):
            header = npy_format.read_array_header_1_0(file)
        else:
            header = npy_format.read_array_header_2_0(file)
        self.shape, is_fortran_order, self.dtype = header
        if self.dtype.hasobject:
            raise ValueError("it holds Python objects")
        self._file = file
        self._buffer: np.ndarray | None = None
        if is_fortran_order and len(self.shape) > 1:
            self._buffer = self.read_all().reshape(self.shape, order="F").ravel()

    def read_all(self) -> np.ndarray:
        """Return the whole array, flattened."""
        return self.read_elements(math.prod(self.shape))

    def read_elements(self, count: int) -> np.ndarray:
        """Return the next `count` elements."""
        if self._buffer is not None:
            elements = self._buffer[:count]
            self._buffer = self._buffer[count:]
            return elements
        remaining_bytes = int(count) * self.dtype.itemsize
        blocks = []
        # Bounded reads avoid a huge allocation if the header overstates the shape.
        while remaining_bytes > 0:
            block = self._file.read(min(remaining_bytes, _MAX_READ_BYTES))
            if not block:
                break
            blocks.append(block)
            remaining_bytes -= len(block)
        return np.frombuffer(b"".join(blocks), self.dtype, int(count))


class _ArrayLayout(NamedTuple):
    """The meaning of the axes of each signal array. A row is one recording."""

    row_count: int
    channels_per_array: int
    sample_count: int
    channels_last: bool


def can_read(path: Path) -> bool:
    """Return whether `path` is an `.npz` or `.npy` file."""
    return path.suffix.lower() in (".npz", ".npy") and path.is_file()


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the recordings in the NumPy file `path`, which are sampled at `options.rate`.

    Raises:
        InputError: If the file is corrupt, `options.rate` is not set, or the shapes are invalid.
    """
    try:
        with ExitStack() as stack:
            arrays = _open_arrays(path, stack)
            if not arrays:
                raise InputError(f"{path} is empty: it has no arrays. Remove or replace it.")
            if not options.rate:
                raise AmbiguousInputError(
                    f"{path}: arrays have no timestamps. Pass --rate, such as 1/60 for minutes."
                )
            yield from _generate_recordings(path, arrays, options, options.rate)
    except InputError:
        raise
    except (*READ_ERRORS, tokenize.TokenError) as error:
        raise InputError(
            f"{path} is empty, corrupt or holds Python objects ({error}). "
            "Save it with np.savez, and convert text with .astype(str)."
        ) from None


def _open_arrays(path: Path, stack: ExitStack) -> dict[str, _ArrayStream]:
    if path.suffix.lower() == ".npy":
        return {"column": _ArrayStream(stack.enter_context(path.open("rb")))}
    archive = stack.enter_context(limits.open_zip(path))
    return {
        name.removesuffix(".npy"): _ArrayStream(stack.enter_context(archive.open(name)))
        for name in archive.namelist()
        if name.endswith(".npy")
    }


def _generate_recordings(
    path: Path, arrays: dict[str, _ArrayStream], options: ReadOptions, rate_hz: float
) -> Iterator[Recording]:
    mask_name = options.observed and resolve_name(options.observed, list(arrays), "array", path)
    signal_names = _select_signal_names(path, arrays, mask_name, options)
    signals = [arrays[name] for name in signal_names]
    mask = arrays[mask_name] if mask_name else None
    layout = _infer_layout(path, signals[0].shape, len(signals) == 1, options)
    subject_ids, meets_conditions, labels = _read_metadata(path, arrays, layout.row_count, options)
    headers = _get_channel_headers(path, signal_names, layout, options)

    for row, subject_id in enumerate(subject_ids):
        row_chunks = _read_row_chunks(signals, mask, layout, options)
        for chunk_index, (first_sample, columns) in enumerate(row_chunks):
            channels = tuple(
                options.make_channel(header, values, rate_hz, offset_s=first_sample / rate_hz)
                for header, values in zip(headers, columns, strict=True)
            )
            row_labels = None
            if chunk_index == 0:
                row_labels = _make_constant_labels(labels.iloc[row], layout.sample_count / rate_hz)
            yield Recording(
                subject_id,
                str(path),
                channels,
                stretch=row,
                labels=row_labels,
                excluded=not meets_conditions[row],
            )


def _read_row_chunks(
    signals: list[_ArrayStream],
    mask: _ArrayStream | None,
    layout: _ArrayLayout,
    options: ReadOptions,
) -> Iterator[tuple[int, list[Float[np.ndarray, " _"]]]]:
    """Yield each chunk of the next row: the index of its first sample and each channel's values.

    If the channel axis precedes the sample axis, channels are stored one after another, so all
    but one channel of a chunk are empty.
    """
    channel_count = layout.channels_per_array
    for channel_index in range(1 if layout.channels_last else channel_count):
        for first_sample in range(0, layout.sample_count, limits.CHUNK_SAMPLES):
            element_count = min(limits.CHUNK_SAMPLES, layout.sample_count - first_sample)
            if layout.channels_last:
                element_count *= channel_count
            observed = np.nan_to_num(mask.read_elements(element_count)) != 0 if mask else True
            columns = [
                _mask_values(signal.read_elements(element_count), observed, options)
                for signal in signals
            ]
            if layout.channels_last:
                columns = list(columns[0].reshape(-1, channel_count).T)
            elif channel_count > 1:
                (values,) = columns
                columns = [values[:0]] * channel_count
                columns[channel_index] = values
            yield first_sample, columns


def _mask_values(
    values: np.ndarray, observed: Bool[np.ndarray, " N"] | bool, options: ReadOptions
) -> Float[np.ndarray, " N"]:
    is_valid = observed & np.isfinite(values)
    return np.where(is_valid, replace_missing_codes(values, options.missing), np.nan)


def _make_constant_labels(labels: pd.Series, duration_s: float) -> pd.DataFrame | None:
    rows = [(0.0, duration_s, name, value) for name, value in labels.dropna().items()]
    return pd.DataFrame(rows, columns=list(LABEL_COLUMNS)) if rows else None


def _get_channel_headers(
    path: Path, signal_names: list[str], layout: _ArrayLayout, options: ReadOptions
) -> list[str]:
    if options.names:
        headers = list(options.names)
    elif layout.channels_per_array > 1:
        headers = [f"{signal_names[0]}{index + 1}" for index in range(layout.channels_per_array)]
    else:
        headers = signal_names
    channel_count = layout.channels_per_array * len(signal_names)
    if len(headers) != channel_count:
        raise InputError(f"{path} has {channel_count} channels, but --names gives {len(headers)}.")
    return headers


def _select_signal_names(
    path: Path, arrays: dict[str, _ArrayStream], mask_name: str | None, options: ReadOptions
) -> list[str]:
    """Return the arrays in `--channels`, or else all numeric arrays of the highest rank."""
    max_rank = max(len(array.shape) for array in arrays.values())
    candidates = {
        name: array
        for name, array in arrays.items()
        if len(array.shape) == max_rank and name != mask_name
    }
    requested = (find_name(column, list(candidates)) for _, column in options.requested_channels)
    names = list(dict.fromkeys(filter(None, requested)))
    if not names:
        names = [name for name, array in candidates.items() if array.dtype.kind in "iuf"]

    selected = {name: arrays[name] for name in (*names, mask_name) if name}
    shapes = {name: array.shape for name, array in selected.items()}
    is_numeric = all(array.dtype.kind in "biuf" for array in selected.values())
    has_one_shape = len(set(shapes.values())) <= 1
    if not (names and is_numeric and has_one_shape and max_rank) or 0 in shapes[names[0]]:
        raise InputError(
            f"{path}: channels must be numeric arrays with one shape, [subjects, samples], not "
            f"{shapes}. Name them with --channels."
        )

    boolean_names = [name for name, array in candidates.items() if array.dtype == bool]
    if boolean_names and not options.observed and not options.channels:
        raise AmbiguousInputError(
            f"{path}: '{boolean_names[0]}' looks like a mask. Pass --observed {boolean_names[0]} "
            "if it marks the observed samples, or name the channels with --channels."
        )
    return names


def _infer_layout(
    path: Path, shape: tuple[int, ...], is_only_signal: bool, options: ReadOptions
) -> _ArrayLayout:
    """Interpret the `shape` of a signal array. It has a channel axis only if `is_only_signal`."""
    if len(shape) == 2 and is_only_signal and min(shape) <= _MAX_CHANNEL_AXIS_LENGTH:
        if shape[1] < shape[0] or len(options.names) == shape[0]:
            shape = (1, *shape)
        elif shape[0] > 1 and path.suffix.lower() == ".npy" and len(options.names) != 1:
            raise AmbiguousInputError(
                f"{path}: its {shape[0]} rows could be subjects or channels. Pass --names with "
                "one name if they are subjects, or with a name for each channel."
            )
    if len(shape) < 3:
        row_count = shape[0] if len(shape) == 2 else 1
        return _ArrayLayout(row_count, 1, shape[-1], channels_last=False)
    if len(shape) > 3 or not is_only_signal or min(shape[1:]) > _MAX_CHANNEL_AXIS_LENGTH:
        raise InputError(
            f"{path}: expected one array of [subjects, channels, samples], not {shape}."
        )
    return _ArrayLayout(shape[0], min(shape[1:]), max(shape[1:]), channels_last=shape[2] < shape[1])


def _read_metadata(
    path: Path, arrays: dict[str, _ArrayStream], row_count: int, options: ReadOptions
) -> tuple[list[str], Bool[np.ndarray, " R"], pd.DataFrame]:
    """Return each row's subject ID, whether it meets `--where`, and its `--label-columns`."""
    columns = {
        name: np.resize(array.read_all(), row_count)
        for name, array in arrays.items()
        if array.shape in ((row_count,), ())
    }
    id_name = find_name(options.subject or "subject", list(arrays))
    if id_name and id_name not in columns:
        raise InputError(
            f"{path}: '{id_name}' has the shape {arrays[id_name].shape}, but the signals are read "
            f"as {row_count} recordings. Give one id for each row of [subjects, channels, samples]."
        )
    decoded_columns = {
        name: values.astype(str) if values.dtype.kind == "S" else values
        for name, values in columns.items()
    }
    table = make_table(pd.DataFrame(decoded_columns, index=range(row_count)), str(path))

    if subject_column := options.subject or find_name("subject", table.column_names):
        subject_ids = table.get_ids(subject_column).tolist()
    elif row_count == 1 or options.subject_from:
        subject_ids = [options.subject_of(path)] * row_count
    else:
        stem = options.subject_of(path)
        subject_ids = [f"{stem}-{row}" for row in range(row_count)]
    label_columns = {name: table.get_text(name) for name in options.label_columns}
    labels = pd.DataFrame(label_columns, table.frame.index)
    return subject_ids, table.match_conditions(options.where), labels
