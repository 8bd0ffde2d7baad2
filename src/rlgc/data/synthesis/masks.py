"""Random inpainting masks."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from rlgc.data.sample import Mask, Pixels

AREA_RANGE = (0.01, 0.5)
"""The minimum and maximum mask area, as fractions of the photo."""
MAX_CANVAS_SIZE = 256
"""Shapes are drawn at this size at most, and then upsampled."""

DistanceField = NDArray[np.float32]
"""A shape of any area: the mask consists of the pixels with the lowest values."""


@dataclass(frozen=True)
class InpaintingRequest:
    """The input of an inpainter: a photo, the region to inpaint and a random seed."""

    photo: Pixels
    mask: Mask
    seed: int


def _sample_rectangle(offsets: NDArray[np.float32], radius: float, rng: np.random.Generator) -> DistanceField:
    stretch = np.exp(rng.uniform(-0.45, 0.45))
    return np.asarray(np.maximum(np.abs(offsets[0]) * stretch, np.abs(offsets[1]) / stretch), np.float32)


def _sample_blob(offsets: NDArray[np.float32], radius: float, rng: np.random.Generator) -> DistanceField:
    stretch = np.exp(rng.uniform(-0.3, 0.3))
    angles = np.arctan2(offsets[0], offsets[1])
    harmonics = sum(rng.uniform(0, 0.3 / order) * np.cos(order * angles + rng.uniform(0, 7)) for order in range(2, 7))
    return np.asarray(np.hypot(offsets[0] * stretch, offsets[1] / stretch) / (1 + harmonics), np.float32)


def _sample_stroke(offsets: NDArray[np.float32], radius: float, rng: np.random.Generator) -> DistanceField:
    height, width = offsets.shape[1:]
    vertices = rng.uniform(-2, 2, (rng.integers(3, 6), 2)) * radius - offsets[::-1, 0, 0]
    canvas = np.ones((height, width), np.uint8)
    cv2.polylines(canvas, [vertices.clip(0, (width - 1, height - 1)).astype(np.int32)], False, (0,))
    distances = np.asarray(cv2.distanceTransform(canvas, cv2.DIST_L2, cv2.DIST_MASK_PRECISE), np.float32)
    # With one thread, the last bits vary between calls and would reorder ties. The exact squares are integers.
    return np.asarray(np.sqrt(np.rint(distances**2)), np.float32)


def sample_mask(
    height: int, width: int, rng: np.random.Generator, area_range: tuple[float, float] = AREA_RANGE
) -> Mask:
    """Sample a rectangle, a blob or a brush stroke whose area fraction is log-uniform in `area_range`."""
    fraction = float(np.exp(rng.uniform(*np.log(area_range))))
    canvas_shape = np.ceil(np.array([height, width]) * min(1, MAX_CANVAS_SIZE / max(height, width))).astype(int)
    radius = np.sqrt(fraction * canvas_shape.prod()) / 2
    margin = np.minimum(1.5 * radius, canvas_shape / 2)
    center = rng.uniform(margin, canvas_shape - margin)
    offsets = (np.indices(tuple(canvas_shape)) - center[:, None, None]).astype(np.float32)
    sample_shape = (_sample_rectangle, _sample_blob, _sample_stroke)[rng.integers(3)]
    distances = cv2.resize(sample_shape(offsets, radius, rng), (width, height))

    min_area, max_area = np.ceil(area_range[0] * distances.size), area_range[1] * distances.size
    area = int(np.clip(fraction * distances.size, min_area, max_area))
    threshold = np.partition(distances.ravel(), area - 1)[area - 1]
    mask = np.asarray(distances < threshold)
    mask.flat[np.flatnonzero(distances == threshold)[: area - np.count_nonzero(mask)]] = True  # Break ties.
    return mask
