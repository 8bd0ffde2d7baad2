"""The attack of adversarial training: a few steps of PGD from a random start."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchResponse
from rlgc.attacks.signed_gradient import Iterate, SignedGradientAttack
from rlgc.detectors.gradients import Logits


@dataclass(frozen=True, kw_only=True)
class TrainingAttack(SignedGradientAttack):
    """Takes n = `batch.budget` steps, whose size goes linearly from 1.25 epsilon to 1.5 epsilon / n."""

    name: str = "training"
    objective: Callable[[Logits], Tensor] = field(repr=False)
    """The detector's error, which the attack maximizes."""

    def create_iterate(self, batch: AttackBatch) -> Iterate:
        return Iterate(torch.empty_like(batch.images, dtype=torch.float32).uniform_(-batch.epsilon, batch.epsilon))

    def compute_loss(self, step_index: int, batch: AttackBatch, logits: Logits) -> Tensor:
        return -self.objective(logits)

    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        assert response.gradients is not None
        epsilon, step_count = response.batch.epsilon, response.batch.budget
        relative_step_sizes = torch.linspace(1.25, 1.5 / step_count, step_count)
        iterate.accumulate_gradients(response.gradients, momentum=0)
        iterate.take_step(float(relative_step_sizes[step_index]) * epsilon, radius=epsilon)
