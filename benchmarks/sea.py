"""SEA (Croce, Singh and Hein, ECCV 2024), the peer of `pgd`. It shares no attack or scoring code with rlgc.

APGD runs under four losses, each at twice, 1.5 times and once the radius. In SEA's favor, every rounded iterate
within epsilon is a candidate, and the one with the minimum kappa counts.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

STAGES = ((2.0, 30), (1.5, 30), (1.0, 40))
"""The radius, as a multiple of epsilon, and the number of steps at that radius."""
MOMENTUM = 0.75

Loss = Callable[[Tensor, Tensor, float], Tensor]
"""From each pixel's probability of its true class, the mask and the stage's progress, to the value to maximize."""
Objective = Callable[[Tensor, float], tuple[float, Tensor]]
"""From a perturbation and the stage's progress to the loss and its gradient."""


def compute_masked_cross_entropy(likelihood: Tensor, mask: Tensor, progress: float) -> Tensor:
    return -(likelihood.log() * (likelihood > 0.5)).mean()


def compute_class_balanced_cross_entropy(likelihood: Tensor, mask: Tensor, progress: float) -> Tensor:
    weights = torch.where(mask, 1 / mask.sum(), 1 / (~mask).sum())
    return -(likelihood.log() * (likelihood > 0.5) * weights).sum()


def compute_scheduled_cross_entropy(likelihood: Tensor, mask: Tensor, progress: float) -> Tensor:
    return -(likelihood.log() * torch.where(likelihood > 0.5, 1 - progress / 2, progress / 2)).mean()


def compute_jensen_shannon(likelihood: Tensor, mask: Tensor, progress: float) -> Tensor:
    return (math.log(2) + (likelihood * likelihood.log() - (1 + likelihood) * likelihood.log1p()) / 2).mean()


LOSSES = (
    compute_masked_cross_entropy,
    compute_class_balanced_cross_entropy,
    compute_scheduled_cross_entropy,
    compute_jensen_shannon,
)


def compute_cohen_kappa(positives: Tensor, mask: Tensor) -> float:
    predicted_rate = float(positives.float().mean())
    actual_rate = float(mask.float().mean())
    agreement = float((positives == mask).float().mean())
    chance_agreement = predicted_rate * actual_rate + (1 - predicted_rate) * (1 - actual_rate)
    return (agreement - chance_agreement) / (1 - chance_agreement)


def compute_checkpoints(steps: int) -> set[int]:
    """Return the steps at which APGD may halve its step size. Their intervals shrink from 22% of `steps` to 6%."""
    fractions, interval = [0.22], 0.22
    while fractions[-1] < 1:
        interval = max(interval - 0.03, 0.06)
        fractions.append(fractions[-1] + interval)
    return {math.ceil(fraction * steps) for fraction in fractions}


def run_apgd(evaluate_loss: Objective, start: Tensor, radius: float, steps: int) -> Tensor:
    """Return the perturbation with the maximum loss. When the loss plateaus, resume from there with half the step."""
    perturbation = previous = best = start.clamp(-radius, radius)
    step_size = 2 * radius
    max_loss = previous_loss = checkpoint_max_loss = -math.inf
    improvements: list[bool] = []
    halved = True
    for step in range(steps):
        loss, gradient = evaluate_loss(perturbation, step / steps)
        improvements.append(loss > previous_loss)
        previous_loss = loss
        if loss > max_loss:
            best, max_loss, best_gradient = perturbation, loss, gradient
        if step in compute_checkpoints(steps):
            is_oscillating = sum(improvements) < 0.75 * len(improvements)
            halved = is_oscillating or (not halved and max_loss <= checkpoint_max_loss)
            checkpoint_max_loss, improvements = max_loss, []
            if halved:
                step_size, perturbation, gradient = step_size / 2, best, best_gradient
        projected = (perturbation + step_size * gradient.sign()).clamp(-radius, radius)
        step_weight = MOMENTUM if step else 1
        updated = (
            perturbation + step_weight * (projected - perturbation) + (1 - step_weight) * (perturbation - previous)
        )
        previous, perturbation = perturbation, updated.clamp(-radius, radius)
    return best


def run_sea(network: nn.Module, image: np.ndarray, mask: np.ndarray, epsilon: int) -> float:
    """Return the minimum kappa reached, with a negative value counted as 0."""
    original = torch.tensor(image).permute(2, 0, 1)[None].float()
    forged = torch.tensor(mask)[None, None]
    min_kappa = 1.0
    for loss in LOSSES:

        def evaluate_loss(perturbation: Tensor, progress: float, loss: Loss = loss) -> tuple[float, Tensor]:
            nonlocal min_kappa
            pixels = (original + perturbation).round().clamp(0, 255).requires_grad_()
            probabilities = network(pixels / 255)
            if perturbation.round().abs().max() <= epsilon:
                min_kappa = min(min_kappa, compute_cohen_kappa(probabilities > 0.5, forged))
            value = loss(torch.where(forged, probabilities, 1 - probabilities) + 1e-12, forged, progress)
            return value.item(), torch.autograd.grad(value, pixels)[0]

        perturbation = torch.zeros_like(original)
        for factor, steps in STAGES:
            perturbation = run_apgd(evaluate_loss, perturbation, factor * epsilon, steps)
        if min_kappa <= 0:
            return 0.0
    return min_kappa
