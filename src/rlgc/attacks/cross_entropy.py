"""What the published white-box baselines share: they maximize the cross-entropy of the map against the true mask."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchResponse
from rlgc.attacks.signed_gradient import Iterate, SignedGradientAttack
from rlgc.detectors.gradients import Logits
from rlgc.tensors import IMAGE_DIMS
from rlgc.threat_model import Goal


@dataclass(frozen=True)
class CrossEntropyAttack(SignedGradientAttack):
    """It ignores an image-level score, since none of these publications has one."""

    goal: ClassVar[Goal] = Goal.MIN_KAPPA

    def compute_pixel_weights(self, step_index: int, batch: AttackBatch, margins: Tensor) -> Tensor | float:
        """`margins` are the logits of each pixel's true class. No gradient passes through the weights."""
        return 1.0

    def compute_loss(self, step_index: int, batch: AttackBatch, logits: Logits) -> Tensor:
        margins = torch.where(batch.masks, logits.maps, -logits.maps)
        weights = self.compute_pixel_weights(step_index, batch, margins.detach())
        return (weights * F.logsigmoid(margins)).mean(IMAGE_DIMS)


def sample_random_start(batch: AttackBatch) -> Iterate:
    """Return perturbations that are uniform within epsilon."""
    uniform = np.stack([rng.random(batch.images.shape[1:], np.float32) for rng in batch.rngs])
    iterate = Iterate(torch.from_numpy((2 * uniform - 1) * batch.epsilon).to(batch.images.device))
    iterate.clip_to_pixel_range(batch.images)
    return iterate


@dataclass(frozen=True)
class WeightedPGD(CrossEntropyAttack):
    """Plain PGD from a random start. A subclass defines the pixel weights."""

    step_size: float = 1 / 3
    """As a fraction of epsilon. CosPGD's authors take steps of 0.01 at epsilon 0.03, for SegPGD too."""

    def create_iterate(self, batch: AttackBatch) -> Iterate:
        return sample_random_start(batch)

    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        assert response.gradients is not None
        epsilon = response.batch.epsilon
        iterate.accumulate_gradients(response.gradients, momentum=0)
        iterate.take_step(self.step_size * epsilon, epsilon)
        iterate.clip_to_pixel_range(response.batch.images)
