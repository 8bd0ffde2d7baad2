"""An image with its ground-truth mask, and the array types that all layers share."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""An RGB image, H×W×3."""
Mask = NDArray[np.bool_]
"""H×W, True at forged pixels."""
Map = NDArray[np.float32]
"""H×W, the probability that each pixel is forged."""
Box = tuple[slice, slice]


@dataclass(frozen=True)
class Sample:
    """An image and its mask. An empty mask marks an authentic image."""

    name: str
    image: Pixels
    mask: Mask
    source: str | None = None
    """Identifies the source photo. Samples with the same source never fall on both sides of a hold-out split."""
    inpainter: str | None = None

    @property
    def forged(self) -> bool:
        return bool(self.mask.any())


def hash_pixels(array: Pixels | Mask) -> str:
    """Return a digest of the shape and values of `array`, which is independent of the file format."""
    digest = hashlib.sha256(str(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def compute_bounding_box(mask: Mask, margin: int = 0, align: int = 1) -> Box:
    """Return the bounding box of a non-empty `mask`, grown by `margin`, with its origin at a multiple of `align`."""

    def compute_span(occupied: Mask) -> slice:
        indices = np.flatnonzero(occupied)
        start = max(int(indices[0]) - margin, 0) // align * align
        return slice(start, min(int(indices[-1]) + 1 + margin, len(occupied)))

    return compute_span(np.asarray(mask.any(axis=1))), compute_span(np.asarray(mask.any(axis=0)))
