"""Monitors for a served detector, which flag a query that is a perturbed copy of an earlier query."""

import hashlib
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlgc.data.sample import Pixels
from rlgc.errors import RlgcError
from rlgc.monitors.near_duplicates import NearDuplicateIndex, Signature, compute_signature

MAX_CHANNELS = 4
SAMPLE_COUNT = 256
MAX_OUTLIERS = 3
"""The number of sampled values that may differ by more than the tolerance."""
CONTRAST_FRACTION = 0.2
"""The tolerance is at most this fraction of the interdecile range. Otherwise all dark photos would match."""
PREFILTER_SAMPLE_COUNT = 16
COMPARISON_BATCH_SIZE = 4096


def _convert_query(image: Pixels) -> Pixels:
    """Return `image` as a contiguous H×W×C array."""
    array = np.asarray(image)
    is_channels_first = array.ndim == 3 and len(array) <= MAX_CHANNELS < array.shape[2]
    pixels = array.transpose(1, 2, 0) if is_channels_first else np.atleast_3d(array)
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or not array.size or pixels.shape[2] > MAX_CHANNELS:
        raise RlgcError(f"A monitor takes one uint8 image, H×W×3 or 3×H×W, not {array.dtype} {array.shape}.")
    return np.ascontiguousarray(pixels)


class Monitor[Fingerprint](ABC):
    """Stores fingerprints of the last `capacity` queries. Thread-safe."""

    def __init__(self, capacity: int = 100_000, seed: int | None = None) -> None:
        """Without a `seed`, the monitor generates a secret one, so an attacker cannot predict what it samples."""
        if capacity < 1:
            raise RlgcError(f"A monitor's capacity must be at least 1, not {capacity}.")
        self.capacity = capacity
        self._secret = int(np.random.default_rng(seed).integers(2**63))
        self._lock = threading.Lock()
        self._query_count = 0

    def observe(self, image: Pixels) -> bool:
        """Record a query, a uint8 image with its channels first or last, and return whether it is flagged."""
        fingerprint = self._compute_fingerprint(_convert_query(image))
        with self._lock:
            return self._match_and_store(fingerprint)

    def _allocate_slot(self) -> int:
        """Return the next index of the ring buffer."""
        self._query_count += 1
        return (self._query_count - 1) % self.capacity

    @abstractmethod
    def _compute_fingerprint(self, image: Pixels) -> Fingerprint: ...

    @abstractmethod
    def _match_and_store(self, fingerprint: Fingerprint) -> bool:
        """Return whether `fingerprint` matches a stored one, and store it."""


@dataclass(frozen=True)
class QueryFingerprint:
    shape_hash: int
    digest: int
    samples: NDArray[np.uint8]
    signature: Signature


class QueryMonitor(Monitor[QueryFingerprint]):
    """Flags a query that is a near-duplicate of an earlier one, or matches it in 256 values at secret positions.

    A perturbation bounded by epsilon changes no value by more, so no choice of perturbation evades the second test.

    Args:
        capacity: The number of queries to store.
        seed: For the secret positions. By default, a random one.
        epsilon: The largest L-inf perturbation, in 8-bit pixel values, that the second test covers.
    """

    def __init__(self, capacity: int = 100_000, seed: int | None = None, epsilon: int = 8) -> None:
        super().__init__(capacity, seed)
        self._max_tolerance = 2 * epsilon  # Two queries may be perturbed in opposite directions.
        self._positions = np.random.default_rng(self._secret).random(SAMPLE_COUNT)
        self._samples = np.zeros((capacity, SAMPLE_COUNT), np.uint8)
        self._prefilter_samples = np.zeros((PREFILTER_SAMPLE_COUNT, capacity), np.uint8)
        self._shape_hashes, self._digests = np.zeros((2, capacity), np.int64)
        self._flags = np.zeros(capacity, bool)
        self._near_duplicates = NearDuplicateIndex(capacity)

    def _compute_fingerprint(self, image: Pixels) -> QueryFingerprint:
        digest = hashlib.sha256(str((self._secret, image.shape)).encode())
        digest.update(image.data)
        samples = image.ravel()[(self._positions * image.size).astype(np.intp)]
        short_digest = int.from_bytes(digest.digest()[:8], signed=True)
        return QueryFingerprint(hash(image.shape), short_digest, samples, compute_signature(image))

    def _match_samples(self, query: QueryFingerprint, stored_count: int) -> bool:
        samples = query.samples.astype(np.int16)
        low_decile, high_decile = np.sort(samples)[[SAMPLE_COUNT // 10, -SAMPLE_COUNT // 10]]
        tolerance = min(self._max_tolerance, int(CONTRAST_FRACTION * (high_decile - low_decile)))
        if self._max_tolerance and not tolerance:  # An almost blank image would match any other.
            return False
        lower, upper = ((samples + sign * tolerance).clip(0, 255).astype(np.uint8) for sign in (-1, 1))
        widths, prefix = upper - lower, np.s_[:PREFILTER_SAMPLE_COUNT, None]
        # In uint8 arithmetic, a value below `lower` wraps around and also exceeds the width.
        is_outlier = self._prefilter_samples[:, :stored_count] - lower[prefix] > widths[prefix]
        outlier_counts = is_outlier.view(np.uint8).sum(0, dtype=np.uint8)
        slots = np.flatnonzero(
            (outlier_counts <= MAX_OUTLIERS) & (self._shape_hashes[:stored_count] == query.shape_hash)
        )
        for start in range(0, len(slots), COMPARISON_BATCH_SIZE):
            is_outlier = self._samples[slots[start : start + COMPARISON_BATCH_SIZE]] - lower > widths
            if (is_outlier.sum(1) <= MAX_OUTLIERS).any():
                return True
        return False

    def _store_query(self, query: QueryFingerprint, flagged: bool) -> None:
        slot = self._allocate_slot()
        self._samples[slot] = query.samples
        self._prefilter_samples[:, slot] = query.samples[:PREFILTER_SAMPLE_COUNT]
        self._shape_hashes[slot] = query.shape_hash
        self._digests[slot] = query.digest
        self._flags[slot] = flagged
        self._near_duplicates.store_signature(slot, query.signature)

    def _match_and_store(self, query: QueryFingerprint) -> bool:
        stored_count = min(self._query_count, self.capacity)
        # An exact repeat gets its first result again: it is not an attack, but must not clear a flag either.
        if len(repeats := np.flatnonzero(self._digests[:stored_count] == query.digest)):
            return bool(self._flags[repeats[0]])
        flagged = stored_count > 0 and (
            self._match_samples(query, stored_count) or self._near_duplicates.has_match(query.signature, stored_count)
        )
        self._store_query(query, flagged)
        return flagged
