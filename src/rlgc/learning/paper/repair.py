"""The repair of the paper's policy: a periodic term in the actor's logits, and no actions outside the mask."""

import torch
from torch import Tensor, nn

from rlgc.learning.environment import State
from rlgc.learning.paper.actions import ACTION_COUNT, decode_actions
from rlgc.tensors import repeat_tile

REPAIR_PERIOD = 4
EXCLUDED_LOGIT = -1e4
"""Its probability underflows to 0. With negative infinity the entropy would be NaN."""


class RepairedActorCritic(nn.Module):
    """Adds a learned `period`×`period` RGB tile to the action preferences of `network`.

    Each of the tile's few parameters sums the gradients of all agents at its phase. It therefore tolerates a learning
    rate at which noise would saturate the network's probabilities.
    """

    TILE_GAIN = 1500
    """Multiplies the effective learning rate of the tile."""

    def __init__(self, network: nn.Module, period: int) -> None:
        super().__init__()
        self.network = network
        self.tile = nn.Parameter(torch.zeros(3, period, period))

    def forward(self, state: State) -> tuple[Tensor, Tensor]:
        logits, values = self.network(state)
        actions = decode_actions(torch.arange(ACTION_COUNT, device=logits.device)[:, None])
        tile_logits = torch.einsum("ac,chw->ahw", actions, self.TILE_GAIN * self.tile)
        agent_logits = logits + repeat_tile(tile_logits, *logits.shape[2:])
        zero_action_logits = EXCLUDED_LOGIT * actions.abs().sum(1).view(-1, 1, 1)
        return torch.where(state.mask > 0, agent_logits, zero_action_logits), values
