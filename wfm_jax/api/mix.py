"""`wfm mix`: combine datasets for pretraining."""

from collections.abc import Sequence
from typing import Any

from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.mixture import write_mixture
from wfm_jax.readers.input_paths import to_path_list


def mix(
    datasets: Sequence[PathLike], out: PathLike, weights: Sequence[float] | str = ()
) -> dict[str, Any]:
    """Write a weighted mixture of datasets to pretrain on. No data are copied.

    Args:
        datasets: Paths of datasets with the same preprocessing. Channels are matched by name.
        out: New or empty directory for the mixture.
        weights: Relative sampling weight of each dataset, as numbers or a comma-separated string.
            The default is their segment counts.

    Returns:
        The mixture's summary, as from `inspect`, with each dataset's normalized weight under
        `members`.
    """
    members = [Dataset(path) for path in to_path_list(datasets)]
    return write_mixture(members, parse_name_list(weights), to_path(out)).get_summary()
