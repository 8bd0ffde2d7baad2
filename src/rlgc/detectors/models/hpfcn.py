"""A compact fully convolutional detector on high-pass residuals, after Li and Huang (ICCV 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.devices import use_full_precision
from rlgc.tensors import compress_range

FILTER_GAIN = 0.5
"""The filter parameters are scaled by this, which lowers their effective learning rate."""


def build_conv_block(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class Residual(nn.Sequential):
    """Adds a skip connection around each of its layers."""

    def forward(self, features: Tensor) -> Tensor:
        for layer in self:
            features = features + layer(features)
        return features


def build_high_pass_filters() -> nn.Parameter:
    """Return 16 trainable 5×5 kernels: differences and Laplacians of color and chroma, and luminance derivatives."""
    difference = torch.tensor([[0.0, 0, 0], [0, -1, 0], [0, 1, 0]])
    laplacian = torch.tensor([[0.0, -1, 0], [-1, 4, -1], [0, -1, 0]]) / 4
    color = torch.eye(3)
    chroma = 2 * (torch.eye(3) - 1 / 3)
    factors = [(color, difference / 2), (color, difference.T / 2), (color, laplacian), (chroma, laplacian * 2)]
    small_kernels = torch.cat([channel_mix[:, :, None, None] * kernel for channel_mix, kernel in factors])

    binomial = torch.tensor([1.0, 4, 6, 4, 1]) / 16
    first_derivative = binomial.outer(torch.tensor([-1.0, -1, 0, 1, 1]) / 6)
    second_derivative = binomial.outer(torch.tensor([1.0, 0, -2, 0, 1]) / 4)
    derivatives = torch.stack([first_derivative, first_derivative.T, second_derivative, second_derivative.T])
    large_kernels = derivatives[:, None].expand(-1, 3, -1, -1) / 3
    return nn.Parameter(torch.cat([F.pad(small_kernels, (1, 1, 1, 1)), large_kernels]) / FILTER_GAIN)


def apply_high_pass_filters(images: Tensor, filters: Tensor, size_multiple: int) -> Tensor:
    """Return the range-compressed residuals of `images` in [0, 1], padded to a multiple of `size_multiple`."""
    height, width = images.shape[2:]
    padding = (2, 2 + -width % size_multiple, 2, 2 + -height % size_multiple)
    padded = F.pad(images * 255, padding, mode="replicate").contiguous(memory_format=torch.channels_last)
    zero_sum_kernels = FILTER_GAIN * (filters - filters.mean((2, 3), keepdim=True))
    with use_full_precision(images.device):
        return compress_range(F.conv2d(padded, zero_sum_kernels))


class HPFCN(nn.Module):
    """Trainable high-pass filters, residual stages at 1/4 and 1/8 of the resolution, and a head on their sum."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.prefilters = build_high_pass_filters()
        fine_width, coarse_width = 2 * width, 3 * width
        self.fine = nn.Sequential(
            build_conv_block(len(self.prefilters), width, 2),
            Residual(build_conv_block(width, width)),
            build_conv_block(width, fine_width, 2),
            Residual(build_conv_block(fine_width, fine_width)),
        )
        self.coarse = nn.Sequential(
            build_conv_block(fine_width, coarse_width, 2),
            Residual(build_conv_block(coarse_width, coarse_width)),
            Residual(build_conv_block(coarse_width, coarse_width, dilation=2)),
            nn.Conv2d(coarse_width, fine_width, 1),
        )
        # Four logits for each cell give a map of half the input resolution.
        self.decide = nn.Sequential(
            build_conv_block(fine_width, width), nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2)
        )

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        fine = self.fine(apply_high_pass_filters(images, self.prefilters, size_multiple=8))
        logits = self.decide(fine + F.interpolate(self.coarse(fine), scale_factor=2.0)).float()
        return F.interpolate(logits, scale_factor=2.0, mode="bilinear")[..., :height, :width].sigmoid()
