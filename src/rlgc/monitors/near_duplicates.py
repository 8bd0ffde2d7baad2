"""Finding a stored image of which a query is a shifted, padded, flipped, resized or locally modified copy.

A global descriptor retrieves a few candidates. The central template of each is correlated with the query at every
position and scale, which perceptual hashes do not do. A correlation peak is then verified on the whole image.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rlgc.data.sample import Pixels
from rlgc.monitors.verification import SKETCH_SIZE, Floats, compute_detail, verify_copy

BASE_SIZE = 48
"""The size of the thumbnail from which the template is taken."""
SEARCH_SIZES = (39, 42, 45, 48, 51, 55, 59)
"""The sizes of the query's thumbnails in which templates are searched."""
TEMPLATE_SIZE = 16
"""A template has this many samples per axis, two thumbnail pixels apart."""
TEMPLATE_MARGIN = BASE_SIZE // 2 - TEMPLATE_SIZE
MAX_SHIFT = 6
"""In thumbnail pixels."""
FLIPS = ((1, 1), (1, -1), (-1, 1), (-1, -1))
"""The directions of the x and y axes."""
CANDIDATE_COUNT = 16
MIN_CORRELATION = 0.75
MIN_NORM = 0.5 * TEMPLATE_SIZE
"""Norms are clipped to this, so a template that is blank except for a line or a spot cannot correlate highly."""
QUANTILES = np.linspace(0.1, 0.9, 5)
DESCRIPTOR_SIZE = 3 * len(QUANTILES) + 17
COARSE_INDICES = [0, 6, 7, 8, 12, 16, 19, 31]
"""The descriptor entries for three luma quantiles, the median chroma, two DCT coefficients and the contrast."""
SHORTLIST_SIZE, SHORTLIST_STRIDE = 2000, 50


@dataclass(frozen=True)
class Signature:
    thumbnail: Floats
    """RGB, of twice `BASE_SIZE`. It is not stored."""
    descriptor: Floats
    template: NDArray[np.int8]
    sketch: NDArray[np.uint8]


def _crop_flat_border(image: Pixels) -> Pixels:
    """Remove rows and columns of one value from the edges."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    rows, columns = (np.flatnonzero(np.ptp(gray, axis)) for axis in (1, 0))
    if not len(rows) or not len(columns):
        return image
    return image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]


def _compute_detail_at(gray: Floats, size: int) -> Floats:
    resized = cv2.resize(cv2.resize(gray, (2 * size,) * 2), (size, size), interpolation=cv2.INTER_AREA)
    return compute_detail(np.asarray(resized, np.float32))


def _compute_descriptor(ycrcb: Floats) -> Floats:
    """Return color quantiles, the magnitudes of the lowest DCT coefficients and the contrast: flip invariants."""
    center = ycrcb[BASE_SIZE // 4 : -BASE_SIZE // 4 : 2, BASE_SIZE // 4 : -BASE_SIZE // 4 : 2].reshape(-1, 3)
    quantiles = np.sort(center, 0)[(QUANTILES * len(center)).astype(int)] * (1, 3, 3)
    luma, window = ycrcb[..., 0], cv2.createHanningWindow(ycrcb.shape[1::-1], cv2.CV_32F)
    coefficients = np.abs(cv2.dct((luma - np.average(luma, weights=window)) * window)) / BASE_SIZE
    return np.concatenate([quantiles.ravel(), 3 * coefficients[:4, :4].ravel(), [luma.std()]], dtype=np.float32)


def compute_signature(image: Pixels) -> Signature:
    """`image` is H×W×C, with one to four channels."""
    rgb = image[..., :3] if image.shape[2] >= 3 else image[..., :1].repeat(3, 2)
    content = _crop_flat_border(np.asarray(cv2.medianBlur(rgb, 3), np.uint8))  # The median removes impulse noise.
    if min(content.shape[:2]) > 8 * BASE_SIZE:
        content = np.asarray(cv2.resize(content, (8 * BASE_SIZE,) * 2, interpolation=cv2.INTER_AREA), np.uint8)
    # Rounding to 8 bits would remove the detail of a dark photo.
    resized = cv2.resize(content.astype(np.float32), (2 * BASE_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    thumbnail = np.asarray(resized, np.float32)
    ycrcb = np.asarray(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2YCrCb), np.float32)
    detail = _compute_detail_at(np.ascontiguousarray(ycrcb[..., 0]), BASE_SIZE)
    template = detail[TEMPLATE_MARGIN:-TEMPLATE_MARGIN:2, TEMPLATE_MARGIN:-TEMPLATE_MARGIN:2]
    sketch = cv2.resize(thumbnail, (SKETCH_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    return Signature(
        thumbnail,
        _compute_descriptor(ycrcb),
        (127 * template).round().astype(np.int8),
        np.asarray(cv2.normalize(sketch, sketch, 0, 255, cv2.NORM_MINMAX).round(), np.uint8),
    )


@cache
def _build_search_windows() -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each window's indices into the concatenated search thumbnails, and its thumbnail size, top and left."""
    indices, geometry, start = [], [], 0
    for size in SEARCH_SIZES:
        margin = max(0, size // 2 - TEMPLATE_SIZE - MAX_SHIFT)
        grid = start + np.arange(size * size).reshape(size, size)[margin : size - margin, margin : size - margin]
        windows = sliding_window_view(grid, (2 * TEMPLATE_SIZE - 1,) * 2)[..., ::2, ::2]
        indices.append(windows.reshape(-1, TEMPLATE_SIZE**2))
        geometry += [(size, margin + top, margin + left) for top, left in np.ndindex(windows.shape[:2])]
        start += size * size
    return np.concatenate(indices), np.array(geometry)


def _correlate_templates(query: Signature, templates: NDArray[np.int8]) -> Floats:
    """Return the normalized correlations, indexed by template, flip and search window."""
    flipped = np.stack([templates[:, ::y_direction, ::x_direction] for x_direction, y_direction in FLIPS], axis=1)
    vectors = flipped.reshape(-1, TEMPLATE_SIZE**2) / np.float32(127)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(MIN_NORM)
    gray = np.asarray(cv2.cvtColor(query.thumbnail, cv2.COLOR_RGB2GRAY), np.float32)
    details = np.concatenate([_compute_detail_at(gray, size).ravel() for size in SEARCH_SIZES])
    windows = details.take(_build_search_windows()[0])
    norms = np.sqrt(np.einsum("ij,ij->i", windows, windows)).clip(MIN_NORM)
    return np.asarray(vectors @ windows.T / norms).reshape(len(templates), len(FLIPS), -1)


def _compute_transform(flip_index: int, window_index: int) -> Floats:
    """Return the affine map from stored to query coordinates, both in [0, 1], for a correlation peak."""
    size, top, left = _build_search_windows()[1][window_index]
    scales = np.multiply(FLIPS[flip_index], BASE_SIZE / size)
    half_extent = TEMPLATE_SIZE - 0.5
    offsets = (np.array([left, top]) + half_extent) / size - scales * (TEMPLATE_MARGIN + half_extent) / BASE_SIZE
    return np.column_stack([np.diag(scales), offsets]).astype(np.float32)


class NearDuplicateIndex:
    def __init__(self, capacity: int) -> None:
        self._descriptors = np.zeros((capacity, DESCRIPTOR_SIZE), np.float32)
        # The last row holds half the squared norm, so one matrix product ranks all columns by distance.
        self._coarse_descriptors = np.zeros((len(COARSE_INDICES) + 1, capacity), np.float32)
        self._templates = np.zeros((capacity, TEMPLATE_SIZE, TEMPLATE_SIZE), np.int8)
        self._sketches = np.zeros((capacity, SKETCH_SIZE, SKETCH_SIZE, 3), np.uint8)

    def store_signature(self, slot: int, signature: Signature) -> None:
        coarse = signature.descriptor[COARSE_INDICES]
        self._descriptors[slot] = signature.descriptor
        self._coarse_descriptors[:, slot] = *coarse, coarse @ coarse / 2
        self._templates[slot] = signature.template
        self._sketches[slot] = signature.sketch

    def _select_shortlist(self, descriptor: Floats, stored_count: int) -> NDArray[np.intp]:
        """Return about `SHORTLIST_SIZE` slots, by the coarse descriptor."""
        if stored_count <= SHORTLIST_SIZE:
            return np.arange(stored_count)
        distances = np.append(-descriptor[COARSE_INDICES], np.float32(1)) @ self._coarse_descriptors[:, :stored_count]
        threshold = np.sort(distances[::SHORTLIST_STRIDE])[SHORTLIST_SIZE // SHORTLIST_STRIDE]
        return np.flatnonzero(distances <= threshold)

    def _select_candidates(self, descriptor: Floats, stored_count: int) -> NDArray[np.intp]:
        slots = self._select_shortlist(descriptor, stored_count)
        differences = self._descriptors.take(slots, 0) - descriptor
        distances = np.einsum("ij,ij->i", differences, differences)
        return slots[distances.argpartition(min(CANDIDATE_COUNT, len(slots) - 1))[:CANDIDATE_COUNT]]

    def has_match(self, query: Signature, stored_count: int) -> bool:
        """Return whether `query` is a copy of one of the first `stored_count` images."""
        slots = self._select_candidates(query.descriptor, stored_count)
        for slot, correlations in zip(slots, _correlate_templates(query, self._templates[slots]), strict=True):
            flip_index, window_index = divmod(int(correlations.argmax()), correlations.shape[1])
            if correlations[flip_index, window_index] >= MIN_CORRELATION:
                transform = _compute_transform(flip_index, window_index)
                if verify_copy(self._sketches[slot], query.thumbnail, transform):
                    return True
        return False
