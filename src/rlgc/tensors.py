"""Conversions between arrays and tensors, and small image operations that several packages share."""

from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

CPU = torch.device("cpu")
IMAGE_DIMS = (1, 2, 3)
"""The dimensions of one image in an N×C×H×W batch."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

type Rows = slice | list[int]
"""Indices into a batch."""


def images_to_tensor(images: NDArray[Any], device: torch.device = CPU) -> Tensor:
    """Convert N×H×W×3 pixels to N×3×H×W floats from 0 to 255."""
    return torch.tensor(images, device=device).permute(0, 3, 1, 2).float()


def maps_to_tensor(maps: NDArray[Any], device: torch.device = CPU) -> Tensor:
    """Convert N×H×W masks or maps to N×1×H×W floats."""
    return torch.tensor(maps, device=device)[:, None].float()


def tensor_to_images(images: Tensor) -> NDArray[Any]:
    """Convert N×3×H×W integer values to N×H×W×3 uint8 pixels."""
    return images.detach().permute(0, 2, 3, 1).to(torch.uint8).contiguous().cpu().numpy()


def select_rows[T](items: list[T], rows: Rows) -> list[T]:
    """Index a list as `rows` indexes a tensor."""
    return items[rows] if isinstance(rows, slice) else [items[index] for index in rows]


def apply_box_blur(maps: Tensor, size: int) -> Tensor:
    """Return the mean over a `size`×`size` window around each pixel, with the border replicated."""
    # With the batch folded into the channels, the depthwise convolution is several times as fast on a CPU.
    padded = F.pad(maps, [size // 2] * 4, mode="replicate").flatten(0, 1)[None]
    kernel = maps.new_full((padded.shape[1], 1, size, size), 1 / size**2)
    return F.conv2d(padded, kernel, groups=len(kernel)).view(maps.shape) if len(maps) else maps


def apply_random_flips(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Flip the batch vertically, horizontally and in channel order at random. Flips preserve inpainting traces."""
    axes = [axis for axis in (2, 3) if torch.randint(2, ())]
    images, masks = images.flip(axes), masks.flip(axes)
    if torch.randint(4, ()) == 0:
        images = images.flip(1)
    return images, masks


def repeat_tile(tile: Tensor, height: int, width: int) -> Tensor:
    """Repeat a C×h×w `tile`, and crop the result to C×`height`×`width`."""
    return tile.repeat(1, height // tile.shape[1] + 1, width // tile.shape[2] + 1)[:, :height, :width]


def compress_range(values: Tensor) -> Tensor:
    """Linear near zero and a square root beyond. It replaces asinh, which is far slower on CPUs."""
    return values * (1 + values.abs()).rsqrt()


def compute_logits(probabilities: Tensor) -> Tensor:
    return probabilities.logit(1e-6)


def apply_straight_through(values: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly `values`, with the gradient of `surrogate`."""
    return values.detach() + (surrogate - surrogate.detach())


def recenter_threshold(probabilities: Tensor, threshold: float) -> Tensor:
    """Shift the logits so that `threshold` maps to 0.5. This keeps the order, and so the AUC."""
    if threshold == 0.5:
        return probabilities
    positive = probabilities * (1 - threshold)
    return positive / (positive + (1 - probabilities) * threshold)


def to_channels_last[Network: nn.Module](network: Network) -> Network:
    network.to(memory_format=torch.channels_last)
    return network


def get_device(network: nn.Module) -> torch.device:
    return next(network.parameters()).device
