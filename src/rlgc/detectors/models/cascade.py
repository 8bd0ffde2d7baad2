"""The network of `reference-hardened`: an adversarially robust branch, with a sensitive branch as its fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.detectors.models.texture import TextureNet, compute_max_region_logit, pad_to_stride, upsample_logits


class RobustBranch(TextureNet):
    """Lowers all logits by the confidence of the strongest region, which makes false-positive attacks harder."""

    def __init__(self) -> None:
        super().__init__(12, (64, 96, 96))

    def forward(self, pixel_values: Tensor) -> Tensor:
        logits = super().forward(pixel_values)
        return logits - 0.4 * F.softplus(compute_max_region_logit(logits), beta=2)


class Cascade(nn.Module):
    """Uses the sensitive branch (`keen`) only on images in which the robust branch (`steady`) detects no region.

    A perturbation of a few 8-bit values can imitate faint inpainting in a flat region. A detector that always reports
    faint inpainting is therefore open to false-positive attacks, even on images with an obvious forgery. Here an
    attacker reaches the sensitive branch only after evading the robust one.
    """

    DETECTION_LOGIT = -0.5
    """The robust branch predicts when its strongest region exceeds this logit."""

    def __init__(self) -> None:
        super().__init__()
        self.steady = RobustBranch()
        self.keen = TextureNet(2, (48, 64, 80))

    def forward(self, images: Tensor) -> Tensor:
        pixel_values = pad_to_stride(255 * images)
        logits = self.steady(pixel_values)
        is_detected = compute_max_region_logit(logits) > self.DETECTION_LOGIT
        if torch.compiler.is_exporting() or not is_detected.all():
            logits = torch.where(is_detected, logits, self.keen(pixel_values))
        return upsample_logits(logits, images).sigmoid()
