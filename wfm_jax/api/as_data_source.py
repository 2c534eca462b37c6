"""Access to a dataset as a TFDS data source."""

from typing import Any

from wfm_jax.core.paths import PathLike


def as_data_source(dataset_path: PathLike, split: str = "all") -> Any:
    """Open a dataset as a TFDS data source, without copying it. Requires the `tfds` extra.

    Args:
        dataset_path: Path of the dataset.
        split: `all`, or one fold, such as `fold0`.

    Returns:
        A random-access source with one example per segment. An example has the keys `subject`,
        `start`, `offset_s`, `values`, `observed` and `labels`.
    """
    from wfm_jax.data.tfds.source import DataSource  # Importing it requires the extra.

    return DataSource(dataset_path, split)
