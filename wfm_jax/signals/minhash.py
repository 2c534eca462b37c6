"""MinHash signatures that identify a subject's samples after renaming, cropping or redating.

A signature holds the smallest hashes of the signal's shingles: runs of 32 consecutive values, with
repeats removed. Two copies of the same samples have hashes in common.
"""

import numpy as np
from jaxtyping import Float, UInt64

from wfm_jax.core.hashing import fold_in

SIGNATURE_SIZE = 128
_SHINGLE_LENGTH = 32
_MIN_DISTINCT_VALUES = 8  # A shingle with fewer could come from any subject.
_MAX_CANDIDATES_PER_HASH = 8  # Bounds the work when many rolling hashes tie.
# Each (offset, multiplier) doubles the number of values that the rolling hash covers.
_ROLLING_OFFSETS = (1, 2, 4, 8, 16)
_ROLLING_MULTIPLIERS = np.array(
    [0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1], np.uint32
)


def merge_minhashes(*signatures: UInt64[np.ndarray, " M"]) -> UInt64[np.ndarray, " K"]:
    """Return the `SIGNATURE_SIZE` smallest distinct non-zero hashes in `signatures`, ascending."""
    hashes = np.sort(np.concatenate([np.zeros(1, np.uint64), *signatures]))
    return hashes[1:][hashes[1:] != hashes[:-1]][:SIGNATURE_SIZE]


def compute_minhash(values: Float[np.ndarray, " N"]) -> UInt64[np.ndarray, " K"]:
    """Return the signature of `values`, which must be float32 and contain no NaN."""
    is_change = np.r_[True, values[1:] != values[:-1]]
    values = values[is_change] + np.float32(0)  # Adding zero turns -0.0 into 0.0.
    if len(values) < _SHINGLE_LENGTH:
        return merge_minhashes()

    # A cheap rolling hash selects the candidate shingles, and only those get a strong hash.
    bits = values.view(np.uint32)
    rolling_hashes = bits ^ (bits >> np.uint32(15))
    for offset, multiplier in zip(_ROLLING_OFFSETS, _ROLLING_MULTIPLIERS, strict=True):
        rolling_hashes = rolling_hashes[:-offset] * multiplier + rolling_hashes[offset:]
    count = min(SIGNATURE_SIZE, len(rolling_hashes))
    threshold = np.partition(rolling_hashes, count - 1)[count - 1]
    starts = np.flatnonzero(rolling_hashes <= threshold)[: _MAX_CANDIDATES_PER_HASH * count]

    positions = np.arange(_SHINGLE_LENGTH)
    shingles = bits[starts[:, None] + positions]
    distinct_counts = np.count_nonzero(np.diff(np.sort(shingles)), axis=1) + 1
    strong_hashes = fold_in(shingles.astype(np.uint64) << np.uint64(8), positions).sum(1)
    high_bits = rolling_hashes[starts].astype(np.uint64) << np.uint64(32)
    hashes = high_bits | (strong_hashes >> np.uint64(32))
    return merge_minhashes(hashes[distinct_counts >= _MIN_DISTINCT_VALUES])
