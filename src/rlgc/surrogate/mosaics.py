"""The images on which a surrogate model trains: mosaics of crops around forged regions.

A forgery has few forged pixels, and only those teach much. A mosaic has several times as many for the same cost.
"""

import math

import numpy as np
import torch
from torch import Tensor

from rlgc.data.crops import ALIGNMENT, CropSampler
from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.tensors import apply_random_flips, images_to_tensor, maps_to_tensor

MAX_WHOLE_IMAGE_SIZE = 512
MIN_CELL_SIZE = 64
JITTER = 0.125
UNIFORM_PROBABILITY = 0.1
"""The probability that a mosaic's crops lie at random positions, where an image-level score can be negative."""


def select_mosaic_shape(detector: Detector, data: Dataset, size: int) -> tuple[int, int]:
    """Return at most `size`×`size` if `detector` predicts crops consistently, and otherwise the size of `data`."""
    height, width = min((record.shape for record in data.records), key=math.prod)
    if detector.capabilities.crop:
        max_size = max(size, detector.capabilities.crop)
    elif detector.capabilities.any_size:
        max_size = MAX_WHOLE_IMAGE_SIZE
    else:
        return height, width
    return min(height, max_size), min(width, max_size)


class MosaicSampler:
    def __init__(self, data: Dataset, shape: tuple[int, int], device: torch.device) -> None:
        self.shape = shape
        self.device = device
        smallest_size = min(min(record.shape) for record in data.records)
        half_size = ALIGNMENT * math.ceil(max(shape) / 2 / ALIGNMENT)
        self.cell_size = min(max(half_size, MIN_CELL_SIZE), smallest_size)
        self.crop_sampler = CropSampler(data, self.cell_size)

    def sample_batch(self, count: int, step: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return N×3×H×W 8-bit values and N×1×H×W boolean masks. At odd steps the cells have half the size."""
        is_halved = step % 2 and self.cell_size >= 2 * MIN_CELL_SIZE
        margin = self.cell_size // 4 // ALIGNMENT * ALIGNMENT if is_halved else 0
        mosaics = torch.cat([self._sample_mosaic(margin, step, rng) for _ in range(count)]).to(self.device)
        return mosaics[:, :3], mosaics[:, 3:].bool()

    def _sample_mosaic(self, margin: int, step: int, rng: np.random.Generator) -> Tensor:
        """Return 1×4×H×W: an image and its mask, from crops that lose `margin` pixels on each side."""
        (height, width), center = self.shape, slice(margin, self.cell_size - margin)
        row_count, column_count = (math.ceil(length / (self.cell_size - 2 * margin)) for length in self.shape)
        uniform_fraction = float(rng.random() < UNIFORM_PROBABILITY)
        rows = []
        for _ in range(row_count):
            crops, masks = self.crop_sampler.sample_batch(column_count, step, rng, uniform_fraction, JITTER)
            pairs = zip(images_to_tensor(crops).split(1), maps_to_tensor(masks).split(1), strict=True)
            cells = [torch.cat(apply_random_flips(*pair), 1)[..., center, center] for pair in pairs]
            rows.append(torch.cat(cells, 3))
        return torch.cat(rows, 2)[..., :height, :width]
