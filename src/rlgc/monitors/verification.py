"""Verifying that a query is a copy of a stored image, rather than an image with the same background or layout."""

from contextlib import suppress

import cv2
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

SKETCH_SIZE = 32
"""The size of the stored RGB copy of a query, which is scaled to the full 8-bit range."""
SKETCH_TOLERANCE, QUERY_TOLERANCE = 12, 4
"""The color difference that is ignored, in values of the sketch and of the query. The larger applies."""
MAX_CHANGED_FRACTION = 0.035
"""A copy may have a small patch painted over. A larger difference is new content on a shared background."""
MIN_DETAIL_CORRELATION = 0.5
MIN_OVERLAP_FRACTION = 0.4
ALIGNMENT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)
NEIGHBORHOOD = np.ones((3, 3), np.uint8)


def compute_detail(gray: Floats, fine_sigma: float = 0.9, coarse_sigma: float = 2.2) -> Floats:
    """Return a band-pass response, compressed into ±1 so that neither the contrast nor one strong edge dominates."""
    response = cv2.GaussianBlur(gray, (5, 5), fine_sigma) - cv2.GaussianBlur(gray, (11, 11), coarse_sigma)
    magnitudes = np.abs(response)
    subsample = np.sort(magnitudes[::3, ::3], None)
    typical_magnitude = subsample[2 * len(subsample) // 3]
    return np.asarray(response / (magnitudes + 0.5 * typical_magnitude + 0.01), np.float32)


def _convert_to_gray(rgb: Floats) -> Floats:
    return np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.float32)


def _align_query(sketch: Floats, query: Floats, transform: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Return `query` resampled on the grid of `sketch`, and where the two overlap."""
    size = len(query)
    linear = transform[:, :2] * size / SKETCH_SIZE
    warp = np.column_stack([linear, transform[:, 2] * size + linear.sum(1) / 2 - 0.5]).astype(np.float32)
    smoothed = np.asarray(cv2.blur(query, (size // SKETCH_SIZE,) * 2), np.float32)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

    # The search is coarse and isotropic. ECC refines its result, unless it does not converge.
    coarse = cv2.warpAffine(
        _convert_to_gray(smoothed), warp, sketch.shape[:2], flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    details = compute_detail(_convert_to_gray(sketch)), compute_detail(np.asarray(coarse, np.float32))
    with suppress(cv2.error):
        identity = np.eye(2, 3, dtype=np.float32)
        everywhere = np.ones(sketch.shape[:2], np.uint8)
        _, refinement = cv2.findTransformECC(*details, identity, cv2.MOTION_AFFINE, ALIGNMENT_CRITERIA, everywhere, 1)
        warp = warp @ np.vstack([refinement, (0, 0, 1)])

    aligned = cv2.warpAffine(smoothed, warp, sketch.shape[:2], flags=flags, borderMode=cv2.BORDER_REPLICATE)
    coverage = cv2.warpAffine(np.ones((size, size), np.float32), warp, sketch.shape[:2], flags=flags)
    overlap = cv2.erode(coverage, NEIGHBORHOOD, borderValue=(0,)) > 0.99
    return np.asarray(aligned, np.float32), overlap


def _match_colors(sketch: Floats, aligned: Floats, overlap: NDArray[np.bool_]) -> tuple[Floats, float]:
    """Return `aligned` with the brightness and contrast of `sketch`, by a trimmed fit, and the gain of that fit."""
    is_inlier = overlap
    for _ in range(3):
        query_values, stored_values = aligned[is_inlier], sketch[is_inlier]
        query_mean, stored_mean = query_values.mean(0), stored_values.mean(0)
        gain = float((stored_values - stored_mean).std() / ((query_values - query_mean).std() + 1e-3))
        matched = (aligned - query_mean) * gain + stored_mean
        errors = np.abs(matched - sketch).max(2)
        is_inlier = overlap & (errors <= np.quantile(errors[overlap], 0.75))
    return matched, gain


def _compute_changed_fraction(sketch: Floats, aligned: Floats, overlap: NDArray[np.bool_]) -> float:
    """Return the fraction of `sketch` whose colors differ in the query."""
    matched, gain = _match_colors(sketch, aligned, overlap)
    errors = np.abs(matched - sketch).max(2) * overlap
    # A residual misalignment causes errors in proportion to the local range.
    local_ranges = [cv2.morphologyEx(image, cv2.MORPH_GRADIENT, NEIGHBORHOOD).max(2) for image in (sketch, matched)]
    tolerance = max(SKETCH_TOLERANCE, gain * QUERY_TOLERANCE) + 0.2 * np.minimum(*local_ranges)
    is_blur_of_neighbor = errors <= 0.25 * cv2.dilate(errors, NEIGHBORHOOD)
    return float(np.mean((errors > tolerance) & ~is_blur_of_neighbor))


def _correlate_details(sketch: Floats, aligned: Floats, overlap: NDArray[np.bool_]) -> float:
    """Correlate fine detail without its row and column means, which pages of text and tables have in common."""
    vectors = []
    for image in (sketch, aligned):
        detail = compute_detail(_convert_to_gray(image), 0.3, 1.0) * overlap
        for axis in (0, 1):
            detail -= overlap * detail.sum(axis, keepdims=True) / overlap.sum(axis, keepdims=True).clip(1)
        vectors.append(detail.ravel() / (np.linalg.norm(detail) + 1e-3))
    return float(vectors[0] @ vectors[1])


def verify_copy(sketch: NDArray[np.uint8], query: Floats, transform: Floats) -> bool:
    """Return whether `query` has the content of `sketch` almost everywhere.

    Args:
        sketch: The stored image.
        query: A square RGB thumbnail whose size is a multiple of `SKETCH_SIZE`.
        transform: An approximate affine map from `sketch` to `query`, in coordinates from 0 to 1.
    """
    stored = sketch.astype(np.float32)
    aligned, overlap = _align_query(stored, query, transform)
    return (
        bool(overlap.mean() >= MIN_OVERLAP_FRACTION)
        and _compute_changed_fraction(stored, aligned, overlap) <= MAX_CHANGED_FRACTION
        and _correlate_details(stored, aligned, overlap) >= MIN_DETAIL_CORRELATION
    )
