"""A small replacement for the paper's networks."""

from torch import Tensor, nn

from rlgc.learning.compact import Trunk, compute_residuals, concatenate_features, upsample_cells
from rlgc.learning.environment import State
from rlgc.learning.paper.actions import ACTION_COUNT


class CompactActorCritic(nn.Module):
    """An actor-critic that trains on a CPU. Like the paper's, it observes only the image."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.trunk = Trunk(9, width)
        self.actor = nn.Conv2d(width, 4 * ACTION_COUNT, 1)
        self.critic = nn.Conv2d(width, 4 * 3, 1)
        for parameter in (*self.actor.parameters(), *self.critic.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, state: State) -> tuple[Tensor, Tensor]:
        """Return 27 action logits and 3 values for each pixel."""
        hidden = self.trunk(concatenate_features([*compute_residuals(state.image), state.image / 128 - 1]))
        return upsample_cells(self.actor(hidden), state), upsample_cells(self.critic(hidden), state)
