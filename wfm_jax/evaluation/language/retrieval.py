"""Retrieval between segments and texts: search with a user's texts, and the recall benchmark."""

from typing import Any

import numpy as np
import pandas as pd

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import Path
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.evaluation.bootstrap import SubjectBootstrap
from wfm_jax.evaluation.language.metrics import RETRIEVAL_POOL_SIZE, compute_recall_rows
from wfm_jax.evaluation.language.segments import (
    SegmentCatalog,
    SegmentRequest,
    open_segment_catalog,
)
from wfm_jax.evaluation.language.text_io import (
    make_output_table,
    to_json_records,
    write_output_table,
)
from wfm_jax.inference.language_model import LanguageModel, load_language_model
from wfm_jax.text.captions import Captioner
from wfm_jax.text.facts import MAX_EVENTS

_DEFAULT_MATCH_COUNT = 5
_DEFAULT_MAX_SEGMENTS = 2000
_MAX_SENTENCES = 10_000
_MAX_FACTS_PER_CHANNEL = 32  # an upper bound on what the extraction rules can find
_CAPTIONS_PER_CHUNK = 256
_QUERY_KINDS = ("text", "segment")


def search_matches(
    request: SegmentRequest,
    texts: list[str],
    query_kind: str | None,
    match_count: int | None,
    output_path: Path | None,
) -> dict[str, Any]:
    """Find the most similar segments for each text, or the most similar texts for each segment.

    Args:
        request: The model and the segments. Seen subjects are searched too.
        texts: The texts.
        query_kind: `text` (the default) or `segment`.
        match_count: The number of matches for each query. Defaults to 5.
        output_path: The table of matches, or None to return them.

    Returns:
        The result of `wfm_jax.retrieve`.
    """
    if query_kind is not None and query_kind not in _QUERY_KINDS:
        raise make_unknown_name_error("--per", str(query_kind), _QUERY_KINDS)
    if match_count is None:
        match_count = _DEFAULT_MATCH_COUNT
    check_range("--top", match_count, 1)
    model, run = load_language_model(request.model_directory, "matching")
    unknown_words = model.find_unknown_words(texts)
    with open_segment_catalog(request, model, run) as catalog:
        sensor_embeddings = catalog.embed_rows(catalog.rows, model.make_sensor_embedder())
    similarities = sensor_embeddings @ model.embed_texts(texts).T

    by_query = similarities if query_kind == "segment" else similarities.T
    matches = np.argsort(-by_query, kind="stable")[:, :match_count]
    query_indices, ranks = np.indices(matches.shape).reshape(2, -1)
    row_indices = query_indices if query_kind == "segment" else matches.ravel()
    text_indices = matches.ravel() if query_kind == "segment" else query_indices
    columns = {
        "rank": ranks + 1,
        "score": similarities[row_indices, text_indices],
        "text": pd.Series(texts).array[text_indices],
    }
    table = make_output_table(catalog.rows.iloc[row_indices], columns)
    summary = catalog.make_result_summary(catalog.rows, unknown_words)
    if output_path is None:
        return {"matches": to_json_records(table), **summary}
    write_output_table(output_path, table)
    return {"out": str(output_path), **summary}


def benchmark_retrieval(
    request: SegmentRequest, max_sentences: int, max_segments: int | None
) -> dict[str, Any]:
    """Score how well segments and their template captions retrieve each other.

    Args:
        request: The model and the segments.
        max_sentences: The number of facts in a caption, or 0 for all.
        max_segments: The maximum number of segments to score, or 0 for all. Defaults to 2,000.

    Returns:
        The result of `wfm_jax.retrieve`.
    """
    check_range("--sentences", max_sentences, 0, _MAX_SENTENCES)
    if max_segments is None:
        max_segments = _DEFAULT_MAX_SEGMENTS
    model, run = load_language_model(request.model_directory, "matching")
    with open_segment_catalog(request, model, run) as catalog:
        rows = catalog.sample_scored_rows(max_segments)
        if len(rows) < 2:
            raise InputError(
                "The benchmark needs at least 2 segments of subjects that the run was not trained "
                f"on, got {len(rows)}. Score other subjects, pass --people validation, or search "
                "with --text."
            )
        captions = _generate_reference_captions(model, catalog, rows, max_sentences)
        labels = catalog.list_event_labels()
        sensor_embeddings = catalog.embed_rows(rows, model.make_sensor_embedder())
    bootstrap = SubjectBootstrap(rows["subject_group"].to_numpy())
    result_rows = compute_recall_rows(sensor_embeddings, model.embed_texts(captions), bootstrap)

    words = (word for label in labels for word in model.tokenizer.find_unknown_words(label))
    warnings = []
    if len(rows) < RETRIEVAL_POOL_SIZE:
        warnings.append(
            f"With only {len(rows)} segments, the task is easier than among {RETRIEVAL_POOL_SIZE}."
        )
    return {
        "rows": result_rows,
        "sentences": max_sentences or "all",
        **catalog.make_result_summary(rows, list(dict.fromkeys(words)), warnings),
    }


def _generate_reference_captions(
    model: LanguageModel, catalog: SegmentCatalog, rows: pd.DataFrame, max_sentences: int
) -> list[str]:
    """Return a template caption for each of `rows`, keyed by the segment's content hash."""
    channels = model.inputs.channel_names
    kinds = parse_name_list(model.objective.captions)
    max_sentences = max_sentences or MAX_EVENTS + _MAX_FACTS_PER_CHANNEL * len(channels)

    def caption_dataset(normalized_dataset: NormalizedDataset, indices: np.ndarray) -> list[str]:
        dataset = normalized_dataset.dataset
        captioner = Captioner(dataset, channels, kinds, max_sentences)
        captions = []
        for chunk in np.array_split(indices, -(-len(indices) // _CAPTIONS_PER_CHUNK)):
            random_keys = dataset.read_index_column("content", chunk).to_numpy()
            captions += captioner.generate_captions(chunk, random_keys)
        return captions

    return catalog.map_datasets(rows, caption_dataset)
