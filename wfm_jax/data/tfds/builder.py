"""The base class of the TFDS builders."""

import abc
import fnmatch
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.imports import import_extra
from wfm_jax.core.logging import make_progress_bar
from wfm_jax.readers.tfds.reader import METADATA_KEY

tfds: Any = import_extra("tensorflow_datasets", "tfds")

SHARD_EXAMPLES = 256
"""Examples in one shard. TFDS holds all of them in memory until the shard is written."""

type Example = dict[str, Any]


class Builder(tfds.core.dataset_builder.ShardBasedBuilder):
    """A builder of one split, `train`, in the publisher's order.

    It writes shard by shard, since TFDS's shuffler requires TensorFlow above 1,000 MiB. A
    subclass's docstring is stored as the dataset's description.

    Attributes:
        RATE_HZ: Sample rate of all channels.
        UNITS: Unit of each channel. A channel that an example lacks is stored with no samples.
        MASK: Name of the Boolean feature that marks observed samples, if there is one.
        LABELS: Type of each label, `float` or `str`. A label that an example lacks is stored as
            NaN or as an empty string.
    """

    VERSION = tfds.core.Version("1.0.0")
    RATE_HZ: ClassVar[float]
    UNITS: ClassVar[Mapping[str, str]]
    MASK: ClassVar[str | None] = None
    LABELS: ClassVar[Mapping[str, type]]

    def __init__(self, *, file_format: str | None = None, **options: Any) -> None:
        super().__init__(file_format=file_format or "array_record", **options)

    @abc.abstractmethod
    def read_examples(self, directory: Path) -> tuple[int, Iterator[Example]]:
        """Return the approximate number of examples in `directory`, and an iterator over them."""

    def find_files(self, directory: Path, *patterns: str, required: bool = True) -> list[Path]:
        """Return the files at any depth of `directory` that match one of `patterns`, in any case.

        Raises:
            InputError: If there are none and `required` is true.
        """
        paths = sorted(
            path
            for path in directory.rglob("[!.]*")
            if any(fnmatch.fnmatch(path.name.lower(), pattern.lower()) for pattern in patterns)
        )
        if required and not paths:
            raise InputError(
                f"{directory} has no {format_list(patterns)}. {self.MANUAL_DOWNLOAD_INSTRUCTIONS}"
            )
        return paths

    def _info(self) -> Any:
        features = {"subject": tfds.features.Text()}
        for name in self.UNITS:
            features[name] = _make_series_feature(np.float32)
        if self.MASK:
            features[self.MASK] = _make_series_feature(np.bool_)
        for name, label_type in self.LABELS.items():
            features[name] = tfds.features.Text() if label_type is str else np.float32
        read_options = {
            "rate": self.RATE_HZ,
            "subject": "subject",
            "observed": self.MASK,
            "units": dict(self.UNITS),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            metadata=tfds.core.MetadataDict({METADATA_KEY: read_options}),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        count, examples = self.read_examples(Path(dl_manager.manual_dir))
        examples = make_progress_bar(examples, total=count, unit="example")
        keyed_examples = enumerate(map(self._fill_missing_features, examples))

        def take_full_shard() -> Iterator[tuple[int, Example]]:
            return itertools.islice(keyed_examples, SHARD_EXAMPLES)

        # The last shard takes all remaining examples, since `count` is approximate.
        full_shard_count = math.ceil(count / SHARD_EXAMPLES) - 1
        return {"train": [take_full_shard] * full_shard_count + [lambda: keyed_examples]}

    def _fill_missing_features(self, example: Example) -> Example:
        channels = {name: np.asarray(example.get(name, ()), np.float32) for name in self.UNITS}
        labels = {}
        for name, label_type in self.LABELS.items():
            value = example.get(name, math.nan)
            is_nan = value != value
            labels[name] = "" if label_type is str and is_nan else label_type(value)
        return example | channels | labels


def _make_series_feature(dtype: type) -> Any:
    return tfds.features.Tensor(shape=(None,), dtype=dtype, encoding="bytes")
