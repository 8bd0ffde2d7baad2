"""A PyTorch module with its own input/output format: it takes BGR in [-1, 1] and returns (edge, region) logits."""

import torch.nn.functional as F
from torch import Tensor, nn


class SmoothnessDetector(nn.Module):
    """Predicts regions with less high-frequency detail than a camera image has as forged."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        detail = (images - blurred).abs().mean(1, keepdim=True) * 127.5
        region = 8 * (0.6 - F.avg_pool2d(detail, 9, 1, 4, count_include_pad=False))
        return detail, region


def build() -> nn.Module:
    return SmoothnessDetector()
