"""Exploration noise that is correlated across agents.

A detector barely responds to independent ±1 noise, but responds strongly to a pattern or a filter. Most of the noise
is therefore shared within a block, as a periodic pattern or as a random projection of the policy's own features. The
blocks are independent, so one prediction evaluates many perturbations.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.learning.compact import PERIOD
from rlgc.learning.environment import IMAGE_DIMS
from rlgc.tensors import apply_box_blur


def compute_masked_rms(values: Tensor, mask: Tensor, variance_floor: float = 1e-6) -> Tensor:
    """Return the root mean square of each image's `values` inside `mask`, as N×1×1×1."""
    squared_sum = (values.square() * mask).sum(IMAGE_DIMS, keepdim=True)
    value_count = values.shape[1] * mask.sum(IMAGE_DIMS, keepdim=True)
    return (squared_sum / value_count.clamp_min(1) + variance_floor).sqrt()


def _sample_normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def _split_into_blocks(maps: Tensor, rows: int, columns: int, block_size: int) -> Tensor:
    """Pad N×C×H×W `maps`, and rearrange them to N × rows × columns × block_size² × C."""
    padding = (0, columns * block_size - maps.shape[3], 0, rows * block_size - maps.shape[2])
    padded = F.pad(maps, padding) if any(padding) else maps
    blocks = padded.view(*maps.shape[:2], rows, block_size, columns, block_size)
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3, 4)


@dataclass(frozen=True)
class Exploration:
    """The distribution of the action noise. Standard deviations are in 8-bit pixel values."""

    pixel: float = 0.2
    """The standard deviation of the independent noise."""
    pattern: float = 0.35
    """The standard deviation of the periodic patterns."""
    feature: float = 0.45
    """The standard deviation of each feature projection."""
    block: int = 32
    """The size of the blocks that share one pattern."""
    feature_block: int = 16
    """The size of the blocks that share one feature projection."""
    grey_share: float = 0.5
    """The correlation between a pixel's three channels."""
    ridge: float = 0.1
    """Regularizes the whitening of the features, as a fraction of their mean variance."""
    blur: int = 1
    """Above 1, the size of a box filter that smooths the noise and preserves its RMS."""

    def sample_noise(
        self, feature_maps: Sequence[Tensor], mask: Tensor, sample_count: int, generator: torch.Generator
    ) -> Sequence[Tensor]:
        """Return `sample_count` independent N×3×H×W noise tensors. `generator` must be on the device of `mask`."""
        height, width = mask.shape[2:]
        masks = mask.repeat(sample_count, 1, 1, 1)
        noise = self.pixel * _sample_normal(generator, len(masks), 3, height, width)
        noise.add_(self._sample_patterns(len(masks), height, width, generator), alpha=self.pattern)
        for features in feature_maps:
            projections = self._sample_projections(features, mask, sample_count, generator)
            noise.addcdiv_(projections, compute_masked_rms(projections, masks), value=self.feature)
        if self.blur > 1:
            blurred = apply_box_blur(noise, self.blur)
            noise = blurred * (compute_masked_rms(noise, masks) / compute_masked_rms(blurred, masks))

        chroma_gain = math.sqrt(1 - self.grey_share)
        luma_gain = math.sqrt(1 + 2 * self.grey_share)
        luma = noise.mean(1, keepdim=True)
        return noise.mul_(chroma_gain).add_(luma, alpha=luma_gain - chroma_gain).chunk(sample_count)

    def _sample_patterns(self, count: int, height: int, width: int, generator: torch.Generator) -> Tensor:
        """Return a random tile for each block. Each image has a period of `PERIOD`, a half or a quarter of it."""
        device = generator.device
        periods = PERIOD // 2 ** torch.randint(3, (count, 1), generator=generator, device=device)
        rows, columns = math.ceil(height / self.block), math.ceil(width / self.block)
        patterns = _sample_normal(generator, count, 3, rows * PERIOD, columns * PERIOD)

        def compute_tile_indices(length: int) -> Tensor:
            positions = torch.arange(length, device=device)
            return positions // self.block * PERIOD + positions % periods

        patterns = patterns.gather(3, compute_tile_indices(width)[:, None, None, :].expand(-1, 3, rows * PERIOD, -1))
        return patterns.gather(2, compute_tile_indices(height)[:, None, :, None].expand(-1, 3, -1, width))

    def _sample_projections(
        self, features: Tensor, mask: Tensor, sample_count: int, generator: torch.Generator
    ) -> Tensor:
        """Return a random linear map of the whitened `features` for each block, as (sample_count × N)×3×H×W.

        `features` have one vector per pixel, or per 2×2 cell. Without whitening, the few features with the largest
        variance would dominate every projection.
        """
        batch_size, channels = features.shape[:2]
        height, width = mask.shape[2:]
        cell_size = 2 if features.shape[2] < height else 1
        rows, columns = math.ceil(height / self.feature_block), math.ceil(width / self.feature_block)
        block_size = self.feature_block // cell_size
        block_mask = _split_into_blocks(mask[..., ::cell_size, ::cell_size], rows, columns, block_size)
        block_features = _split_into_blocks(features, rows, columns, block_size)

        mask_area = block_mask.sum(IMAGE_DIMS, keepdim=True).clamp_min(1)
        feature_sum = block_mask.flatten(1)[:, None] @ block_features.flatten(1, 3)
        centered = (block_features - feature_sum[:, None, None] / mask_area).mul_(block_mask)
        vectors = centered.reshape(-1, channels)
        covariance = vectors.T @ vectors / mask_area.sum()
        covariance.diagonal().add_(self.ridge * covariance.diagonal().mean() + 1e-6)
        # Unlike `cholesky`, `cholesky_ex` does not synchronize with the host. The ridge keeps it from failing.
        factor, _ = torch.linalg.cholesky_ex(covariance, upper=True)
        whitening = torch.linalg.solve_triangular(factor, torch.eye(channels, device=mask.device), upper=True)

        output_channels = sample_count * 3 * cell_size**2
        weights = whitening @ _sample_normal(generator, batch_size, rows, columns, channels, output_channels)
        projections: Tensor = (weights.mT @ centered.mT).view(
            batch_size, rows, columns, sample_count, 3, cell_size, cell_size, block_size, block_size
        )
        # To sample, image, channel, then block, cell and pixel within the cell for each spatial axis.
        projections = projections.permute(3, 0, 4, 1, 7, 5, 2, 8, 6)
        padded_size = rows * self.feature_block, columns * self.feature_block
        return projections.reshape(-1, 3, *padded_size)[..., :height, :width]
