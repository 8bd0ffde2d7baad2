"""The paper's algorithm: advantage actor-critic on n-step returns, with 27 joint actions per pixel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rlgc.learning.environment import Environment, State
from rlgc.learning.learner import EpisodeStatistics, TrainableNetwork
from rlgc.learning.paper.actions import (
    compute_mean_actions,
    decode_actions,
    sample_action_indices,
    sample_periodic_action_indices,
)
from rlgc.learning.paper.diagnostics import average_in_mask, compute_signal_to_noise_ratio, estimate_tile_gradients
from rlgc.learning.paper.repair import REPAIR_PERIOD
from rlgc.learning.paper.rewards import compute_attack_reward, compute_discounted_returns, compute_visual_reward


@dataclass(frozen=True)
class RolloutStep:
    logits: Tensor
    values: Tensor
    action_indices: Tensor
    attack_rewards: Tensor
    visual_rewards: Tensor
    """Already multiplied by `visual_weight`."""
    recalls: Tensor
    """The detector's recall on each crop after the step."""

    @cached_property
    def log_probs(self) -> Tensor:
        return self.logits.permute(0, 2, 3, 1).log_softmax(3).permute(0, 3, 1, 2)

    @cached_property
    def entropies(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(1, keepdim=True)


@dataclass(frozen=True)
class PaperLearner:
    """The defaults are the published settings."""

    batch: int = 16
    steps: int = 5
    learning_rate: float = 1e-3
    discount: float = 0.8
    entropy_weight: float = 0.01
    visual_weight: float = 0.01
    value_weight: float = 0.25
    flip_bonus: float = 100
    betas: tuple[float, float] = (0.9, 0.999)
    sampling_period: int = 0
    """In training, agents that lie this many pixels apart share their random numbers. With 0 all are independent."""

    @property
    def max_episode_images(self) -> int:
        return self.batch * (1 + self.steps)

    def compute_learning_rate(self, round_progress: float) -> float:
        return self.learning_rate

    def scale_batch(self, crop_cost: float, round_queries: int) -> PaperLearner:
        return replace(self, batch=max(1, int(self.batch / max(1, crop_cost))))

    def configure_fine_tuning(self) -> PaperLearner:
        return self

    def _compute_advantages(self, rollout: Sequence[RolloutStep]) -> list[Tensor]:
        rewards = [step.attack_rewards + step.visual_rewards for step in rollout]
        all_returns = compute_discounted_returns(rewards, self.discount)
        return [returns - step.values for step, returns in zip(rollout, all_returns, strict=True)]

    def compute_loss(self, rollout: Sequence[RolloutStep]) -> Tensor:
        """Return the actor-critic loss, summed over steps and averaged over pixels and channels."""
        losses = []
        for step, advantages in zip(rollout, self._compute_advantages(rollout), strict=True):
            policy_loss = -(step.log_probs.gather(1, step.action_indices) * advantages.detach()).mean()
            value_loss = (advantages**2).mean()
            losses.append(policy_loss - self.entropy_weight * step.entropies.mean() + self.value_weight * value_loss)
        return torch.stack(losses).sum()

    @torch.no_grad()
    def _compute_statistics(self, rollout: Sequence[RolloutStep], mask: Tensor) -> EpisodeStatistics:
        actions = [decode_actions(step.action_indices) for step in rollout]
        step_maps = {
            "entropy": [step.entropies for step in rollout],
            "zero_action_fraction": [(step_actions == 0).float() for step_actions in actions],
            "attack_reward": [step.attack_rewards.abs() for step in rollout],
            "visual_reward": [step.visual_rewards.abs() for step in rollout],
        }
        statistics = {name: average_in_mask(maps, mask) for name, maps in step_maps.items()}
        statistics["training_recall"] = rollout[0].recalls.mean()
        if len(mask) > 1:
            step_gradients = [
                estimate_tile_gradients(advantages, step_actions - compute_mean_actions(step.log_probs.exp()))
                for step, step_actions, advantages in zip(
                    rollout, actions, self._compute_advantages(rollout), strict=True
                )
            ]
            statistics["advantage_snr"] = compute_signal_to_noise_ratio(torch.stack(step_gradients).sum(0))
        return dict(zip(statistics, torch.stack(list(statistics.values())).tolist(), strict=True))

    def collect_rollout(
        self, forward: Callable[[State], Any], environment: Environment, state: State, generator: torch.Generator
    ) -> list[RolloutStep]:
        """Run one episode from `state`. `forward` returns the logits and the values."""
        rollout = []
        for _ in range(self.steps):
            logits, values = forward(state)
            if self.sampling_period:
                action_indices = sample_periodic_action_indices(logits, generator, self.sampling_period)
            else:
                action_indices = sample_action_indices(logits, generator)
            next_state = environment.step(state, decode_actions(action_indices))
            attack_rewards = compute_attack_reward(state, next_state, self.flip_bonus)
            visual_rewards = self.visual_weight * compute_visual_reward(state, next_state)
            rollout.append(
                RolloutStep(logits, values, action_indices, attack_rewards, visual_rewards, next_state.recall)
            )
            state = next_state
        return rollout

    def run_episode(
        self, network: TrainableNetwork, environment: Environment, state: State, generator: torch.Generator
    ) -> EpisodeStatistics:
        rollout = self.collect_rollout(network.forward, environment, state, generator)
        network.minimize_loss(self.compute_loss(rollout))
        return self._compute_statistics(rollout, state.mask)


REPAIRED_LEARNER = PaperLearner(batch=8, learning_rate=1e-4, discount=0, sampling_period=REPAIR_PERIOD)
"""The settings for a `RepairedActorCritic`. docs/paper.md gives the reason for each."""
