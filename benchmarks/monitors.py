"""The two query monitors, beside a perceptual hash."""

import time
from collections.abc import Sequence

import cv2
import numpy as np
from common import print_table, read_photos, run_audit
from image_transforms import TRANSFORMS, add_noise, sample_distractor

from rlgc import QueryMonitor
from rlgc.data.sample import Pixels

ATTACKS = ("rlgc", "noise", "stripes", "square", "surfree", "learned-noise")
STORED_QUERY_COUNT = 100_000
TUNING_PHOTO_COUNT = 100
"""The monitor's settings were tuned on this many of the first photos. They serve only as distractors."""
BRIGHTNESS_FACTORS = (1, 0.1)


def print_attack_detection_rates() -> None:
    summary = run_audit("monitors", "sturdy", attacks=ATTACKS, train_queries=0)
    rows = []
    for attack, scores in summary.attacks.items():
        assert scores.monitors
        monitor, blacklight = scores.monitors.monitor, scores.monitors.blacklight
        rates = monitor.by_second_query, blacklight.by_second_query, blacklight.ever
        rows.append([attack, *(f"{rate.value:.0%}" for rate in rates)])
    columns = ["Attack", "QueryMonitor, by the second query", "Blacklight, by the second query", "Blacklight, ever"]
    print_table("Query sequences detected", columns, rows)


def compute_hash_bits(images: Sequence[Pixels]) -> np.ndarray:
    hashes = [cv2.img_hash.pHash(np.ascontiguousarray(image)) for image in images]
    return np.unpackbits(np.concatenate(hashes), axis=1)


def measure_hash_recall(photos: Sequence[Pixels], copies: Sequence[Pixels]) -> float:
    """Return pHash's recall at the largest Hamming distance that gives no false positive among `photos`."""
    photo_bits = compute_hash_bits(photos)
    pairwise_distances = (photo_bits[:, None] != photo_bits).sum(2)
    min_unrelated_distance = pairwise_distances[np.triu_indices(len(photos), 1)].min()
    copy_distances = (photo_bits != compute_hash_bits(copies)).sum(1)
    return (copy_distances < min_unrelated_distance).mean()


def truncate_monitor(monitor: QueryMonitor, query_count: int) -> None:
    """Discard all but the first `query_count` stored queries."""
    monitor._query_count = min(monitor._query_count, query_count)


def measure_monitor_recall(monitor: QueryMonitor, copies: Sequence[Pixels]) -> float:
    """Each copy is discarded after its query, so that it is always the second query of its photo."""
    detected_count = 0
    for copy in copies:
        detected_count += monitor.observe(copy)
        truncate_monitor(monitor, STORED_QUERY_COUNT)
    return detected_count / len(copies)


def build_full_monitor(photos: Sequence[Pixels], rng: np.random.Generator) -> QueryMonitor:
    """Store distractors without matching them, which would take time quadratic in `STORED_QUERY_COUNT`."""
    monitor = QueryMonitor(STORED_QUERY_COUNT + 1, seed=0)
    for _ in range(STORED_QUERY_COUNT):
        monitor._store_query(monitor._compute_fingerprint(sample_distractor(photos, rng)), flagged=False)
    return monitor


def print_copy_detection_rates(full_monitor: QueryMonitor, photos: Sequence[Pixels], rng: np.random.Generator) -> None:
    false_positive_count = sum(map(QueryMonitor(seed=0).observe, photos))
    print(f"An empty monitor: {false_positive_count} false positives among {len(photos)} photos.")

    test_photos = photos[TUNING_PHOTO_COUNT:]
    truncate_monitor(full_monitor, STORED_QUERY_COUNT - len(test_photos))
    start_time = time.perf_counter()
    false_positive_count = sum(map(full_monitor.observe, test_photos))
    query_ms = 1000 * (time.perf_counter() - start_time) / len(test_photos)
    print(
        f"With {STORED_QUERY_COUNT:,} stored queries: {false_positive_count} false positives among "
        f"{len(test_photos)} photos, and {query_ms:.1f} ms per query."
    )

    rows = []
    for label, transform in TRANSFORMS.items():
        copies = [transform(add_noise(photo, rng), rng) for photo in test_photos]
        recalls = measure_monitor_recall(full_monitor, copies), measure_hash_recall(test_photos, copies)
        rows.append([label, *(f"{recall:.1%}" for recall in recalls)])
    print_table("Transformed copies detected", ["Transform", "QueryMonitor", "pHash"], rows)


def main() -> None:
    print_attack_detection_rates()
    photos, rng = read_photos("train") + read_photos("val"), np.random.default_rng(1)
    full_monitor = build_full_monitor(photos[:TUNING_PHOTO_COUNT], rng)
    for factor in BRIGHTNESS_FACTORS:
        print(f"\nAt {factor:.0%} of the original brightness")
        scaled_photos = [(factor * photo).round().astype(np.uint8) for photo in photos]
        print_copy_detection_rates(full_monitor, scaled_photos, rng)
