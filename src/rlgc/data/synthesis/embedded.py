"""Forgeries of the public-domain and CC0 photos that scikit-image ships."""

import math
from dataclasses import replace
from functools import cache, partial

import cv2
import numpy as np

from rlgc.data.dataset import Dataset
from rlgc.data.loading import load_data
from rlgc.data.parallel import map_in_threads
from rlgc.data.sample import Pixels, Sample
from rlgc.data.synthesis.inpainters import DEFAULT_INPAINTERS, forge_image

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
TEXTURES = ("grass", "gravel")
SIZE = 256
DEMO_AREA_RANGE, TRAINING_AREA_RANGE = (0.025, 0.07), (0.03, 0.12)
"""Mask area fractions. They are small, so that a training crop also contains authentic context."""
DEMO_FORGERY_COUNT = 12
MAX_TRAINING_IMAGES = 96
MAX_TRAINING_PIXELS = 30_000_000


@cache
def _load_photo(name: str) -> Pixels:
    from skimage import data

    return np.asarray(getattr(data, name)(), np.uint8)


def _sample_resized_crop(name: str, rng: np.random.Generator) -> Pixels:
    photo = _load_photo(name)
    height, width = photo.shape[:2]
    size = rng.integers(SIZE + 24, min(height, width) + 1)
    top, left = rng.integers(height - size + 1), rng.integers(width - size + 1)
    crop = photo[top : top + size, left : left + size]
    return np.asarray(cv2.resize(crop, (SIZE, SIZE), interpolation=cv2.INTER_AREA), np.uint8)


def _augment_photo(photo: Pixels, rng: np.random.Generator) -> Pixels:
    """Apply a random rotation, color jitter and texture overlay."""
    rotated = np.rot90(photo, int(rng.integers(4)))[..., rng.permutation(3)].astype(np.float32)
    texture = _sample_resized_crop(TEXTURES[rng.integers(len(TEXTURES))], rng)[..., None].astype(np.float32)
    jittered = (rotated - rotated.mean()) * rng.uniform(0.7, 1.6, 3) + rng.uniform(70, 170, 3)
    textured = jittered + max(0, rng.uniform(-0.6, 1.2)) * (texture - texture.mean()) * rng.uniform(0.7, 1, 3)
    return np.ascontiguousarray(np.rint(textured).clip(0, 255), np.uint8)


def _sample_collage(name: str, rng: np.random.Generator) -> Pixels:
    """Mix two augmented photos. Smooth inpainting is hardest to conceal amid texture and strong color edges."""
    first, second = (_augment_photo(_sample_resized_crop(photo, rng), rng) for photo in (name, rng.choice(PHOTOS)))
    grid_size = int(rng.integers(3, 10))
    noise = cv2.resize(rng.standard_normal((grid_size, grid_size)), (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)
    return np.where(noise[..., None] > rng.uniform(0, 1.5), second, first)


def _build_forgery(index: int, training: bool) -> Sample:
    rng = np.random.default_rng([int(training), index])
    name, inpainter = PHOTOS[index % len(PHOTOS)], DEFAULT_INPAINTERS[index % len(DEFAULT_INPAINTERS)]
    photo = _sample_collage(name, rng) if training else _sample_resized_crop(name, rng)
    area_range = TRAINING_AREA_RANGE if training else DEMO_AREA_RANGE
    return forge_image(photo, inpainter, (int(training), index, 1), f"{name}_{index:03d}_{inpainter}.png", area_range)


def build_demo_forgeries() -> Dataset:
    """Return the demo's forgeries, and one authentic crop of each photo."""
    samples = [_build_forgery(index, training=False) for index in range(DEMO_FORGERY_COUNT)]
    for name in PHOTOS:
        crop = _sample_resized_crop(name, np.random.default_rng(2))
        samples.append(Sample(f"real/{name}.png", crop, np.zeros((SIZE, SIZE), bool)))
    return replace(load_data(samples), label="demo forgeries", embedded=True)


@cache
def _build_training_tile(index: int) -> Sample:
    return _build_forgery(index, training=True)


def _build_mosaic(index: int, height: int, width: int) -> Sample:
    """Concatenate training tiles, and crop them to `height`×`width` around the mask of tile `index`."""
    tile, rng = _build_training_tile(index), np.random.default_rng(index)
    grid = rng.integers(MAX_TRAINING_IMAGES, size=(math.ceil(height / SIZE), math.ceil(width / SIZE)))
    grid[0, 0] = index
    image = np.vstack([np.hstack([_build_training_tile(int(tile_index)).image for tile_index in row]) for row in grid])
    mask = np.vstack([np.hstack([_build_training_tile(int(tile_index)).mask for tile_index in row]) for row in grid])
    center = np.argwhere(tile.mask).mean(0).astype(int)
    top, left = np.clip(center - (height // 2, width // 2), 0, np.subtract(mask.shape, (height, width)))
    box = np.s_[top : top + height, left : left + width]
    return Sample(tile.name, image[box], mask[box])


def build_training_forgeries(height: int = SIZE, width: int = SIZE, max_count: int = MAX_TRAINING_IMAGES) -> Dataset:
    """Return forged collages of any size, whose crops and masks differ from the demo's.

    A lower `max_count` gives an evenly spaced sample of them.
    """
    count = min(MAX_TRAINING_IMAGES, max(4, MAX_TRAINING_PIXELS // (height * width)))
    indices = np.linspace(0, count, min(count, max_count), endpoint=False, dtype=int).tolist()
    dataset = load_data(map_in_threads(partial(_build_mosaic, height=height, width=width), indices, height * width))
    return replace(dataset, label="embedded photos", embedded=True)
