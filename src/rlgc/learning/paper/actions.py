"""The 27 joint actions of a pixel's agent."""

import torch
from torch import Tensor

from rlgc.tensors import repeat_tile

ACTION_COUNT = 27


def sample_action_indices(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Sample one action index per pixel from N×27×H×W `logits`, as N×1×H×W. `generator` may be on any device."""
    batch_size, _, height, width = logits.shape
    variates = torch.rand(batch_size, 1, height, width, generator=generator, device=generator.device).to(logits.device)
    # Softmax is much faster over the last dimension of a channels-last tensor.
    cumulative = logits.detach().permute(0, 2, 3, 1).softmax(3).cumsum(3).permute(0, 3, 1, 2)
    return (cumulative <= variates).sum(1, keepdim=True).clamp_max(ACTION_COUNT - 1)


def sample_periodic_action_indices(logits: Tensor, generator: torch.Generator, period: int) -> Tensor:
    """Like `sample_action_indices`, but the agents of an image that lie `period` apart share their Gumbel noise.

    Each agent's own distribution is unchanged, and agents with similar logits take the same action.
    """
    batch_size, _, height, width = logits.shape
    exponentials = torch.empty(batch_size * ACTION_COUNT, period, period, device=generator.device)
    gumbel_tiles = -exponentials.exponential_(generator=generator).log().to(logits.device)
    noise = repeat_tile(gumbel_tiles, height, width).unflatten(0, (batch_size, ACTION_COUNT))
    noisy_logits: Tensor = logits.detach() + noise
    return noisy_logits.permute(0, 2, 3, 1).argmax(3)[:, None]


def decode_actions(action_indices: Tensor) -> Tensor:
    """Convert the three ternary digits of each index to −1, 0 or +1 for red, green and blue."""
    return torch.cat([action_indices // 9, action_indices // 3 % 3, action_indices % 3], 1).float() - 1


def compute_mean_actions(probabilities: Tensor) -> Tensor:
    """Return each agent's expected action, N×3×H×W, from N×27×H×W `probabilities`."""
    actions = decode_actions(torch.arange(ACTION_COUNT, device=probabilities.device)[:, None])
    return (probabilities.permute(0, 2, 3, 1) @ actions).permute(0, 3, 1, 2)
