"""Crop sampling and losses that correct for the fraction of forged pixels in training crops."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.data.crops import CropSampler
from rlgc.tensors import IMAGE_DIMS, apply_random_flips, images_to_tensor, maps_to_tensor

DICE_SMOOTHING = 50
"""In pixels. It bounds the gradient of a crop with very few forged pixels."""


def compute_crop_dice(probabilities: Tensor, masks: Tensor, smoothing: float = DICE_SMOOTHING) -> Tensor:
    """Return each crop's soft Dice coefficient, which is 0 for a crop without forged pixels."""
    totals = (probabilities + masks).sum(IMAGE_DIMS) + smoothing
    return 2 * (probabilities * masks).sum(IMAGE_DIMS) / totals


@dataclass(frozen=True)
class ClassBalance:
    """Crops hold far more forged pixels than whole images do. Uncorrected, that raises the false positive rate.

    The field names are stored in the `settings` of weight files and checkpoints.
    """

    anywhere_share: float = 0.35
    """The fraction of crops at a uniformly random position. The others are centered on a forged pixel."""
    jitter: float = 0.4
    """The maximum random offset of a crop, as a fraction of its size."""
    untouched_weight: float = 3.0
    """The loss weight of an authentic pixel. A forged pixel has weight 1."""
    dice_weight: float = 0.5

    def sample_batch(
        self, sampler: CropSampler, count: int, step: int, seed: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return `count` randomly flipped crops, as 8-bit pixel values, and their masks."""
        images, masks = sampler.sample_batch(count, step, np.random.default_rng(seed), self.anywhere_share, self.jitter)
        return apply_random_flips(images_to_tensor(images, device), maps_to_tensor(masks, device))

    def compute_loss(self, probabilities: Tensor, masks: Tensor, per_crop_dice: bool = False) -> Tensor:
        """Return the weighted cross-entropy plus the Dice loss of the whole batch.

        With `per_crop_dice`, Dice is averaged over the crops, so that a small forgery counts as much as a large one,
        and its false positives are weighted by `untouched_weight` too.
        """
        pixel_weights = masks + self.untouched_weight * (1 - masks)
        if per_crop_dice:
            dice = compute_crop_dice(pixel_weights * probabilities, masks).mean()
        else:
            dice = (2 * (probabilities * masks).sum() + 1) / (probabilities.sum() + masks.sum() + 1)
        cross_entropy = F.binary_cross_entropy(probabilities, masks, pixel_weights)
        return cross_entropy + self.dice_weight * (1 - dice)


def compute_balanced_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy with both classes weighted equally, whatever their counts."""
    class_counts = torch.where(labels > 0, labels.sum(), (1 - labels).sum())
    return F.binary_cross_entropy_with_logits(logits, labels, 0.5 / class_counts, reduction="sum")
