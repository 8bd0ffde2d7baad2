"""The interface between the training loop and a learning algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rlgc.learning.environment import Environment, State

type EpisodeStatistics = dict[str, float]
"""By field of `PolicyLogRow`. The log has their means over each round."""


@dataclass(frozen=True)
class TrainableNetwork:
    """The network that all agents share, with the operations that train it."""

    module: nn.Module
    forward: Callable[[State], Any]
    """Calls `module` through its data-parallel wrapper, so that gradients are averaged over the ranks."""
    minimize_loss: Callable[[Tensor], None]
    """Takes one optimizer step on a loss."""


class Learner(Protocol):
    @property
    def batch(self) -> int:
        """The number of crops in an episode."""

    @property
    def max_episode_images(self) -> int:
        """The most images that an episode sends to the detector, including the clean ones."""

    @property
    def betas(self) -> tuple[float, float]:
        """Adam's decay rates."""

    def compute_learning_rate(self, round_progress: float) -> float:
        """Return the learning rate after the fraction `round_progress` of a round."""

    def scale_batch(self, crop_cost: float, round_queries: int) -> Learner:
        """Return these settings with the batch size for one round.

        Args:
            crop_cost: The pixels of a training crop, divided by the pixels that `batch` is specified for.
            round_queries: The length of the round.
        """

    def configure_fine_tuning(self) -> Learner:
        """Return the settings for a policy whose attack already succeeds."""

    def run_episode(
        self, network: TrainableNetwork, environment: Environment, state: State, generator: torch.Generator
    ) -> EpisodeStatistics:
        """Roll out one episode from `state` and update `network`."""
