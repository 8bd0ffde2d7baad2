"""Blacklight (Li et al., USENIX Security 2022), the stateful defense that the RLGC paper cites."""

from collections import Counter
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from rlgc.data.sample import Pixels
from rlgc.monitors.monitor import Monitor

QUANTIZATION_STEP = 50
FINGERPRINT_SIZE = 50
MATCH_THRESHOLD = 25
SMALL_WINDOW, LARGE_WINDOW = 20, 50
MAX_SMALL_IMAGE_VALUES = 64 * 64 * 3
CHUNK_SIZE = 2**15
"""Values are hashed in chunks that fit in the CPU cache."""
HASH_BASE = 0x9E3779B97F4A7C15


@lru_cache(64)
def _generate_salt(secret: int, chunk_index: int) -> NDArray[np.uint16]:
    return np.random.default_rng([secret, chunk_index]).integers(255, size=CHUNK_SIZE, dtype=np.uint16)


@cache
def _compute_powers(base: int) -> NDArray[np.uint64]:
    """Return base**0, base**1, … modulo 2**64."""
    factors = np.full(CHUNK_SIZE + LARGE_WINDOW, base, np.uint64)
    return np.asarray(np.cumulative_prod(factors, include_initial=True), np.uint64)


def hash_windows(values: NDArray[np.uint16], window: int) -> NDArray[np.uint64]:
    """Return the 64-bit polynomial hash of every run of `window` values, as differences of prefix sums."""
    prefix_sums = np.zeros(len(values) + 1, np.uint64)
    np.multiply(values + np.uint16(1), _compute_powers(pow(HASH_BASE, -1, 2**64))[: len(values)], out=prefix_sums[1:])
    np.cumsum(prefix_sums, out=prefix_sums)
    hashes = prefix_sums[window:] - prefix_sums[:-window]
    hashes *= _compute_powers(HASH_BASE)[window : len(values) + 1]
    return hashes


class Blacklight(Monitor[frozenset[int]]):
    """Flags a query that shares more than 25 of its 50 largest window hashes with an earlier query."""

    def __init__(self, capacity: int = 100_000, seed: int | None = None) -> None:
        super().__init__(capacity, seed)
        self._fingerprints: dict[int, frozenset[int]] = {}
        self._slots_by_hash: dict[int, list[int]] = {}

    def _compute_fingerprint(self, image: Pixels) -> frozenset[int]:
        values = image.ravel()
        window = SMALL_WINDOW if image.size <= MAX_SMALL_IMAGE_VALUES else LARGE_WINDOW
        largest, previous_tail = np.zeros(0, np.uint64), np.zeros(0, np.uint16)
        for chunk_index, start in enumerate(range(0, len(values), CHUNK_SIZE)):
            chunk = values[start : start + CHUNK_SIZE]
            salted = chunk + _generate_salt(self._secret, chunk_index)[: len(chunk)]
            salted -= salted // 255 * 255  # Faster than NumPy's modulo.
            quantized = np.concatenate([previous_tail, (salted + QUANTIZATION_STEP // 2) // QUANTIZATION_STEP])
            previous_tail = quantized[1 - window :]
            if len(quantized) >= window:
                hashes = hash_windows(quantized, window)
                candidates = hashes[hashes > largest[0]] if len(largest) == FINGERPRINT_SIZE else hashes
                merged = np.sort(np.concatenate([largest, candidates]))
                largest = merged[np.append(merged[1:] != merged[:-1], True)][-FINGERPRINT_SIZE:]
        return frozenset(largest.tolist())

    def _match_and_store(self, fingerprint: frozenset[int]) -> bool:
        shared_counts = Counter(slot for value in fingerprint for slot in self._slots_by_hash.get(value, ()))
        slot = self._allocate_slot()
        for value in self._fingerprints.get(slot, ()):
            self._slots_by_hash[value].remove(slot)
            if not self._slots_by_hash[value]:
                del self._slots_by_hash[value]
        self._fingerprints[slot] = fingerprint
        for value in fingerprint:
            self._slots_by_hash.setdefault(value, []).append(slot)
        return max(shared_counts.values(), default=0) > MATCH_THRESHOLD
