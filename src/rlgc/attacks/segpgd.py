"""SegPGD (Gu et al., ECCV 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlgc.attacks.base import AttackBatch
from rlgc.attacks.cross_entropy import WeightedPGD


@dataclass(frozen=True)
class SegPGD(WeightedPGD):
    """At first only correctly classified pixels count. The weight of the others rises linearly towards one half."""

    name: str = "segpgd"

    def compute_pixel_weights(self, step_index: int, batch: AttackBatch, margins: Tensor) -> Tensor:
        misclassified_weight = step_index / (2 * batch.budget)
        return torch.where(margins > 0, 1 - misclassified_weight, misclassified_weight)
