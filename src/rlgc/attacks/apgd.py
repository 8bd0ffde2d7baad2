"""Auto-PGD with the cross-entropy loss (Croce and Hein, ICML 2020)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchResponse
from rlgc.attacks.cross_entropy import CrossEntropyAttack, sample_random_start
from rlgc.attacks.signed_gradient import Iterate
from rlgc.detectors.gradients import Logits, compute_unclamped_logits


@dataclass(kw_only=True)
class APGDIterate(Iterate):
    """The tensors from `step_sizes` on are N×1×1×1."""

    previous_perturbations: Tensor
    best_perturbations: Tensor
    best_gradients: Tensor
    step_sizes: Tensor
    previous_losses: Tensor
    best_losses: Tensor
    best_losses_at_checkpoint: Tensor
    improvement_counts: Tensor
    """The steps since the last checkpoint that lowered the loss."""
    halved_at_checkpoint: Tensor


def _find_checkpoints(step_count: int) -> dict[int, int]:
    """Return the number of steps since the previous checkpoint, by the step count at each one."""
    interval, decrement, min_interval = (max(int(fraction * step_count), 1) for fraction in (0.22, 0.03, 0.06))
    intervals, checkpoint = {}, interval
    while checkpoint < step_count:
        intervals[checkpoint] = interval
        interval = max(interval - decrement, min_interval)
        checkpoint += interval
    return intervals


@dataclass(frozen=True)
class APGD(CrossEntropyAttack):
    """At each checkpoint, an image without progress halves its step size and returns to its best iterate."""

    name: str = "apgd"
    first_step_size: float = 2.0
    """As a multiple of epsilon."""
    step_weight: float = 0.75
    """The weight of the new step. The rest repeats the previous one."""
    min_improvement_rate: float = 0.75
    """Progress requires that more than this fraction of the steps since the last checkpoint lowered the loss."""

    def create_iterate(self, batch: AttackBatch) -> APGDIterate:
        start = sample_random_start(batch).perturbations
        zeros = start.new_zeros(len(batch), 1, 1, 1)
        return APGDIterate(
            start,
            previous_perturbations=start,
            best_perturbations=start,
            best_gradients=torch.zeros_like(start),
            step_sizes=zeros + self.first_step_size * batch.epsilon,
            previous_losses=zeros + math.inf,
            best_losses=zeros + math.inf,
            best_losses_at_checkpoint=zeros + math.inf,
            improvement_counts=zeros,
            halved_at_checkpoint=torch.ones_like(zeros, dtype=torch.bool),
        )

    def _track_progress(self, step_index: int, iterate: APGDIterate, response: BatchResponse) -> None:
        assert response.gradients is not None
        logits = Logits(compute_unclamped_logits(response.predictions.maps), None)
        losses = self.compute_loss(step_index, response.batch, logits).view(-1, 1, 1, 1)
        if step_index:  # As in the authors' code, the first step always counts as an improvement.
            iterate.improvement_counts = iterate.improvement_counts + (losses < iterate.previous_losses)
            iterate.previous_losses = losses
        is_best = losses < iterate.best_losses
        iterate.best_losses = torch.where(is_best, losses, iterate.best_losses)
        iterate.best_perturbations = torch.where(is_best, iterate.perturbations, iterate.best_perturbations)
        iterate.best_gradients = torch.where(is_best, response.gradients, iterate.best_gradients)

    def _restart_without_progress(self, iterate: APGDIterate, interval: int) -> None:
        assert iterate.velocity is not None
        oscillates = iterate.improvement_counts <= self.min_improvement_rate * interval
        stagnates = ~iterate.halved_at_checkpoint & (iterate.best_losses >= iterate.best_losses_at_checkpoint)
        restarts = oscillates | stagnates
        iterate.step_sizes = torch.where(restarts, iterate.step_sizes / 2, iterate.step_sizes)
        iterate.perturbations = torch.where(restarts, iterate.best_perturbations, iterate.perturbations)
        iterate.velocity = torch.where(restarts, iterate.best_gradients, iterate.velocity)
        iterate.halved_at_checkpoint, iterate.best_losses_at_checkpoint = restarts, iterate.best_losses
        iterate.improvement_counts = torch.zeros_like(iterate.improvement_counts)

    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        assert isinstance(iterate, APGDIterate) and response.gradients is not None
        batch = response.batch
        iterate.accumulate_gradients(response.gradients, momentum=0)
        self._track_progress(step_index, iterate, response)
        if interval := _find_checkpoints(batch.budget).get(step_index):
            self._restart_without_progress(iterate, interval)

        current = iterate.perturbations.clone()
        iterate.take_step(iterate.step_sizes, batch.epsilon)
        iterate.clip_to_pixel_range(batch.images)
        if step_index:
            extrapolated = 2 * current - iterate.previous_perturbations
            iterate.perturbations.lerp_(extrapolated, 1 - self.step_weight).clamp_(-batch.epsilon, batch.epsilon)
            iterate.clip_to_pixel_range(batch.images)
        iterate.previous_perturbations = current
