"""Zero-shot classification of segments, by their similarity to text prompts."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.paths import Path, PathLike
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.evaluation.bootstrap import SubjectBootstrap
from wfm_jax.evaluation.language.metrics import compute_zero_shot_rows
from wfm_jax.evaluation.language.segments import SegmentRequest, open_segment_catalog
from wfm_jax.evaluation.language.text_io import collect_texts, make_output_table, write_output_table
from wfm_jax.inference.language_model import load_language_model, normalize_vectors
from wfm_jax.text.templates import format_name, make_event_prompts

type Prompts = str | Sequence[str] | Mapping[str, str | Sequence[str]]
"""Lines of the form `LABEL=TEXT` or `LABEL`, or the texts of each label."""


def parse_prompts(prompts: Prompts, prompt_file: PathLike | None) -> dict[str, list[str]]:
    """Group `prompts` and the lines of `prompt_file` by label. A bare label has no texts."""
    texts_by_label: dict[str, list[str]] = {}
    if isinstance(prompts, Mapping):
        texts_by_label = {str(label): collect_texts(texts) for label, texts in prompts.items()}
        lines = collect_texts((), prompt_file)
    else:
        lines = collect_texts(prompts, prompt_file)
    for line in lines:
        label, separator, text = map(str.strip, line.partition("="))
        texts = texts_by_label.setdefault(label, [])
        if separator:
            texts.append(text)
    if not texts_by_label or "" in texts_by_label:
        raise InputError("Name each label, as in --prompt 'running=a day with running'.")
    return texts_by_label


def classify_segments(
    request: SegmentRequest, texts_by_label: Mapping[str, list[str]], output_path: Path | None
) -> dict[str, Any]:
    """Label segments by their similarity to prompts, and score that against logged events.

    Args:
        request: The model and the segments.
        texts_by_label: The prompts of each label. A label without any uses the caption templates.
        output_path: The table of every segment's scores and best label, or None to write none.

    Returns:
        The result of `wfm_jax.classify`.
    """
    model, run = load_language_model(request.model_directory, "matching")
    segment_seconds = model.inputs.preprocessing.seconds
    labels = list(texts_by_label)
    prompts = [
        texts or make_event_prompts(label, segment_seconds)
        for label, texts in texts_by_label.items()
    ]
    unknown_words = model.find_unknown_words([text for texts in prompts for text in texts])
    prompt_sums = np.stack([model.embed_texts(texts).sum(0) for texts in prompts])
    label_embeddings = normalize_vectors(prompt_sums)

    with open_segment_catalog(request, model, run) as catalog:
        rows = catalog.rows if output_path else catalog.sample_scored_rows(0)
        # A dataset without any events gives no evidence of which ones did not occur.
        has_events = np.array(
            [bool(each.dataset.list_event_labels()) for each in catalog.normalized_datasets]
        )
        is_scored = rows["is_scored"].to_numpy() & has_events[rows["dataset_index"]]
        if not output_path and not is_scored.any():
            raise InputError(
                "Nothing can be scored: that needs logged events of subjects that the run was not "
                "trained on. Pass --out FILE.csv for the labels alone."
            )
        scores = catalog.embed_rows(rows, model.make_sensor_embedder()) @ label_embeddings.T
        scored_rows = rows[is_scored]
        result_rows = []
        if is_scored.any():
            read_true_labels = functools.partial(_read_true_labels, labels)
            true_labels = np.array(catalog.map_datasets(scored_rows, read_true_labels))
            bootstrap = SubjectBootstrap(scored_rows["subject_group"].to_numpy())
            result_rows = compute_zero_shot_rows(scores[is_scored], true_labels, labels, bootstrap)

    if output_path:
        columns = {"label": np.array(labels)[scores.argmax(1)]}
        columns |= {f"score_{label}": scores[:, index] for index, label in enumerate(labels)}
        write_output_table(output_path, make_output_table(rows, columns))
    warnings = []
    scored_labels = {row["label"] for row in result_rows}
    if unscored_labels := [label for label in labels if label not in scored_labels]:
        warnings.append(
            f"No AUROC for {format_list(unscored_labels)}: it needs unseen segments both with and "
            "without such an event."
        )
    return {
        "rows": result_rows,
        "out": str(output_path) if output_path else None,
        **catalog.make_result_summary(scored_rows, unknown_words, warnings),
    }


def _read_true_labels(
    labels: list[str], normalized_dataset: NormalizedDataset, segment_indices: np.ndarray
) -> list[list[bool]]:
    """Return, for each segment, whether it has an event with each of `labels`."""
    true_labels = []
    for events in normalized_dataset.dataset.get_events(segment_indices):
        logged_names = {format_name(event.label) for event in events}
        true_labels.append([format_name(label) in logged_names for label in labels])
    return true_labels
