"""CosPGD (Agnihotri et al., ICML 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlgc.attacks.base import AttackBatch
from rlgc.attacks.cross_entropy import WeightedPGD


@dataclass(frozen=True)
class CosPGD(WeightedPGD):
    """Weights each pixel by the cosine similarity of its two class probabilities to its one-hot label."""

    name: str = "cospgd"

    def compute_pixel_weights(self, step_index: int, batch: AttackBatch, margins: Tensor) -> Tensor:
        true_class_probabilities = margins.sigmoid()
        return true_class_probabilities / torch.hypot(true_class_probabilities, 1 - true_class_probabilities)
