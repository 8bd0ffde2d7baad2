"""In-memory data: arrays, tensors, Pillow images, and PyTorch data sets and data loaders."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rlgc.data.binarization import Polarity
from rlgc.data.images import convert_to_rgb
from rlgc.data.masks import FLOAT_OVERSHOOT, DecodedMask, decode_mask
from rlgc.data.sample import Pixels, Sample
from rlgc.errors import RlgcError


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")  # This package does not import PyTorch.


def _convert_tensor(tensor: Any) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    return np.asarray((tensor.float() if tensor.is_floating_point() else tensor).numpy())


def _quantize_floats(image: NDArray[Any], name: str) -> Pixels:
    """Convert floats in [0, 1], or integer-valued floats in [0, 255], to 8 bits."""
    low, high = image.min(), image.max()
    is_8_bit = low >= 0 and 1 < high <= 255 and np.array_equal(image, image.round())
    if not (is_8_bit or (low >= -FLOAT_OVERSHOOT and high <= 1 + FLOAT_OVERSHOOT)):
        raise RlgcError(
            f"{name}: its values range from {low:.3g} to {high:.3g}, not from 0 to 1. Remove the normalization from "
            "the data, and pass mean and std to rlgc.load_detector."
        )
    return np.asarray((image * (1 if is_8_bit else 255)).round().clip(0, 255), np.uint8)


def _convert_image(image: Any, name: str) -> Pixels:
    if isinstance(image, Image.Image):
        return convert_to_rgb(image, name)
    if _is_tensor(image):
        image = _convert_tensor(image)
        image = image.transpose(1, 2, 0) if image.ndim == 3 and len(image) == 3 else image
        image = _quantize_floats(image, name) if image.dtype.kind == "f" else image
    pixels = np.asarray(image, order="C")
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise RlgcError(
            f"{name}: expected an RGB uint8 H×W×3 array, or a 3×H×W tensor, not {pixels.dtype} {pixels.shape}."
        )
    return pixels


def _convert_mask(mask: Any, name: str, forged: Polarity) -> DecodedMask:
    if not isinstance(mask, Image.Image):
        mask = _convert_tensor(mask) if _is_tensor(mask) else np.asarray(mask)
    return decode_mask(mask, name, forged)


def _unbatch_item(item: Any) -> Iterator[Sample]:
    """Yield the unconverted samples of a pair or a batch. Further elements, such as a label, are ignored."""
    if isinstance(item, Sample):
        yield item
        return
    if isinstance(item, Mapping) and {"image", "mask"} <= item.keys():
        item = item["image"], item["mask"]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise RlgcError("Expected pairs, [(image, mask), …], or mappings with the keys image and mask.")
    image, mask = item[:2]
    if getattr(image, "ndim", 0) != 4:
        yield Sample("", image, mask)
    elif getattr(mask, "ndim", 0) < 3 or len(mask) != len(image):
        raise RlgcError(f"A batch of {len(image)} images needs as many masks, N×H×W or N×1×H×W.")
    else:
        yield from (Sample("", *pair) for pair in zip(image, mask, strict=True))


def _iterate_items(data: Any) -> Iterable[Any]:
    if isinstance(data, tuple | list) and data and getattr(data[0], "ndim", 0) == 4:
        return [data]
    # A map-style PyTorch data set need not raise IndexError at its end.
    return data if isinstance(data, Iterable) else (data[index] for index in range(len(data)))


def convert_samples(data: Any, forged: Polarity) -> Iterator[tuple[Sample, DecodedMask]]:
    """Yield each sample of `data` with 8-bit pixels and a boolean mask. Unnamed samples are named by their index."""
    for index, sample in enumerate(sample for item in _iterate_items(data) for sample in _unbatch_item(item)):
        name = sample.name or f"{index:05d}.png"
        image = _convert_image(sample.image, name)
        if sample.mask is None:
            decoded = DecodedMask(np.zeros(image.shape[:2], bool))
        else:
            decoded = _convert_mask(sample.mask, name, forged)
        yield replace(sample, name=name, image=image, mask=decoded.mask), decoded
