"""Common image corruptions: JPEG compression, resizing, blur and Gaussian noise. All are thread-safe."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np
from PIL import Image

from rlgc.data.sample import Pixels, hash_pixels
from rlgc.errors import RlgcError


@dataclass(frozen=True)
class Corruption(ABC):
    """An image transformation. `level` is its severity parameter, such as the JPEG quality."""

    level: int
    kind: ClassVar[str]
    valid_levels: ClassVar[range]
    level_description: ClassVar[str]

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.level}"

    @abstractmethod
    def __call__(self, image: Pixels) -> Pixels: ...


class Jpeg(Corruption):
    kind = "jpeg"
    valid_levels = range(1, 101)
    level_description = "a JPEG quality"

    def encode(self, image: Pixels) -> bytes:
        bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        _, encoded = cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, self.level))
        return encoded.tobytes()

    def __call__(self, image: Pixels) -> Pixels:
        encoded = np.frombuffer(self.encode(image), np.uint8)
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB), np.uint8)


def resize_image(image: Pixels, height: int, width: int) -> Pixels:
    """Resize with Pillow's antialiased bicubic filter."""
    if image.shape[:2] == (height, width):
        return image
    return np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))


@dataclass(frozen=True)
class Resize(Corruption):
    restore_size: bool = False
    """Resize back to the original size, for a detector with a fixed input size."""
    kind = "resize"
    valid_levels = range(10, 201)
    level_description = "a percentage of the height and width"

    def __call__(self, image: Pixels) -> Pixels:
        height, width = image.shape[:2]
        scaled = resize_image(image, round(height * self.level / 100), round(width * self.level / 100))
        return resize_image(scaled, height, width) if self.restore_size else scaled


class Blur(Corruption):
    kind = "blur"
    valid_levels = range(3, 100, 2)
    level_description = "an odd kernel size"

    def __call__(self, image: Pixels) -> Pixels:
        return np.asarray(cv2.GaussianBlur(image, (self.level, self.level), 0), np.uint8)


@dataclass(frozen=True)
class GaussianNoise(Corruption):
    """The noise is seeded by `seed` and the pixels, so it does not depend on the order of the calls."""

    seed: int = 0
    kind = "gaussian"
    valid_levels = range(1, 10_001)
    level_description = "a variance in 8-bit pixel values"
    mean: ClassVar[float] = 0

    def __call__(self, image: Pixels) -> Pixels:
        rng = np.random.default_rng([self.seed, self.level, int(hash_pixels(image), 16)])
        noise = rng.standard_normal(image.shape, np.float32)
        noise *= self.level**0.5
        noise += self.mean
        return np.asarray(cv2.add(image, noise, dtype=cv2.CV_8U), np.uint8)


class BencoJpeg(Corruption):
    """IMDLBenCo's JPEG compression. It passes RGB to a BGR encoder, which swaps the weights of red and blue."""

    kind = Jpeg.kind
    valid_levels = Jpeg.valid_levels
    level_description = Jpeg.level_description

    def __call__(self, image: Pixels) -> Pixels:
        _, encoded = cv2.imencode(".jpg", np.ascontiguousarray(image), (cv2.IMWRITE_JPEG_QUALITY, self.level))
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED), np.uint8)


class BencoNoise(GaussianNoise):
    """IMDLBenCo's Gaussian noise, which truncates instead of rounding."""

    mean = -0.5


def to_imdlbenco_variant(corruption: Corruption) -> Corruption:
    if isinstance(corruption, GaussianNoise):
        return BencoNoise(corruption.level, corruption.seed)
    return BencoJpeg(corruption.level) if isinstance(corruption, Jpeg) else corruption


CORRUPTION_TYPES: dict[str, type[Corruption]] = {cls.kind: cls for cls in (Jpeg, Resize, Blur, GaussianNoise)}


def parse_corruption(name: str, seed: int = 0) -> Corruption | None:
    """Parse a name such as `jpeg-90`. Return None if `name` does not have that form."""
    match = re.fullmatch(rf"({'|'.join(CORRUPTION_TYPES)})-([0-9]{{1,9}})", name)
    if match is None:
        return None
    cls, level = CORRUPTION_TYPES[match[1]], int(match[2])
    if level not in cls.valid_levels:
        raise RlgcError(
            f"{name}: the number must be {cls.level_description}, from {cls.valid_levels[0]} to {cls.valid_levels[-1]}."
        )
    return GaussianNoise(level, seed) if cls is GaussianNoise else cls(level)
