"""Trains the bounds of a `BoundedNet`. The sensitive branch is replaced by its best and its worst case."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from branches import BranchTrainer, compute_branch_loss
from torch import Tensor, nn

from rlgc.detectors.models.bounded import BoundsBranch
from rlgc.detectors.models.texture import STRIDE, TextureNet
from rlgc.tensors import IMAGE_DIMS

CLEAN_WEIGHT = 1.5
"""Of the best-case kappa on clean crops. The worst-case kappa under attack has weight 1."""
LOWER_BOUND_WEIGHT = 0.5
"""Of the lower bound's own loss, which is the only gradient from a crop whose worst-case kappa is 0."""
UNPERTURBED_MASK_FRACTION = 0.1
"""In these crops the mask stays clean, so that the bounds do not learn to widen wherever it is."""


def initialize_bounds(bounds: BoundsBranch, robust: TextureNet) -> None:
    """Copy the weights of `robust`. The additional layers start as identities, and the gap's logits at 0."""
    for name in ("fine_filters", "coarse_filters"):
        getattr(bounds, name).data.copy_(getattr(robust, name))
    for layer in (bounds.down[1][-1], bounds.down[2][-1], bounds.narrow[0], bounds.up[0], bounds.head):
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
    bounds.stem.load_state_dict(robust.stem.state_dict())
    bounds.down.load_state_dict(robust.down.state_dict(), strict=False)
    bounds.narrow[1:].load_state_dict(robust.narrow.state_dict())
    bounds.up[1:].load_state_dict(robust.up.state_dict())
    for parameter, source in zip(bounds.head.parameters(), robust.head.parameters(), strict=True):
        parameter.data[: len(source)] = source.data


def compute_soft_kappas(forged_logits: Tensor, authentic_logits: Tensor, targets: Tensor) -> Tensor:
    """Return each crop's kappa if forged pixels get `forged_logits`, and the others `authentic_logits`."""
    true_positives = ((2 * forged_logits).sigmoid() * targets).sum(IMAGE_DIMS)
    positives = true_positives + ((2 * authentic_logits).sigmoid() * (1 - targets)).sum(IMAGE_DIMS)
    expected = positives * targets.mean(IMAGE_DIMS)
    return 2 * (true_positives - expected) / (positives + targets.sum(IMAGE_DIMS) - 2 * expected + 5)


def compute_worst_case_error(targets: Tensor, bounds: Tensor) -> Tensor:
    """Return each crop's negative log Dice in the worst case. Arctangent saturates more slowly than a sigmoid."""
    lower, upper = (0.5 + (2 * bounds).atan() / torch.pi).split(1, 1)
    true_positives = (lower * targets).sum(IMAGE_DIMS)
    totals = true_positives + (upper * (1 - targets) + targets).sum(IMAGE_DIMS)
    return totals.log() - (true_positives + 1).log()


class BoundsTrainer(BranchTrainer):
    def compute_loss(self, images: Tensor, masks: Tensor, rng: np.random.Generator) -> Tensor:
        count, targets = len(images), F.avg_pool2d(masks, STRIDE)
        adversarial = self.attack_crops(images, masks, partial(compute_worst_case_error, targets))
        is_restored = torch.rand_like(masks[..., :1, :1]) < UNPERTURBED_MASK_FRACTION
        adversarial = torch.where(is_restored & (masks > 0), images, adversarial)

        clean_count = count // 2
        bounds = self.compute_logits(torch.cat([adversarial, images[:clean_count]]))
        lower, upper = bounds.split(1, 1)
        all_targets = torch.cat([targets, targets[:clean_count]])
        best_kappas = compute_soft_kappas(upper[count:], lower[count:], targets[:clean_count])
        worst_kappas = compute_soft_kappas(lower, upper, all_targets)
        # The attacker can also leave the input of the bounds clean, and attack only the sensitive branch.
        paired_kappas = torch.minimum(worst_kappas[:clean_count], worst_kappas[count:])
        robust_kappas = torch.cat([paired_kappas, worst_kappas[clean_count:count]]).relu()

        lower_bound_loss = compute_branch_loss(lower[:count], targets, self.config)
        return LOWER_BOUND_WEIGHT * lower_bound_loss - robust_kappas.mean() - CLEAN_WEIGHT * best_kappas.mean()
