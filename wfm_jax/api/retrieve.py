"""`wfm retrieve`."""

from collections.abc import Sequence
from typing import Any

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.evaluation.language.retrieval import benchmark_retrieval, search_matches
from wfm_jax.evaluation.language.segments import SegmentRequest
from wfm_jax.evaluation.language.text_io import collect_texts, resolve_output_path
from wfm_jax.readers.input_paths import Sources


def retrieve(
    run: PathLike,
    inputs: Sources,
    text: str | Sequence[str] = (),
    text_file: PathLike | None = None,
    per: str | None = None,
    top: int | None = None,
    out: PathLike | None = None,
    people: str | None = None,
    sentences: int = 0,
    segments: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Match segments with texts. Without a text, benchmark retrieval on generated captions.

    Args:
        run: A run or an export that was trained to match texts with segments.
        inputs: Datasets, or anything that `ingest` takes.
        text: The texts to search with.
        text_file: A text file with one more text on each line.
        per: `"text"` (the default) finds segments for each text, and `"segment"` the reverse.
        top: The number of matches for each query. Defaults to 5.
        out: A `.csv` or `.parquet` file for the matches.
        people: `"unseen"` (the default) benchmarks unseen subjects, and searches all subjects.
            `"validation"` restricts both to the run's validation subjects.
        sentences: For the benchmark, the number of facts in a caption, or 0 for all.
        segments: For the benchmark, the maximum number of segments, or 0 for all. Defaults to
            2,000.
        **options: The file options of `ingest`, for raw inputs.

    Returns:
        For a search, the `matches`, or their file under `out`. For the benchmark, recall at 1, 5
        and 10 under `rows`, and `sentences`. Both also have `people`, `segments`, `seen`,
        `includes_seen`, `simulated`, `unreadable`, `unknown_words` and `warnings`.
    """
    texts = collect_texts(text, text_file)
    output_path = resolve_output_path(out)
    has_search_options = per is not None or top is not None or out is not None
    has_benchmark_options = bool(sentences) or segments is not None
    if (texts and has_benchmark_options) or (not texts and has_search_options):
        raise InputError(
            "--per, --top and --out go with --text. --sentences and --segments go with the "
            "benchmark, which takes no text."
        )
    request = SegmentRequest(to_path(run), inputs, people, options)
    if texts:
        return search_matches(request, texts, per, top, output_path)
    return benchmark_retrieval(request, sentences, segments)
