"""`wfm classify`."""

from typing import Any

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.evaluation.language.segments import SegmentRequest
from wfm_jax.evaluation.language.text_io import resolve_output_path
from wfm_jax.evaluation.language.zero_shot import Prompts, classify_segments, parse_prompts
from wfm_jax.readers.input_paths import Sources


def classify(
    run: PathLike,
    inputs: Sources,
    prompt: Prompts = (),
    prompt_file: PathLike | None = None,
    out: PathLike | None = None,
    people: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Label segments by their similarity to text prompts, and score that against logged events.

    Args:
        run: A run or an export that was trained to match texts with segments.
        inputs: Datasets, or anything that `ingest` takes.
        prompt: One or more of `LABEL=TEXT`, or `LABEL` for the wording of the training captions.
            Or a mapping from each label to its texts. The texts of a label are averaged.
        prompt_file: A text file with one such prompt on each line.
        out: A `.csv` or `.parquet` file for each segment's best label and its score for each label.
        people: The subjects to score: `"unseen"` (the default) or the run's `"validation"` ones.
        **options: The file options of `ingest`, for raw inputs.

    Returns:
        The AUROC of each label and the mean scores under `rows`. Also `out`, `people`, `segments`,
        `seen`, `includes_seen`, `simulated`, `unreadable`, `unknown_words` and `warnings`.
    """
    output_path = resolve_output_path(out)
    request = SegmentRequest(to_path(run), inputs, people, options)
    return classify_segments(request, parse_prompts(prompt, prompt_file), output_path)
