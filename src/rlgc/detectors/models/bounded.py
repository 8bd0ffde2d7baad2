"""A sensitive branch whose logits are clamped by an adversarially robust one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.detectors.models.texture import TextureNet, compute_max_region_logit, pad_to_stride, upsample_logits


class BoundsBranch(TextureNet):
    """Predicts a lower and an upper bound of each logit, as N×2×H×W.

    The more confident the strongest region is, the lower and the closer both are. That protects an obvious forgery
    from false-positive attacks elsewhere, and leaves an image without one to the sensitive branch.
    """

    def __init__(self) -> None:
        super().__init__(12, widths=(64, 96, 96, 96), depths=(1, 3, 2, 1), map_count=2)

    def forward(self, pixel_values: Tensor) -> Tensor:
        logits, gap_logits = super().forward(pixel_values).split(1, 1)
        confidence = compute_max_region_logit(logits)
        lower = logits - 0.4 * F.softplus(confidence, beta=2)
        return torch.cat([lower, lower + F.softplus(gap_logits + 3 - 1.5 * confidence)], 1)


class BoundedNet(nn.Module):
    """An attacker who controls the sensitive branch entirely can still move each logit only between its bounds."""

    def __init__(self) -> None:
        super().__init__()
        self.bounds = BoundsBranch()
        self.sensitive = TextureNet(2, (48, 64, 80))

    def forward(self, images: Tensor) -> Tensor:
        pixel_values = pad_to_stride(255 * images)
        lower, upper = upsample_logits(self.bounds(pixel_values), images).split(1, 1)
        return upsample_logits(self.sensitive(pixel_values), images).clamp(lower, upper).sigmoid()
