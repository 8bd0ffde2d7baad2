"""Projected gradient descent on a smooth approximation of the goal, with every iterate rounded to 8 bits."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchResponse
from rlgc.attacks.signed_gradient import Iterate, SignedGradientAttack
from rlgc.detectors.gradients import Logits
from rlgc.metrics import THRESHOLD, compute_f1
from rlgc.tensors import IMAGE_DIMS, compute_logits
from rlgc.threat_model import Goal


def _interpolate(ends: tuple[float, float], fraction: float) -> float:
    return ends[0] + (ends[1] - ends[0]) * fraction


def _compute_soft_positives(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Like a sigmoid, but with heavy tails: pixels far from the threshold keep a gradient, at any scale of logits."""
    return 0.5 + torch.atan(logits / temperatures) / math.pi


def _dilate_masks(masks: Tensor, radius: int) -> Tensor:
    for _ in range(2):  # Along the width, then along the height.
        counts = F.pad(masks, (radius + 1, radius)).cumsum(3, dtype=torch.int32)
        masks = (counts[..., 2 * radius + 1 :] > counts[..., : -2 * radius - 1]).mT
    return masks.contiguous()


def _escape_zero_gradients(iterate: Iterate, response: BatchResponse) -> None:
    """A perfectly flat inpainting may lie on a non-differentiable point. Noise of ±1 moves it off."""
    assert response.gradients is not None
    height, width = response.gradients.shape[2:]
    for index, has_gradient in enumerate(response.gradients.flatten(1).any(1).tolist()):
        if not has_gradient:
            noise = response.batch.rngs[index].integers(-1, 2, (height, width, 3), np.int8)
            iterate.perturbations[index].copy_(torch.from_numpy(noise).permute(2, 0, 1))


@dataclass(frozen=True)
class PGD(SignedGradientAttack):
    """Minimizes kappa by any means. On an authentic image, it causes a false positive.

    A few plain steps come first, which succeed against a weak detector with a small perturbation. The rest start from
    a wider radius, in which a descent is easier to find, and shrink it to epsilon.
    """

    name: str = "pgd"
    first_steps: int = 4
    first_step_size: float = 0.25
    """As a fraction of epsilon, but at least one 8-bit value."""
    momentum: float = 0.5
    step_sizes: tuple[float, float] = (0.25, 0.04)
    """The first and the last, as fractions of the radius. They follow a cosine schedule."""
    temperatures: tuple[float, float] = (1.0, 0.08)
    usual_odds: float = 7.5
    """The temperatures suit clean logits of this magnitude. They shrink in proportion for smaller logits."""
    widest_radius: float = 2.0
    """As a multiple of epsilon."""
    shrinking_share: float = 0.4
    """The fraction of the steps over which the radius shrinks."""
    goal: ClassVar[Goal] = Goal.MIN_KAPPA
    attacks_authentic = True

    def _get_progress(self, step_count: int, budget: int) -> float:
        """Return the fraction of the main schedule that is complete after `step_count` steps."""
        return (step_count - self.first_steps) / (budget - self.first_steps) if step_count > self.first_steps else 0

    def _compute_temperatures(self, step_index: int, batch: AttackBatch) -> Tensor:
        assert batch.clean
        extremes = torch.stack(torch.aminmax(batch.clean.maps.flatten(1), dim=1))
        scales = (compute_logits(extremes).abs().amax(0) / self.usual_odds).clamp(1e-3, 1)
        return _interpolate(self.temperatures, self._get_progress(step_index, batch.budget)) * scales.view(-1, 1, 1, 1)

    def compute_loss(self, step_index: int, batch: AttackBatch, logits: Logits) -> Tensor:
        if batch.authentic and logits.scores is not None:
            return -logits.scores
        soft_positives = _compute_soft_positives(logits.maps, self._compute_temperatures(step_index, batch))
        predicted_positives = soft_positives.sum(IMAGE_DIMS)
        if batch.authentic:
            return -predicted_positives
        true_positives = (soft_positives * batch.masks).sum(IMAGE_DIMS)
        return compute_f1(true_positives, predicted_positives, batch.masks.sum(IMAGE_DIMS)).log()

    def get_soft_fractions(self, response: BatchResponse) -> Tensor | None:
        """Return the `soft_fractions` of `Iterate.take_step`. An image with a positive one stays within epsilon."""
        return None

    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        assert response.gradients is not None
        epsilon, soft_fractions = response.batch.epsilon, self.get_soft_fractions(response)
        if step_index == 0:
            _escape_zero_gradients(iterate, response)
        if step_index >= self.first_steps:
            iterate.region = None
        iterate.accumulate_gradients(response.gradients, self.momentum)
        if step_index < self.first_steps:
            iterate.take_step(max(1, self.first_step_size * epsilon), epsilon, soft_fractions)
            return
        progress = self._get_progress(step_index + 1, response.batch.budget)
        wide_radius = epsilon * _interpolate((self.widest_radius, 1), min(1, progress / self.shrinking_share))
        radius = wide_radius if soft_fractions is None else torch.where(soft_fractions > 0, epsilon, wide_radius)
        size_fraction = _interpolate(self.step_sizes, (1 - math.cos(math.pi * progress)) / 2)
        iterate.take_step(radius * size_fraction, radius, soft_fractions)


@dataclass(frozen=True)
class PGDHide(PGD):
    """Evades the map and the image-level score, with a penalty that keeps false positives from growing."""

    name: str = "pgd-hide"
    first_steps: int = 10
    first_ring: int = 8
    """The first steps perturb only the mask, dilated by this radius, and so cause no distant false positive."""
    first_margin: float = 2.0
    """They lower the logits to this far below the threshold."""
    temperatures: tuple[float, float] = (2.0, 0.2)
    free_flags: float = 0.9
    """False positives have no penalty below this fraction of the number that evasion allows."""
    score_margin: float = 1.0
    """The score's logit is lowered to this far below its threshold."""
    score_weight: float = 0.03
    faint_for_score: float = 0.2
    """The soft fraction once only a score remains. Full steps where its gradient is small would create new evidence."""
    goal = Goal.EVASION
    attacks_authentic = False

    def create_iterate(self, batch: AttackBatch) -> Iterate:
        iterate = super().create_iterate(batch)
        iterate.region = _dilate_masks(batch.masks, self.first_ring)
        return iterate

    def get_soft_fractions(self, response: BatchResponse) -> Tensor | None:
        if response.predictions.scores is None:
            return None
        criterion = response.batch.criterion
        detected = (criterion.is_detected(evaluation.kappa) for evaluation in response.evaluations)
        fractions = [0.0 if is_detected else self.faint_for_score for is_detected in detected]
        return response.predictions.maps.new_tensor(fractions).view(-1, 1, 1, 1)

    def _average_pixel_losses(self, batch: AttackBatch, map_logits: Tensor, pixel_losses: Tensor) -> Tensor:
        """Forged pixels always count. Authentic ones count once the positives approach the limits of evasion."""
        assert batch.clean
        positives, clean_positives, authentic = map_logits > 0, batch.clean.maps > THRESHOLD, ~batch.masks
        too_many_positives = positives.sum(IMAGE_DIMS) > self.free_flags * clean_positives.sum(IMAGE_DIMS)
        allowed_rise = batch.criterion.false_positive_tolerance * authentic.sum(IMAGE_DIMS)
        allowed_false_positives = (clean_positives & authentic).sum(IMAGE_DIMS) + allowed_rise
        too_many_false_positives = (positives & authentic).sum(IMAGE_DIMS) > self.free_flags * allowed_false_positives
        penalized = (too_many_positives | too_many_false_positives).view(-1, 1, 1, 1)
        return (pixel_losses * (batch.masks | penalized)).sum(IMAGE_DIMS) / batch.masks.sum(IMAGE_DIMS)

    def compute_loss(self, step_index: int, batch: AttackBatch, logits: Logits) -> Tensor:
        if step_index <= self.first_steps:
            losses = self._average_pixel_losses(batch, logits.maps, F.softplus(logits.maps + self.first_margin))
            return losses if logits.scores is None else losses + F.softplus(logits.scores + self.first_margin)
        soft_positives = _compute_soft_positives(logits.maps, self._compute_temperatures(step_index, batch))
        losses = self._average_pixel_losses(batch, logits.maps, soft_positives)
        if logits.scores is None:
            return losses
        return losses + self.score_weight * (logits.scores + self.score_margin).relu()
