"""A small U-Net on learned high-pass filters, for the high-frequency traces of a diffusion model's decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.detectors.models.hpfcn import apply_high_pass_filters, build_conv_block, build_high_pass_filters


class UNet(nn.Module):
    """`widths` are the channel counts at 1/2, 1/4, 1/8 and 1/16 of the input resolution."""

    def __init__(self, widths: tuple[int, ...] = (32, 48, 64, 80)) -> None:
        super().__init__()
        self.filters = build_high_pass_filters()
        input_widths = (len(self.filters), *widths[:-1])
        self.down = nn.ModuleList(
            nn.Sequential(build_conv_block(in_channels, width, 2), build_conv_block(width, width))
            for in_channels, width in zip(input_widths, widths, strict=True)
        )
        self.up = nn.ModuleList(build_conv_block(widths[stage] + widths[stage + 1], widths[stage]) for stage in (2, 1))
        self.decide = nn.Sequential(nn.Conv2d(widths[1], 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        features = apply_high_pass_filters(images, self.filters, size_multiple=16)
        skips = []
        for block in self.down:
            features = block(features)
            skips.append(features)
        for block, skip in zip(self.up, (skips[2], skips[1]), strict=True):
            features = block(torch.cat([F.interpolate(features, scale_factor=2.0), skip], 1))
        logits = F.interpolate(self.decide(features).float(), scale_factor=2.0, mode="bilinear")
        return logits[..., :height, :width].sigmoid()
