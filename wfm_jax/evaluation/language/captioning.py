"""Caption generation with a trained model, and verification of the captions against the signal."""

from typing import Any

import numpy as np
import pandas as pd

from wfm_jax.core.paths import Path
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.evaluation.bootstrap import SubjectBootstrap
from wfm_jax.evaluation.language.metrics import compute_claim_rows, sample_other_subject_segments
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
from wfm_jax.text.claims import ParsedCaption, VerifiedClaim, parse_caption, verify_claims

_EXAMPLE_COUNT = 5


def caption_segments(
    request: SegmentRequest, prefixes: list[str], max_scored_segments: int, output_path: Path | None
) -> dict[str, Any]:
    """Generate captions, and verify the claims of those of the scored segments.

    Args:
        request: The model and the segments.
        prefixes: The beginnings of the sentences of each caption. Empty for free generation.
        max_scored_segments: The maximum number of captions to verify, or 0 for all.
        output_path: The table of every segment's caption, or None to write none.

    Returns:
        The result of `wfm_jax.caption`.
    """
    model, run = load_language_model(request.model_directory, "captioning")
    unknown_words = model.find_unknown_words(prefixes)
    with open_segment_catalog(request, model, run) as catalog:
        scored_rows = catalog.sample_scored_rows(max_scored_segments)
        if output_path:
            rows = catalog.rows
        elif len(scored_rows):
            rows = scored_rows
        else:
            rows = catalog.rows[:_EXAMPLE_COUNT]
        captions = pd.Series(_decode_captions(model, catalog, rows, prefixes), rows.index)
        scores = _score_captions(model, catalog, scored_rows, captions[scored_rows.index].tolist())
    table = make_output_table(rows, {"caption": captions.array})
    if output_path:
        write_output_table(output_path, table)
    return {
        "captions": to_json_records(table[:_EXAMPLE_COUNT]),
        "out": str(output_path) if output_path else None,
        **scores,
        **catalog.make_result_summary(scored_rows, unknown_words),
    }


def _decode_captions(
    model: LanguageModel, catalog: SegmentCatalog, rows: pd.DataFrame, prefixes: list[str]
) -> list[str]:
    """Return a caption for each of `rows`: one sentence for each of `prefixes`, or a whole one."""
    max_sentences = 1 if prefixes else None
    sentences_by_row: list[list[str]] = [[] for _ in range(len(rows))]
    for prefix in prefixes or [""]:
        token_ids = catalog.embed_rows(rows, model.make_caption_decoder(prefix)).astype(int)
        for sentences, ids in zip(sentences_by_row, token_ids, strict=True):
            sentences.extend(model.tokenizer.decode_sentences(ids)[:max_sentences])
    return [" ".join(sentences) for sentences in sentences_by_row]


def _score_captions(
    model: LanguageModel, catalog: SegmentCatalog, rows: pd.DataFrame, captions: list[str]
) -> dict[str, Any]:
    """Return the result entries `rows`, `sentences` and `unparsed` for the `captions` of `rows`."""
    if rows.empty:
        return {"rows": [], "sentences": 0, "unparsed": 0}
    channels = model.inputs.channel_names
    segment_seconds = model.inputs.preprocessing.seconds
    # The vocabulary has the words of the training labels, which these datasets may never log.
    labels = [*model.tokenizer.words, *catalog.list_event_labels()]
    parsed = [parse_caption(caption, channels, labels, segment_seconds) for caption in captions]

    def verify_against(locations: np.ndarray) -> list[list[VerifiedClaim]]:
        return [
            _verify_caption(
                caption, catalog.normalized_datasets[dataset_index].dataset, index, segment_seconds
            )
            for caption, (dataset_index, index) in zip(parsed, locations.tolist(), strict=True)
        ]

    locations = rows[["dataset_index", "segment_index"]].to_numpy()
    subject_groups = rows["subject_group"].to_numpy()
    bootstrap = SubjectBootstrap(subject_groups)
    shuffled_claims = []
    if bootstrap.subject_count > 1:
        shuffled_claims = verify_against(locations[sample_other_subject_segments(subject_groups)])
    unparsed_count = sum(caption.unparsed_count for caption in parsed)
    return {
        "rows": compute_claim_rows(verify_against(locations), shuffled_claims, bootstrap),
        "sentences": unparsed_count + sum(len(caption.facts) for caption in parsed),
        "unparsed": unparsed_count,
    }


def _verify_caption(
    caption: ParsedCaption, dataset: SegmentSource, segment_index: int, segment_seconds: float
) -> list[VerifiedClaim]:
    """Verify `caption` against one segment. Events are skipped if `dataset` logs none at all."""
    indices = np.array([segment_index])
    values = dataset.read_segments(indices)[0]
    events = dataset.get_events(indices)[0]
    claims = verify_claims(caption, values, dataset.channel_names, segment_seconds, events)
    return [claim for claim in claims if claim.kind != "event" or dataset.list_event_labels()]
