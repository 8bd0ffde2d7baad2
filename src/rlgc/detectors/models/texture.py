"""A detector on texture energy. Energy is flat near zero, so it does not amplify a small perturbation."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STRIDE = 4
FILTER_COUNT = 16


def sample_difference_kernels() -> Tensor:
    """Return 4×4 kernels that subtract two nearby pixels. Sparse kernels have a low L-inf sensitivity."""
    coordinates = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    nearby_pairs = (torch.cdist(coordinates, coordinates, p=1) <= 2).triu(1).nonzero()
    selected_pairs = nearby_pairs[torch.randperm(len(nearby_pairs))[:FILTER_COUNT]]
    first, second = F.one_hot(selected_pairs, 16).unbind(1)
    return 0.2 * (first - second).view(FILTER_COUNT, 1, 4, 4) + 0.005 * torch.randn(FILTER_COUNT, 3, 4, 4)


def pad_to_stride(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    return F.pad(images, (0, -width % STRIDE, 0, -height % STRIDE), mode="replicate")


def upsample_logits(logits: Tensor, images: Tensor) -> Tensor:
    """Return `logits`, which have a stride of `STRIDE`, at the size of the unpadded `images`."""
    return F.interpolate(logits, scale_factor=float(STRIDE), mode="bilinear")[..., : images.shape[2], : images.shape[3]]


def compute_max_region_logit(logits: Tensor) -> Tensor:
    """Return, for each map, a smooth maximum of the mean logit over regions of 20×20 image pixels."""
    region_means = F.avg_pool2d(logits, 5, 1, 2, count_include_pad=False)
    return (3 * region_means).logsumexp((2, 3), keepdim=True) / 3 - 1.5


class ResidualConv(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(F.silu(features))


class TextureNet(nn.Module):
    """Learned zero-sum filters at two scales, then a U-Net that starts at 1/8 of the input resolution.

    Args:
        texture_scale: In 8-bit pixel values. Filter responses far below it contribute almost no energy.
        widths: The channel count of each encoder stage. Each stage halves the resolution.
        depths: The number of residual convolutions in each encoder stage.
        map_count: The number of output channels.
    """

    def __init__(
        self, texture_scale: float, widths: tuple[int, ...], depths: tuple[int, ...] = (1, 2, 1), map_count: int = 1
    ) -> None:
        super().__init__()
        self.texture_scale = texture_scale
        self.fine_filters = nn.Parameter(sample_difference_kernels())
        self.coarse_filters = nn.Parameter(sample_difference_kernels())
        self.stem = nn.Conv2d(3 * FILTER_COUNT, 32, 1)
        self.down = nn.ModuleList(
            nn.Sequential(
                nn.SiLU(), nn.Conv2d(in_channels, width, 3, 2, 1), *(ResidualConv(width) for _ in range(depth))
            )
            for in_channels, width, depth in zip((32, *widths[:-1]), widths, depths, strict=True)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(deeper, width, 1) for deeper, width in pairwise(widths[::-1]))
        self.up = nn.ModuleList(ResidualConv(width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4 * map_count, 3, padding=1)

    def _apply_filters(self, pixel_values: Tensor, filters: Tensor) -> Tensor:
        kernels = F.normalize(filters - filters.mean((2, 3), keepdim=True), dim=(1, 2, 3))
        return F.conv2d(pixel_values, kernels / self.texture_scale, stride=2, padding=1)

    def forward(self, pixel_values: Tensor) -> Tensor:
        """Map 8-bit pixel values, whose height and width are multiples of `STRIDE`, to logits at that stride."""
        centered = (pixel_values - 128).contiguous(memory_format=torch.channels_last)
        fine = self._apply_filters(centered, self.fine_filters)
        coarse = self._apply_filters(F.avg_pool2d(centered, 2), self.coarse_filters)
        fine_energy = F.avg_pool2d(fine.square(), 2)
        coarse_energy = coarse.square()
        signed_responses = 2 * coarse * (coarse_energy + 9).rsqrt()
        log_energies = (torch.cat([fine_energy, coarse_energy], 1) + 1).log()  # log1p is slow on CPUs.
        features = self.stem(torch.cat([log_energies, signed_responses], 1) - 0.5)

        skips = []
        for stage in self.down:
            features = stage(features)
            skips.append(features)
        for projection, block, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            upsampled = F.interpolate(projection(features), scale_factor=2.0)
            features = block(skip + upsampled[..., : skip.shape[2], : skip.shape[3]])
        logits = F.pixel_shuffle(self.head(F.silu(features)), 2).float()
        return logits[..., : coarse.shape[2], : coarse.shape[3]]
