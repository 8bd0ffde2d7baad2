"""Layers that the compact networks share: a few half-resolution convolutions over high-pass residuals."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.learning.environment import State
from rlgc.tensors import apply_box_blur, compress_range

PERIOD = 8
"""The period of the learned patterns, in pixels. Crops and tiles must start at a multiple of it."""
RECEPTIVE_RADIUS = 48
"""The radius of the receptive field, in pixels. Tiles that overlap by twice this keep the textures in phase."""


def repeat_to_size(tile: Tensor, reference: Tensor) -> Tensor:
    """Repeat `tile` to the height and width of `reference`, which must be multiples of the tile's."""
    return tile.repeat(1, 1, reference.shape[2] // tile.shape[2], reference.shape[3] // tile.shape[3])


def compute_residuals(image: Tensor) -> list[Tensor]:
    """Return the high-pass residual of `image` and its chroma, which are typical inputs of forensic detectors."""
    residual = image - apply_box_blur(image, 3)
    chroma = 3 * residual - (residual[:, :1] + residual[:, 1:2] + residual[:, 2:])
    return [compress_range(residual) / 2, compress_range(chroma) / 2]


def concatenate_features(features: list[Tensor]) -> Tensor:
    """Concatenate `features` along the channels, and pad height and width to a multiple of `PERIOD`."""
    height, width = features[0].shape[2:]
    concatenated = torch.cat(features, 1).contiguous(memory_format=torch.channels_last)
    padding = (0, -width % PERIOD, 0, -height % PERIOD)
    return F.pad(concatenated, padding) if any(padding) else concatenated


def upsample_cells(cells: Tensor, state: State) -> Tensor:
    """Convert four outputs per 2×2 cell to one output per pixel of `state.image`."""
    height, width = state.image.shape[2:]
    return F.pixel_shuffle(cells, 2)[..., :height, :width]


class PeriodicPattern(nn.Module):
    """A learned half-resolution pattern: the sum of a tile of `PERIOD` and one of half that, which learns faster."""

    def __init__(self, channels: int, initial_std: float = 0) -> None:
        super().__init__()
        self.short = nn.Parameter(initial_std * torch.randn(1, channels, PERIOD // 4, PERIOD // 4))
        self.long = nn.Parameter(initial_std / 2 * torch.randn(1, channels, PERIOD // 2, PERIOD // 2))

    def forward(self, reference: Tensor) -> Tensor:
        tile = self.long + repeat_to_size(self.short, self.long)
        return repeat_to_size(tile, reference)


class Trunk(nn.Module):
    """A stride-2 stem with a periodic position embedding, followed by two residual convolutions."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, width, 4, 2, 1)
        self.position = PeriodicPattern(width, 0.3)
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 3, 1, dilation, dilation) for dilation in (1, 2))

    def forward(self, features: Tensor) -> Tensor:
        stem = self.stem(features)
        hidden: Tensor = (stem + self.position(stem)).relu_()
        for layer in self.layers:
            hidden = hidden + layer(hidden).relu_()
        return hidden
