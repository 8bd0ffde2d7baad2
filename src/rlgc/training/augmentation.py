"""Data augmentation for training crops. Images are N×3×H×W 8-bit pixel values, and masks are N×1×H×W."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import hadamard
from torch import Tensor

from rlgc.data.corruptions import Blur, Jpeg, Resize
from rlgc.data.sample import Pixels
from rlgc.tensors import apply_box_blur, images_to_tensor, repeat_tile, tensor_to_images

type PerturbationSampler = Callable[[int, int, int], Tensor]
"""From height, width and epsilon to a 3×H×W perturbation."""

WALSH_PERIOD = 8
WALSH_CHANNEL_SIGNS = ((1, 1, 1), (1, -1, 1), (1, 1, -1), (1, -1, -1))


def _sample_integer(low: int, high: int) -> int:
    """Return a uniform integer from `low` to `high` inclusive, drawn from PyTorch's generator."""
    return int(torch.randint(low, high + 1, ()))


def _apply_random_corruptions(image: Pixels) -> Pixels:
    """Apply JPEG compression, resizing or blur, or compression followed by one of the other two."""
    is_compressed = _sample_integer(0, 3) > 0
    if is_compressed:
        image = Jpeg(_sample_integer(60, 100))(image)
    if not is_compressed or _sample_integer(0, 2):
        corruption = Resize(_sample_integer(50, 99), restore_size=True) if _sample_integer(0, 1) else Blur(3)
        image = corruption(image)
    return image


def corrupt_backgrounds(images: Tensor, masks: Tensor, fraction: float) -> Tensor:
    """Corrupt the authentic pixels of `fraction` of the crops, as if the photo had been processed before inpainting."""
    if not fraction:
        return images
    backgrounds = [
        _apply_random_corruptions(image) if torch.rand(()) < fraction else image for image in tensor_to_images(images)
    ]
    return torch.where(masks > 0, images, images_to_tensor(np.stack(backgrounds), images.device))


def sample_noise_or_tiles(height: int, width: int, epsilon: int) -> Tensor:
    """Return white noise, blurred noise or a repeated random tile, gray or colored, with amplitude up to `epsilon`."""
    channel_count = (1, 3)[_sample_integer(0, 1)]
    variant = _sample_integer(0, 3)
    if variant < 2:
        pattern = torch.rand(channel_count, height, width) * 2 - 1
        if variant == 1 and _sample_integer(0, 1):
            pattern = apply_box_blur(pattern[None], 3)[0] * 3
    else:
        tile_height, tile_width = ((1, 2, 3, 4, 4, 8, size)[_sample_integer(0, 6)] for size in (height, width))
        pattern = repeat_tile(torch.rand(channel_count, tile_height, tile_width) * 2 - 1, height, width)
    amplitude = _sample_integer(1, epsilon) + 0.5
    return (pattern * amplitude).round().clamp(-epsilon, epsilon).expand(3, -1, -1)


@cache
def _build_walsh_tiles() -> Tensor:
    """Return every two-dimensional Walsh function of period 8 in four colors, as 256×3×8×8 signs."""
    walsh = torch.tensor(hadamard(WALSH_PERIOD)).float()
    return torch.einsum("kc,iy,jx->kijcyx", torch.tensor(WALSH_CHANNEL_SIGNS).float(), walsh, walsh).flatten(0, 2)


def sample_walsh_pattern(height: int, width: int, epsilon: int) -> Tensor:
    """Return a Walsh function with a random phase, and an amplitude from half of `epsilon` to all of it."""
    tiles = _build_walsh_tiles()
    tile = tiles[torch.randint(len(tiles), ())]
    tile = tile.roll(torch.randint(WALSH_PERIOD, (2,)).tolist(), (1, 2))
    if torch.rand(()) < 0.5:
        tile = tile[:1].expand(3, -1, -1)
    return repeat_tile(tile, height, width) * _sample_integer((epsilon + 1) // 2, epsilon)


def sample_perturbation_regions(masks: Tensor) -> Tensor:
    """Return `masks` plus random authentic blobs, so that the presence of a perturbation does not leak the label."""
    blobs = F.interpolate(torch.rand(len(masks), 1, 3, 3), masks.shape[2:], mode="bicubic") > 0.68
    return torch.maximum(masks, blobs.to(masks))


def add_random_perturbations(
    images: Tensor,
    masks: Tensor,
    epsilon: int = 4,
    fraction: float = 0.5,
    sampler: PerturbationSampler = sample_noise_or_tiles,
) -> Tensor:
    """Add a perturbation from `sampler` to `fraction` of the crops, either everywhere or around the forgery."""
    crop_count, _, height, width = images.shape
    perturbed = images.clone()
    regions = sample_perturbation_regions(masks)
    for index in range(crop_count):
        if torch.rand(()) < fraction:
            perturbation = sampler(height, width, epsilon).to(images.device)
            perturbed[index] += perturbation * regions[index] if _sample_integer(0, 2) else perturbation
    return perturbed.clamp(0, 255)
