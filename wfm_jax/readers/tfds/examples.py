"""Decodes the examples of a prepared TFDS dataset to NumPy arrays, without TensorFlow."""

import itertools
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from wfm_jax.core.errors import InputError

type Example = dict[str, np.ndarray]
"""A scalar, `[samples]` or `[columns, samples]` array for each flat name, such as `sensors/hr`."""

_MAX_FEATURE_RANK = 2
_MAX_CAUSE_CHARACTERS = 200
_TFRECORD_LENGTH_BYTES = 8
_TFRECORD_CHECKSUM_BYTES = 4


@contextmanager
def translate_decode_errors(path: Path) -> Generator[None]:
    """Convert any exception in the context to an InputError that names `path`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # TFDS, protobuf, zlib and the record readers share no base class.
        # Some of TFDS's exception handlers import TensorFlow, which hides the original error.
        cause = error
        while isinstance(cause, ImportError) and isinstance(cause.__context__, Exception):
            cause = cause.__context__
        description = " ".join(str(cause).split())[:_MAX_CAUSE_CHARACTERS]
        raise InputError(
            f"{path} is corrupt, or cannot be read without TensorFlow ({description}). "
            "Prepare it again, as array_record."
        ) from None


class FeatureDecoder:
    """Decodes the tensor features of rank 2 or less. It skips images, video and nested datasets.

    Args:
        tfds: The `tensorflow_datasets` module.
        features: The dataset's feature tree.

    Attributes:
        shapes: The declared shape of each feature by flat name, with None for a variable axis.
        dtype_kinds: The NumPy dtype kind of each feature. A class label is text, `U`.
    """

    def __init__(self, tfds: Any, features: Any) -> None:
        self.shapes: dict[str, tuple[int | None, ...]] = {}
        self.dtype_kinds: dict[str, str] = {}
        self._class_names: dict[str, np.ndarray] = {}
        self._key_paths: dict[str, tuple[str, ...]] = {}
        self._feature_types = tfds.features
        self._supported_features = self._prune_features(features, key_path=(), outer_shape=())

    def decode_record(self, record: bytes) -> Example:
        """Return the example that `record` serializes."""
        nested_example = self._supported_features.deserialize_example_np(record)
        example = {}
        for name, key_path in self._key_paths.items():
            value = nested_example
            for key in key_path:
                value = value.get(key)
            example[name] = self._convert_value(name, value)
        return example

    def _prune_features(
        self, feature: Any, key_path: tuple[str, ...], outer_shape: tuple[int | None, ...]
    ) -> Any:
        """Return `feature` without its unsupported leaves, or None, and register the others."""
        types = self._feature_types
        if type(feature) is types.Sequence:
            element = self._prune_features(feature.feature, key_path, (*outer_shape, None))
            return None if element is None else types.Sequence(element)
        if isinstance(feature, types.FeaturesDict):
            children = {}
            # TFDS restores the keys in an order that differs between processes.
            for key in sorted(feature.keys()):
                child = self._prune_features(feature[key], (*key_path, key), outer_shape)
                if child is not None:
                    children[key] = child
            return types.FeaturesDict(children)
        if not isinstance(feature, types.Tensor):
            return None
        shape = (*outer_shape, *feature.shape)
        if len(shape) > _MAX_FEATURE_RANK:
            return None
        name = "/".join(key_path)
        self._key_paths[name] = key_path
        self.shapes[name] = shape
        self.dtype_kinds[name] = np.dtype(feature.np_dtype).kind
        if isinstance(feature, types.ClassLabel):
            self.dtype_kinds[name] = "U"
            self._class_names[name] = np.array([*feature.names, ""])  # Index -1 means unlabeled.
        return feature

    def _convert_value(self, name: str, value: Any) -> np.ndarray:
        """Return `value` as an array, with class indices and bytes as text, and time last."""
        shape = self.shapes[name]
        if value is None:  # The feature is optional, and absent from this example.
            return np.empty([0] * len(shape)) if shape else np.asarray("")
        array = np.asarray(value, object if self.dtype_kinds[name] == "O" else None)
        if name in self._class_names:
            array = np.asarray(self._class_names[name][array])
        elif array.dtype == object:
            array = np.vectorize(lambda text: text.decode(errors="replace"), [str])(array)
        if len(shape) < 2:
            return array
        # Time is the variable axis, even in a short example, or else the longer axis.
        sizes = [size or np.inf for size in shape] if any(shape) else array.shape
        return array.T if sizes[0] >= sizes[-1] else array


def iterate_examples(
    path: Path, builder: Any, split: str, decoder: FeatureDecoder
) -> Iterator[Example]:
    """Read one split of a dataset in order.

    Args:
        path: The dataset's directory, for messages.
        builder: The TFDS builder of that directory.
        split: The name of the split.
        decoder: The decoder of the dataset's features.

    Yields:
        Each example.

    Raises:
        InputError: If a shard is missing or corrupt.
    """
    with translate_decode_errors(path):
        split_info = builder.info.splits[split]
        if not split_info.num_examples:
            return
        shards = [
            (Path(instruction.filename), instruction.examples_in_shard)
            for instruction in split_info.file_instructions
        ]
        for shard_path, _ in shards:
            if not shard_path.is_file():
                raise InputError(
                    f"{shard_path} is missing. Restore it, or prepare the dataset again."
                )
        if builder.info.file_format is None or builder.info.file_format.value == "tfrecord":
            records = itertools.chain.from_iterable(itertools.starmap(_read_tfrecords, shards))
        else:
            data_source = builder.as_data_source(split).data_source
            records = (data_source[index] for index in range(len(data_source)))
        yield from map(decoder.decode_record, records)


def _read_tfrecords(path: Path, record_count: int) -> Iterator[bytes]:
    """Yield the records of a TFRecord file, which TFDS can read only through TensorFlow.

    A record is stored as its length, a checksum, its data and a checksum. Neither is verified.
    """
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        for _ in range(record_count):
            header = file.read(_TFRECORD_LENGTH_BYTES + _TFRECORD_CHECKSUM_BYTES)
            length = int.from_bytes(header[:_TFRECORD_LENGTH_BYTES], "little")
            if file.tell() + length + _TFRECORD_CHECKSUM_BYTES > file_bytes:
                raise InputError(f"{path} is corrupt or truncated. Copy it again.")
            yield file.read(length)
            file.seek(_TFRECORD_CHECKSUM_BYTES, os.SEEK_CUR)
