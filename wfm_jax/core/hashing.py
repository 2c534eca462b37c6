"""Stable hashes, and random numbers derived from them.

Splits, shuffles, masks and fingerprints depend on these outputs, so they must never change.
"""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Float, UInt64

_FLOAT64_MANTISSA_BITS = 53
_DRAWS_PER_HASH = 4  # A 64-bit hash is split into 16-bit draws.


def hash64(*parts: Any) -> int:
    """Return a 64-bit hash of `parts`, which must be JSON-serializable."""
    return xxhash.xxh3_64_intdigest(json.dumps(parts, sort_keys=True).encode())


def compute_digest(*parts: Any) -> str:
    """Return the `hash64` of `parts` as 16 hexadecimal digits."""
    return f"{hash64(*parts):016x}"


def hash_rows(values: np.ndarray) -> list[int]:
    """Return a hash of each `values[i]` as float32, ignoring NaN payloads and the sign of zero."""
    canonical = np.where(np.isnan(values), np.nan, values + 0.0).astype("<f4", order="C")
    return [xxhash.xxh3_64_intdigest(row.data) for row in canonical]


def hash_values(values: np.ndarray) -> int:
    """Return one hash of the whole array `values`, canonicalized as in `hash_rows`."""
    return hash_rows(np.asarray(values)[None])[0]


def hash_to_unit_interval(names: Iterable[str], salt: str) -> Float[np.ndarray, " S"]:
    """Return a uniform number in [0, 1) for each of `names`, independent for each `salt`."""
    seed = hash64(salt)
    dropped_bits = 64 - _FLOAT64_MANTISSA_BITS
    hashes = [xxhash.xxh3_64_intdigest(name.encode(), seed) >> dropped_bits for name in names]
    return np.array(hashes) / 2**_FLOAT64_MANTISSA_BITS


def fold_in(keys: UInt64[np.ndarray, "*shape"] | int, data: np.ndarray | int) -> np.ndarray:
    """Return new uint64 keys from `keys` and the integers `data`, with broadcasting.

    This is the host-side counterpart of `jax.random.fold_in`, and uses SplitMix64.
    """
    with np.errstate(over="ignore"):
        counter = np.asarray(data).astype(np.uint64) + np.uint64(1)
        state = np.asarray(keys, np.uint64) + counter * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def uniform(keys: UInt64[np.ndarray, " B"], purpose: str, count: int) -> Float[np.ndarray, "B n"]:
    """Draw uniform random numbers on the host, as a pure function of each key.

    Args:
        keys: One random key for each example.
        purpose: A salt. Draws with different salts are independent.
        count: Number of draws for each key.

    Returns:
        Float32 multiples of 2^-16 in [0, 1), with shape `[len(keys), count]`.
    """
    salted_keys = fold_in(keys, hash64(purpose) >> 1)
    hash_count = -(-count // _DRAWS_PER_HASH)
    hashes = fold_in(salted_keys[:, None], np.arange(hash_count))
    return hashes.astype("<u8", copy=False).view("<u2")[:, :count] * np.float32(2**-16)
