"""Sampling random training crops in bounded memory."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rlgc.data.sample import Mask, Pixels, Sample

MAX_CACHED_PIXELS = 200_000_000
"""A larger data set is sampled through a sliding window of decoded images."""
PIXELS_READ_PER_STEP = 100_000
MAX_ANCHORS = 512
"""The number of forged pixels per image that are kept as candidate crop centers."""
ALIGNMENT = 8
"""Crop origins are multiples of this, so crops have the stride and JPEG block phase of whole images."""


class CropSampler:
    """Samples batches from a data set. A batch depends only on `step` and `rng`, so training can resume."""

    def __init__(self, samples: Sequence[Sample], size: int | None) -> None:
        """If `size` is None, batches contain whole images."""
        self.samples = samples
        self.size = size
        inspected_indices = range(0, len(samples), max(1, len(samples) // 4))
        self.image_pixels = max(samples[index].mask.size for index in inspected_indices)
        self._window_length = min(len(samples), max(2, MAX_CACHED_PIXELS // self.image_pixels))
        self._read_cached = lru_cache(self._window_length + 1)(self._read_with_anchors)

    def _read_with_anchors(self, index: int) -> tuple[Sample, NDArray[np.intp]]:
        sample = self.samples[index]
        forged_indices = np.flatnonzero(sample.mask)
        return sample, forged_indices[:: len(forged_indices) // MAX_ANCHORS + 1].copy()

    def sample_batch(
        self, count: int, step: int, rng: np.random.Generator, uniform_fraction: float = 0, jitter: float = 0
    ) -> tuple[Pixels, Mask]:
        """Return N×H×W×3 images and N×H×W masks.

        Args:
            count: The batch size. Whole images of another size than the first are dropped.
            step: The training step, which positions the sliding window.
            rng: The source of all randomness.
            uniform_fraction: The fraction of crops centered on a uniformly random pixel instead of a forged one.
            jitter: The maximum offset of a crop from its center, as a fraction of the crop size.
        """
        window_start = step * PIXELS_READ_PER_STEP // self.image_pixels
        indices = (window_start + rng.integers(self._window_length, size=count)) % len(self.samples)
        selected = [self._read_cached(int(index)) for index in indices]
        if self.size is None:
            batch = [sample for sample, _ in selected if sample.mask.shape == selected[0][0].mask.shape]
            return np.stack([sample.image for sample in batch]), np.stack([sample.mask for sample in batch])

        crop_shape = np.minimum(self.size, np.min([sample.mask.shape for sample, _ in selected], axis=0))
        images, masks = [], []
        for sample, anchors in selected:
            on_forgery = len(anchors) and rng.random() >= uniform_fraction
            center = anchors[rng.integers(len(anchors))] if on_forgery else rng.integers(sample.mask.size)
            offset = (rng.uniform(-jitter, jitter, 2) * crop_shape).astype(int) + ALIGNMENT // 2
            corner = np.unravel_index(center, sample.mask.shape) - crop_shape // 2 + offset
            top, left = np.clip(corner, 0, sample.mask.shape - crop_shape) // ALIGNMENT * ALIGNMENT
            box = slice(top, top + crop_shape[0]), slice(left, left + crop_shape[1])
            images.append(sample.image[box])
            masks.append(sample.mask[box])
        return np.stack(images), np.stack(masks)
