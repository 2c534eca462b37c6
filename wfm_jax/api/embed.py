"""`wfm embed`."""

from typing import Any

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.inference.embedding_table import write_embeddings
from wfm_jax.readers.input_paths import Sources


def embed(
    run: PathLike, inputs: Sources, out: PathLike, per: str = "segment", **options: Any
) -> dict[str, Any]:
    """Write a Parquet table of embeddings.

    The table has the columns `subject`, `fold`, `seen` (whether the run was trained on the subject)
    and `embedding_0`, `embedding_1`, and so on. Segments and patches also have `start` and
    `offset_s`.

    Args:
        run: The run whose encoder to use.
        inputs: Datasets, or anything that `ingest` takes.
        out: The file to write, ending in `.parquet`. An existing file is replaced only if `embed`
            wrote it.
        per: What a row describes: `"segment"`, `"subject"` (the mean over their segments) or
            `"patch"`. Each observed patch has a row, with a `label_` column for each kind of event.
        **options: The file options of `ingest`, for raw inputs.

    Returns:
        The path under `out`, the row count under `rows`, the embedding size under `width`, and the
        error for each file that could not be read under `unreadable`.
    """
    return write_embeddings(run, inputs, to_path(out), per, options)
