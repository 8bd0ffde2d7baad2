"""Random transforms with which an attacker may try to evade a query monitor."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

MAX_SHIFT = 16
REPLACED_FRACTION = 0.02


def add_noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    return (image + rng.integers(-4, 5, image.shape)).clip(0, 255).astype(np.uint8)


def shift_image(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Shift by up to `MAX_SHIFT` pixels along each axis, with a random padding mode."""
    mode: Any = rng.choice(["constant", "edge", "reflect", "wrap"])
    padded = np.pad(image, ((MAX_SHIFT, MAX_SHIFT), (MAX_SHIFT, MAX_SHIFT), (0, 0)), mode)
    top, left = MAX_SHIFT + rng.integers(1, MAX_SHIFT + 1, 2) * rng.choice([-1, 1], 2)
    return padded[top : top + image.shape[0], left : left + image.shape[1]]


def pad_image(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Pad each border by up to 24 pixels."""
    vertical, horizontal = rng.integers(25, size=(2, 2)).tolist()
    mode: Any = rng.choice(["constant", "edge", "reflect"])
    return np.pad(image, (vertical, horizontal, (0, 0)), mode)


def crop_image(image: np.ndarray, rng: Generator) -> np.ndarray:
    top, left, bottom, right = rng.integers(1, 17, 4)
    return image[top:-bottom, left:-right]


def flip_image(image: np.ndarray, rng: Generator) -> np.ndarray:
    axes = [(0,), (1,), (0, 1)][rng.integers(3)]
    return np.flip(image, axes)


def resize_image(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Scale each axis by a factor between 0.5 and 2."""
    return cv2.resize(image, None, fx=2 ** rng.uniform(-1, 1), fy=2 ** rng.uniform(-1, 1))


def add_impulse_noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Give `REPLACED_FRACTION` of the pixels a random color."""
    is_replaced = rng.random((*image.shape[:2], 1)) < REPLACED_FRACTION
    return np.where(is_replaced, rng.integers(256, size=image.shape, dtype=np.uint8), image)


def add_patch(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Give a square of `REPLACED_FRACTION` of the pixels one random color."""
    height, width = image.shape[:2]
    size = round((REPLACED_FRACTION * height * width) ** 0.5)
    top, left = rng.integers([height - size, width - size])
    patched = image.copy()
    patched[top : top + size, left : left + size] = rng.integers(256, size=3)
    return patched


def combine_transforms(image: np.ndarray, rng: Generator) -> np.ndarray:
    for transform in (add_impulse_noise, shift_image, flip_image, resize_image):
        image = transform(image, rng)
    return image


TRANSFORMS = {
    "Shift": shift_image,
    "Padding": pad_image,
    "Crop": crop_image,
    "Flip": flip_image,
    "Resize": resize_image,
    "Impulse noise": add_impulse_noise,
    "Patch": add_patch,
    "Impulse noise, shift, flip and resize": combine_transforms,
}


def sample_distractor(photos: Sequence[np.ndarray], rng: Generator) -> np.ndarray:
    """Return a rotated and recolored 96×96 crop of one of the 256×256 `photos`."""
    photo, size = photos[int(rng.integers(len(photos)))], rng.integers(64, 200)
    top, left = rng.integers(256 - size, size=2)
    rotated = np.rot90(photo[top : top + size, left : left + size], int(rng.integers(4)))
    gains, offset = rng.uniform(0.8, 1.1, 3).astype(np.float32), rng.uniform(-20, 20)
    return (cv2.resize(rotated, (96, 96)) * gains + offset).clip(0, 255).astype(np.uint8)
