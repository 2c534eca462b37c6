"""Locates prepared TFDS datasets in local directories, and reads them as recordings."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.imports import import_extra
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Recording
from wfm_jax.readers.tfds.examples import FeatureDecoder, iterate_examples, translate_decode_errors
from wfm_jax.readers.tfds.layout import FeatureLayout
from wfm_jax.readers.tfds.recordings import convert_example

METADATA_KEY = "wfm_jax"
"""The key in a dataset's metadata for its `units` and its defaults of some read options."""

_OPTIONS_IN_METADATA = ("rate", "subject", "observed")
_DEFAULT_DATA_DIRECTORY = "~/tensorflow_datasets"
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def can_read(path: Path) -> bool:
    """Return whether `path` is the directory of one prepared version of a dataset."""
    return all(os.path.isfile(path / name) for name in ("dataset_info.json", "features.json"))


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the examples of all splits of the prepared dataset `path` as recordings.

    The dataset's metadata supplies the `rate`, `subject` and `observed` that `options` lacks.

    Raises:
        InputError: If the dataset is corrupt, or its features do not fit `options`.
    """
    tfds = import_extra("tensorflow_datasets", "tfds")
    with translate_decode_errors(path):
        builder = tfds.builder_from_directory(path)
        metadata = (builder.info.metadata or {}).get(METADATA_KEY, {})
        defaults = {key: getattr(options, key) or metadata.get(key) for key in _OPTIONS_IN_METADATA}
        options = replace(options, **defaults)
        decoder = FeatureDecoder(tfds, builder.info.features)
    layout = FeatureLayout.from_features(path, decoder, options, metadata.get("units", {}))
    clock_epochs = itertools.count(1)
    for split in builder.info.splits:
        for index, example in enumerate(iterate_examples(path, builder, split, decoder)):
            if len(builder.info.splits) > 1:
                example.setdefault("split", np.asarray(split))
            example_id = f"{builder.name}-{split}-{index}"
            yield from convert_example(layout, example, example_id, clock_epochs)


def get_data_directory(directory: str | os.PathLike[str] | None = None) -> Path:
    """Return the absolute path of `directory`, or else of `$TFDS_DATA_DIR` or TFDS's default.

    Raises:
        InputError: If the directory is a URL.
    """
    directory = os.fspath(directory or os.environ.get("TFDS_DATA_DIR") or _DEFAULT_DATA_DIRECTORY)
    if "://" in directory:
        raise InputError(
            f"{directory}: TFDS datasets must be on a local disk. Use a local directory."
        )
    return Path(os.path.abspath(os.path.expanduser(directory)))


def locate_dataset(name: str) -> Path:
    """Find a prepared dataset.

    Args:
        name: `NAME[/config][:version]`, or a path. The version may contain `*`.

    Returns:
        The directory of the newest matching version.

    Raises:
        InputError: If no prepared version matches.
    """
    name_as_path = get_data_directory(name or ".")
    if can_read(name_as_path):
        return name_as_path
    dataset_name, _, version = name.partition(":")
    is_path = dataset_name.startswith(("/", ".", "~"))
    directories = [] if is_path else [get_data_directory() / dataset_name]
    directories.append(get_data_directory(dataset_name or "."))
    for directory in directories:
        versions = _list_versions(directory)
        versions = versions or _list_versions(directory / _read_default_config(directory))
        if not versions:
            continue
        if matching_versions := [path for path in versions if path.match(version or "*")]:
            return matching_versions[-1]
        available = format_list(path.name for path in versions)
        raise InputError(f"{directory} has no version {version}. Choose from: {available}.")

    root = name_as_path if is_path else get_data_directory()
    available = format_list(_list_prepared_datasets(root), 12) or "no dataset"
    raise InputError(
        f"tfds:{name} is not prepared in {root}, which holds {available}. "
        "Prepare it with `wfm tfds` or TFDS, or set TFDS_DATA_DIR."
    )


def _list_versions(directory: Path) -> list[Path]:
    """Return the prepared versions in `directory`, from oldest to newest."""
    versions = [
        path for path in directory.glob("*.*.*") if _VERSION.fullmatch(path.name) and can_read(path)
    ]
    return sorted(versions, key=lambda path: [int(part) for part in path.name.split(".")])


def _read_default_config(directory: Path) -> str:
    path = directory / ".config" / "metadata.json"
    if not os.path.isfile(path):
        return ""
    with translate_decode_errors(path):
        return str(json.loads(path.read_text())["default_config_name"])


def _list_prepared_datasets(root: Path) -> list[str]:
    """Return the `NAME` or `NAME/config` of each dataset under `root`."""
    feature_files = [*root.glob("*/*/features.json"), *root.glob("*/*/*/features.json")]
    return sorted({path.parents[1].relative_to(root).as_posix() for path in feature_files})
