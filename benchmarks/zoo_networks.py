"""The zoo's small architectures, which train from scratch. Module attributes are state_dict keys."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from scipy.fft import dct
from torch import Tensor, nn

import rlgc
from rlgc.detectors.models.hpfcn import build_conv_block
from rlgc.detectors.models.iidnet import apply_bayar_constraint
from rlgc.devices import use_full_precision


class PoolingUNet(nn.Module):
    """Learned zero-sum 5×5 filters, full-resolution features, max pooling and transposed convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.randn(8, 3, 5, 5) * 0.02)
        with torch.no_grad():
            laplacian = torch.tensor([[0.0, -1, 0], [-1, 4, -1], [0, -1, 0]])
            self.filters[:, :, 1:4, 1:4] += torch.randn(8, 3, 1, 1) * 0.15 * laplacian
        self.down = nn.ModuleList(
            [self.build_block(16, 16), self.build_block(16, 32, 32), self.build_block(32, 48, 48, 48)]
        )
        self.up = nn.ConvTranspose2d(48, 32, 2, 2)
        self.decide = nn.Sequential(self.build_block(64, 24), nn.ConvTranspose2d(24, 1, 8, 4, 2))

    @staticmethod
    def build_block(*widths: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise(widths):
            convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.1)]
        return nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = F.pad(images * 255, (2, 2 + -width % 8, 2, 2 + -height % 8), mode="reflect")
        kernels = self.filters - self.filters.mean((2, 3), keepdim=True)
        with use_full_precision(images.device):
            residuals = F.conv2d(padded.contiguous(memory_format=torch.channels_last), kernels)
        compressed = F.softsign(residuals)
        features, skips = torch.cat([compressed, compressed.abs()], 1), []
        for index, block in enumerate(self.down):
            features = block(F.max_pool2d(features, 2) if index else F.avg_pool2d(features, 2))
            skips.append(features)
        logits = self.decide(torch.cat([self.up(features), skips[1]], 1)).float()
        return logits[..., :height, :width].sigmoid()


class PatchMixer(nn.Module):
    """4×4 patches of diagonal and color differences, then ConvNeXt-style blocks with layer norm."""

    def __init__(self, width: int = 48, depth: int = 4) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Conv2d(10, 16, 2, 2), nn.GELU(), nn.Conv2d(16, width, 2, 2))
        self.spread = nn.ModuleList(nn.Conv2d(width, width, 5, padding=2, groups=width) for _ in range(depth))
        self.mix = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(depth)
        )
        self.decide = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = F.pad(images * 255, (0, 1 + -width % 4, 0, 1 + -height % 4), mode="replicate")
        vertical = padded[..., 1:, :] - padded[..., :-1, :]
        cross = vertical[..., 1:] - vertical[..., :-1]
        diagonal = padded[..., 1:, 1:] - padded[..., :-1, :-1]
        color = [part[:, :2] - part[:, 1:] for part in (cross, diagonal)]
        residuals = 2 * F.softsign(torch.cat([cross / 2, diagonal / 4, color[0], color[1] / 2], 1))
        features = self.embed(residuals.contiguous(memory_format=torch.channels_last))
        for spread, mix in zip(self.spread, self.mix, strict=True):
            features = features + mix(spread(features).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        logits = F.interpolate(self.decide(features).float(), scale_factor=4.0, mode="bilinear")
        return logits[..., :height, :width].sigmoid()


class Srm(nn.Module):
    """Three fixed filters of the spatial rich model on each color, truncated, as in RGB-N and ManTra-Net."""

    channels, stride = 9, 1
    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        second_difference = torch.tensor([0.0, 1, -2, 1, 0])
        edge, inner = [-1.0, 2, -2, 2, -1], [2.0, -6, 8, -6, 2]
        square = torch.tensor([edge, inner, [-2, 8, -12, 8, -2], inner, edge])
        horizontal = torch.eye(5)[2].outer(second_difference)
        kernels = torch.stack([-second_difference.outer(second_difference) / 4, square / 12, horizontal / 2])
        self.register_buffer("kernels", kernels.repeat(3, 1, 1)[:, None])

    def forward(self, pixel_values: Tensor) -> Tensor:
        padded = F.pad(pixel_values, (2, 2, 2, 2), mode="reflect")
        return F.conv2d(padded, self.kernels, groups=3).clamp(-3, 3)


class Bayar(nn.Module):
    """Learned prediction errors, as in MVSS-Net and ManTra-Net."""

    channels, stride = 12, 1

    def __init__(self) -> None:
        super().__init__()
        neighborhood = F.pad(torch.ones(3, 3), (1, 1, 1, 1))
        self.kernels = nn.Parameter(torch.rand(self.channels, 1, 5, 5) * (neighborhood + 0.1))
        self.mix = nn.Conv2d(self.channels, self.channels, 1, bias=False)

    def forward(self, pixel_values: Tensor) -> Tensor:
        padded = F.pad(pixel_values, (2, 2, 2, 2), mode="reflect")
        errors = F.conv2d(padded, apply_bayar_constraint(self.kernels), groups=3)
        return self.mix(errors).tanh()


class BlockDct(nn.Module):
    """The magnitudes of 4×4 cosine transforms of luma and two color differences, after CAT-Net."""

    channels, stride = 45, 2
    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        basis = torch.tensor(dct(torch.eye(4).numpy(), norm="ortho", axis=0))
        basis_images = torch.einsum("iy,jx->ijyx", basis, basis).flatten(0, 1)[1:]
        colors = torch.tensor([[0.3, 0.59, 0.11], [-0.34, -0.66, 1], [1, -0.84, -0.16]])
        self.register_buffer("kernels", torch.einsum("kc,wyx->kwcyx", colors, basis_images).flatten(0, 1))

    def forward(self, pixel_values: Tensor) -> Tensor:
        padded = F.pad(pixel_values, (1, 1, 1, 1), mode="reflect")
        return F.conv2d(padded, self.kernels, stride=2).abs().log1p()


class Pyramid(nn.Module):
    """Three stages of plain convolutions, and a decoder that sums them."""

    def __init__(self, front: Srm | Bayar | BlockDct, widths: tuple[int, int, int] = (24, 48, 64)) -> None:
        super().__init__()
        self.front = front
        strides = (2 // front.stride, 2, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(build_conv_block(in_channels, width, stride), build_conv_block(width, width))
            for in_channels, width, stride in zip((front.channels, *widths), widths, strides, strict=False)
        )
        self.decoder = Decoder(widths[1:])

    def forward(self, images: Tensor) -> Tensor:
        with use_full_precision(images.device):
            features = [self.front((images * 255).contiguous(memory_format=torch.channels_last))]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return self.decoder(features[2:], images.shape[2:])


class Decoder(nn.Module):
    def __init__(self, channels: tuple[int, ...], width: int = 32) -> None:
        super().__init__()
        self.sides = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.decide = nn.Sequential(build_conv_block(width, width), nn.Conv2d(width, 1, 3, padding=1))

    def forward(self, features: list[Tensor], size: torch.Size) -> Tensor:
        finest_size = features[0].shape[2:]
        laterals = (lateral(feature) for lateral, feature in zip(self.sides, features, strict=True))
        merged = sum(F.interpolate(lateral, finest_size) for lateral in laterals)
        return F.interpolate(self.decide(merged).float(), size, mode="bilinear").sigmoid()


class SeparateScore(nn.Module):
    """Takes the map from one network, and the score from the most confident pixels of another."""

    POOLED_FRACTION = 0.01

    def __init__(self, map_network: nn.Module, score_network: nn.Module) -> None:
        super().__init__()
        self.map_network, self.score_network = map_network, score_network

    def forward(self, images: Tensor) -> Any:
        probabilities = self.score_network(images).flatten(1)
        scores = probabilities.topk(max(1, int(self.POOLED_FRACTION * probabilities.shape[1]))).values.mean(1)
        return rlgc.Prediction(self.map_network(images), scores)
