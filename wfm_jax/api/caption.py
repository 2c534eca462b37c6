"""`wfm caption`."""

from collections.abc import Sequence
from typing import Any

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.evaluation.language.captioning import caption_segments
from wfm_jax.evaluation.language.segments import SegmentRequest
from wfm_jax.evaluation.language.text_io import collect_texts, resolve_output_path
from wfm_jax.readers.input_paths import Sources


def caption(
    run: PathLike,
    inputs: Sources,
    out: PathLike | None = None,
    begin: str | Sequence[str] = (),
    people: str | None = None,
    segments: int = 1000,
    **options: Any,
) -> dict[str, Any]:
    """Generate a caption for each segment, and verify its claims against the signal.

    Args:
        run: A run or an export that was trained to write captions.
        inputs: Datasets, or anything that `ingest` takes.
        out: A `.csv` or `.parquet` file for the captions of all segments.
        begin: The beginnings of sentences. A caption is then these, each completed by the model.
        people: The subjects to score: `"unseen"` (the default) or the run's `"validation"` ones.
        segments: The maximum number of captions to verify, or 0 for all.
        **options: The file options of `ingest`, for raw inputs.

    Returns:
        The first five `captions`, the scores of the claims under `rows`, and the counts of
        `sentences` and of `unparsed` ones. Also `out`, `people`, `segments`, `seen`,
        `includes_seen`, `simulated`, `unreadable`, `unknown_words` and `warnings`.
    """
    output_path = resolve_output_path(out)
    request = SegmentRequest(to_path(run), inputs, people, options)
    return caption_segments(request, collect_texts(begin), segments, output_path)
