"""`wfm tfds`: build a public dataset for TensorFlow Datasets."""

from typing import Any

from wfm_jax.core.paths import PathLike
from wfm_jax.data.tfds import prepare_dataset


def tfds(name: str, manual_dir: PathLike, data_dir: PathLike | None = None) -> dict[str, Any]:
    """Build a public dataset in TFDS format from its publisher's files. Nothing is downloaded.

    Args:
        name: `nhanes`, `ppg_bp`, `cinc2017` or `mimic_perform_af`.
        manual_dir: Directory that contains the publisher's files, at any depth.
        data_dir: TFDS data directory. The default is `$TFDS_DATA_DIR`, or `~/tensorflow_datasets`.

    Returns:
        The directory of the built dataset, under `prepared`.
    """
    return {"prepared": str(prepare_dataset(name, manual_dir, data_dir))}
