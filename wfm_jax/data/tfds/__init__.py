"""TFDS builders for public datasets, and a TFDS data source. TFDS is imported on first use."""

import contextlib
import importlib
import io
from pathlib import Path

from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import PathLike
from wfm_jax.readers.tfds.reader import get_data_directory

BUILDERS = {
    "nhanes": ("nhanes", "Nhanes"),
    "ppg_bp": ("waveforms", "PpgBp"),
    "cinc2017": ("waveforms", "Cinc2017"),
    "mimic_perform_af": ("waveforms", "MimicPerformAf"),
}
"""The module and class of each builder, by dataset name."""


def prepare_dataset(name: str, manual_dir: PathLike, data_dir: PathLike | None = None) -> Path:
    """Build a public dataset, unless it is already built, and return its directory.

    Args:
        name: A key of `BUILDERS`.
        manual_dir: Directory that contains the publisher's files.
        data_dir: TFDS data directory, or None for the default.

    Raises:
        InputError: If `name` is unknown, or the publisher's files are missing or corrupt.
    """
    if name not in BUILDERS:
        raise make_unknown_name_error("builder", name, BUILDERS)
    from wfm_jax.data.tfds.builder import tfds

    module_name, class_name = BUILDERS[name]
    builder_class = getattr(importlib.import_module(f"{__name__}.{module_name}"), class_name)
    builder = builder_class(data_dir=get_data_directory(data_dir))
    output_directory = Path(builder.data_dir)
    source_directory = get_data_directory(manual_dir)
    if output_directory.exists():
        logger.info(f"{output_directory} is already prepared. Remove it to build it again.")
        return output_directory
    instructions = builder.MANUAL_DOWNLOAD_INSTRUCTIONS
    if not source_directory.is_dir():
        raise InputError(f"{source_directory} is not a directory. {instructions}")
    if not any(source_directory.iterdir()):
        raise InputError(f"{source_directory} is empty. {instructions}")
    config = tfds.download.DownloadConfig(manual_dir=source_directory, try_download_gcs=False)
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS reports a download that it never makes.
        builder.download_and_prepare(download_config=config)
    return output_directory
