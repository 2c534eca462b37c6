"""Metrics of zero-shot labels, retrieval and captions, with 95% intervals over subjects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Bool, Float, Int

from wfm_jax.evaluation.bootstrap import SubjectBootstrap
from wfm_jax.evaluation.metrics import compute_nan_mean
from wfm_jax.text.claims import VerifiedClaim

RETRIEVAL_POOL_SIZE = 100
_RECALL_RANKS = (1, 5, 10)
_QUERIES_PER_CHUNK = 512
_TIE_TOLERANCE = 1e-6
# In the results, `subject` is the topic of a claim: a channel or an event label.
_CLAIM_GROUP_KEYS = ["subject", "kind", "metric"]


def compute_zero_shot_rows(
    scores: Float[np.ndarray, "N K"],
    true_labels: Bool[np.ndarray, "N K"],
    label_names: Sequence[str],
    bootstrap: SubjectBootstrap,
) -> list[dict[str, Any]]:
    """Score zero-shot classification, for the labels that have both positives and negatives.

    Args:
        scores: The similarity of each segment to each label.
        true_labels: Whether each segment has an event with each label.
        label_names: The name of each label.
        bootstrap: Resamples the subjects of the segments.

    Returns:
        A result row with the AUROC of each label. For two labels or more, also their mean AUROC,
        and the balanced accuracy on the segments that have exactly one of them.
    """

    def make_row(
        label: str, metric: str, case_count: Any, replicates: np.ndarray, chance: float = 0.5
    ) -> dict[str, Any]:
        interval = bootstrap.compute_interval(replicates)
        return {
            "label": label,
            "metric": metric,
            "cases": int(case_count),
            **interval,
            "chance": chance,
        }

    scorable = np.flatnonzero(true_labels.any(0) & ~true_labels.all(0))
    scores = scores[:, scorable]
    true_labels = true_labels[:, scorable]
    rows = []
    aurocs = []
    for column, label_index in enumerate(scorable.tolist()):
        is_positive = true_labels[:, column]
        aurocs.append(bootstrap.compute_auroc(is_positive, scores[:, column]))
        rows.append(make_row(label_names[label_index], "auroc", is_positive.sum(), aurocs[-1]))
    if len(scorable) < 2:
        return rows

    mean_auroc = compute_nan_mean(np.array(aurocs))
    rows.append(make_row("(mean)", "auroc", true_labels.any(1).sum(), mean_auroc))
    is_only_label = true_labels & (true_labels.sum(1, keepdims=True) == 1)
    if is_only_label.any():
        recalls = [
            bootstrap.compute_means(scores[segment_mask].argmax(1) == column, segment_mask)
            for column, segment_mask in enumerate(is_only_label.T)
        ]
        accuracy = compute_nan_mean(np.array(recalls))
        chance = 1 / len(scorable)
        rows.append(make_row("(mean)", "balanced_accuracy", is_only_label.sum(), accuracy, chance))
    return rows


def compute_recall_rows(
    sensor_embeddings: Float[np.ndarray, "N E"],
    text_embeddings: Float[np.ndarray, "N E"],
    bootstrap: SubjectBootstrap,
) -> list[dict[str, Any]]:
    """Score retrieval in both directions, by recall at 1, 5 and 10.

    Recall is the exact mean over every pool of `RETRIEVAL_POOL_SIZE` candidates that contains the
    true match. A tie counts as a miss.

    Args:
        sensor_embeddings: The embedding of each segment.
        text_embeddings: The embedding of each segment's caption.
        bootstrap: Resamples the subjects of the queries.

    Returns:
        A result row for each direction and rank.
    """
    pair_count = len(sensor_embeddings)
    pool_size = min(RETRIEVAL_POOL_SIZE, pair_count)
    directions = {
        "text to segment": (text_embeddings, sensor_embeddings),
        "segment to text": (sensor_embeddings, text_embeddings),
    }
    rows = []
    for direction, (queries, candidates) in directions.items():
        outranking = _count_outranking_negatives(queries, candidates)
        for rank in _RECALL_RANKS:
            # The probability that a random pool has fewer than `rank` of those negatives.
            recalls = scipy.stats.hypergeom.cdf(rank - 1, pair_count - 1, outranking, pool_size - 1)
            rows.append(
                {
                    "direction": direction,
                    "recall_at": rank,
                    "among": pool_size,
                    **bootstrap.compute_interval(bootstrap.compute_means(recalls)),
                    "chance": min(1.0, rank / pool_size),
                }
            )
    return rows


def _count_outranking_negatives(
    queries: Float[np.ndarray, "N E"], candidates: Float[np.ndarray, "N E"]
) -> Int[np.ndarray, " N"]:
    """Count, for each query, the other candidates that are at least as similar as its own."""
    query_count = len(queries)
    counts = np.empty(query_count, int)
    for indices in np.array_split(np.arange(query_count), -(-query_count // _QUERIES_PER_CHUNK)):
        similarities = queries[indices] @ candidates.T
        match_similarities = similarities[np.arange(len(indices)), indices, None]
        counts[indices] = (similarities >= match_similarities - _TIE_TOLERANCE).sum(1) - 1
    return counts


def sample_other_subject_segments(subject_ids: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    """Return, for each segment, the index of a random segment of a different subject.

    `subject_ids` must contain at least two subjects.
    """
    order = np.argsort(subject_ids, kind="stable")
    subject_starts = np.searchsorted(subject_ids[order], subject_ids, "left")
    subject_sizes = np.searchsorted(subject_ids[order], subject_ids, "right") - subject_starts
    draws = np.random.default_rng(0).integers(len(subject_ids) - subject_sizes)
    return order[np.where(draws >= subject_starts, draws + subject_sizes, draws)]


def compute_claim_rows(
    verified_claims: Sequence[Sequence[VerifiedClaim]],
    shuffled_claims: Sequence[Sequence[VerifiedClaim]],
    bootstrap: SubjectBootstrap,
) -> list[dict[str, Any]]:
    """Score the claims of generated captions, next to two baselines.

    Args:
        verified_claims: The claims of each segment's caption, verified against that segment.
        shuffled_claims: The same claims, verified against a segment of another subject.
        bootstrap: Resamples the subjects of the segments.

    Returns:
        A result row for each topic, kind and metric. `stranger` is the score of `shuffled_claims`.
        For a statistic, `constant` is the error of the best constant: the median true value.
    """
    shuffled_scores = _score_claims(shuffled_claims).groupby(_CLAIM_GROUP_KEYS)["score"].mean()
    rows = []
    for group_key, claims in _score_claims(verified_claims).groupby(_CLAIM_GROUP_KEYS):
        row = {key: claims[key].iloc[0] for key in _CLAIM_GROUP_KEYS}
        scored = claims.dropna(subset="true_value")
        replicates = bootstrap.compute_means(
            scored["score"].to_numpy(), scored["segment"].to_numpy()
        )
        max_score = 1 if row["metric"] == "share_true" else np.inf
        constant_error = np.nan
        if row["metric"] == "mae":
            constant_error = abs(scored["true_value"] - scored["true_value"].median()).mean()
        rows.append(
            {
                **row,
                "claims": len(scored),
                "no_signal": len(claims) - len(scored),
                **bootstrap.compute_interval(replicates, max_score),
                "stranger": float(shuffled_scores.get(group_key, np.nan)),
                "constant": float(constant_error),
            }
        )
    return rows


def _score_claims(claims_by_segment: Sequence[Sequence[VerifiedClaim]]) -> pd.DataFrame:
    """Return a table with the metric and the score of each claim."""
    records = []
    for segment, claims in enumerate(claims_by_segment):
        for claim in claims:
            if claim.quantity == "exists":
                metric = "share_true"
                score = claim.true_value
            elif claim.quantity == "value":
                metric = "mae"
                score = abs(claim.stated_value - claim.true_value)
            else:
                metric = "mae_minutes"
                score = abs(claim.stated_value - claim.true_value) / 60
            records.append((segment, claim.topic, claim.kind, metric, claim.true_value, score))
    columns = ["segment", *_CLAIM_GROUP_KEYS, "true_value", "score"]
    return pd.DataFrame(records, columns=columns).astype({"score": float})
