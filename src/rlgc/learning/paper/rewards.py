"""The paper's per-pixel rewards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlgc.learning.environment import IMAGE_DIMS, State
from rlgc.metrics import THRESHOLD


def compute_attack_reward(state: State, next_state: State, flip_bonus: float) -> Tensor:
    """Return the increase in squared error, normalized per image, times `flip_bonus` where the decision flipped."""
    error_increase = (next_state.prediction - next_state.mask) ** 2 - (state.prediction - state.mask) ** 2
    centered = error_increase - error_increase.mean(IMAGE_DIMS, keepdim=True)
    value_range = error_increase.amax(IMAGE_DIMS, keepdim=True) - error_increase.amin(IMAGE_DIMS, keepdim=True)
    # The authors' code computes 0/0 when the prediction does not change.
    normalized = centered / torch.where(value_range > 0, value_range, torch.inf)
    flipped = (next_state.prediction > THRESHOLD) != (state.prediction > THRESHOLD)
    return torch.where(flipped, flip_bonus * normalized, normalized)


def compute_visual_reward(state: State, next_state: State) -> Tensor:
    """Return the decrease in the squared perturbation, per channel, in 8-bit pixel values."""
    return state.perturbation**2 - next_state.perturbation**2


def compute_discounted_returns(rewards: Sequence[Tensor], discount: float) -> list[Tensor]:
    """Return the n-step return from each step to the end of the episode."""
    returns = [rewards[-1]]
    for reward in reversed(rewards[:-1]):
        returns.append(reward + discount * returns[-1])
    return returns[::-1]
