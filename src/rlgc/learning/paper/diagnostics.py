"""Measurements that show whether the paper's rule receives a learning signal. docs/training.md defines them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.learning.compact import PERIOD


def estimate_tile_gradients(advantages: Tensor, action_deviations: Tensor) -> Tensor:
    """Return each crop's policy gradient for a tile that is added to all mean actions, as N×(3 `PERIOD`²)."""
    return F.unfold(advantages * action_deviations, PERIOD, stride=PERIOD).mean(2)


def compute_signal_to_noise_ratio(gradients: Tensor) -> Tensor:
    """Return the squared norm of the true mean of the N×D `gradients`, divided by their total variance.

    The numerator is an unbiased estimate, so without a signal the result scatters around 0.
    """
    variance = gradients.var(0).sum()
    return (gradients.mean(0).square().sum() - variance / len(gradients)) / variance.clamp_min(1e-30)


def average_in_mask(step_maps: Sequence[Tensor], mask: Tensor) -> Tensor:
    """Return the mean of the N×C×H×W `step_maps` over steps, channels and the pixels of `mask`."""
    mean_map = torch.stack([values.mean(1, keepdim=True) for values in step_maps]).mean(0)
    return (mean_map * mask).sum() / mask.sum().clamp_min(1)
