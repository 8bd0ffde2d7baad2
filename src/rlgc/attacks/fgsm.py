"""The paper's white-box baselines (Goodfellow et al. 2015; Kurakin et al. 2017), with steps of one 8-bit value."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchResponse
from rlgc.attacks.signed_gradient import Iterate, SignedGradientAttack
from rlgc.detectors.gradients import Logits
from rlgc.tensors import IMAGE_DIMS


@dataclass(frozen=True)
class FGSM(SignedGradientAttack):
    """One gradient, whose sign is tried at every distance up to epsilon."""

    name: str = "fgsm"
    margin: float = 2.0
    flooding_weight: float = 1.0
    """The weight of the loss term that rewards false positives."""

    def count_steps(self, batch: AttackBatch) -> int:
        return batch.epsilon

    def count_gradients(self, batch: AttackBatch) -> int:
        return 1

    def compute_loss(self, step_index: int, batch: AttackBatch, logits: Logits) -> Tensor:
        evasion_losses = F.softplus(logits.maps + self.margin)
        false_positive_losses = self.flooding_weight * F.softplus(-logits.maps)
        losses = torch.where(batch.masks, evasion_losses, false_positive_losses).sum(IMAGE_DIMS)
        if logits.scores is None:
            return losses
        return losses + batch.masks.sum(IMAGE_DIMS) * F.softplus(logits.scores + self.margin)

    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        if response.gradients is not None:
            iterate.accumulate_gradients(response.gradients, momentum=0)
        iterate.take_step(1, response.batch.epsilon)
        iterate.clip_to_pixel_range(response.batch.images)


@dataclass(frozen=True)
class IFGSM(FGSM):
    """A new gradient at every step."""

    name: str = "ifgsm"
    inside_mask: bool = False

    def create_iterate(self, batch: AttackBatch) -> Iterate:
        iterate = super().create_iterate(batch)
        iterate.region = batch.masks if self.inside_mask else None
        return iterate

    def count_steps(self, batch: AttackBatch) -> int:
        return batch.budget

    def count_gradients(self, batch: AttackBatch) -> int:
        return batch.budget
