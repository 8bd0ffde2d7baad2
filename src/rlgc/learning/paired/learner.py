"""Paired learning: a policy gradient from antithetic samples.

The detector's prediction varies far more between images than between two ±1 perturbations of one image. A critic
cannot cancel that variance, but a second query from the same state, with the opposite noise, can.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rlgc import distributed
from rlgc.learning.environment import QUERY_PIXELS, Environment, State, apply_actions
from rlgc.learning.learner import EpisodeStatistics, TrainableNetwork
from rlgc.learning.paired.exploration import Exploration, compute_masked_rms
from rlgc.learning.paired.network import PairedNetwork
from rlgc.learning.paired.reward import Reward
from rlgc.tensors import apply_box_blur

BASE_PAIR_COUNT = 4
"""The number of 64×64 pairs per update that `learning_rate` is specified for, and the smallest batch."""
MIN_UPDATES_PER_ROUND = 36
"""A short round uses smaller batches, so that it has about this many updates."""


@dataclass(frozen=True)
class PairedLearner:
    batch: int = 16
    """The maximum number of 64×64 crops in an episode."""
    steps: int = 3
    learning_rate: float = 3e-3
    """For `BASE_PAIR_COUNT` pairs per update. It is scaled by the square root of the actual number."""
    distortion_weight: float = 0.03
    """The weight of the squared perturbation against the logits, at the first step."""
    distortion_decay: float = 0.25
    """Multiplies `distortion_weight` at each later step, so that attack success takes priority."""
    neighbourhood: int = 9
    """The size of the box filter that averages the advantages of neighboring agents."""
    normalise: bool = True
    """Whether each crop's advantages are scaled to unit RMS, so that hard crops count as much as easy ones."""
    exploration: Exploration = field(default_factory=Exploration)
    reward: Reward = field(default_factory=Reward)
    least_recall: float = 0.05
    """A crop leaves the episode once the detector's recall on it is at most this."""
    betas: tuple[float, float] = (0.7, 0.97)
    pairs_per_crop: int = 2
    """The antithetic pairs that share one forward and backward pass of the policy."""

    @property
    def max_episode_images(self) -> int:
        return self.batch * (1 + 2 * self.pairs_per_crop * self.steps)

    def compute_learning_rate(self, round_progress: float) -> float:
        warmup = 0.2 + 20 * round_progress
        decay = 2 * (1 - round_progress)
        return self.learning_rate * min(warmup, 1, decay)

    def scale_batch(self, crop_cost: float, round_queries: int) -> PairedLearner:
        def count_pairs(nominal_pair_count: int) -> int:
            return max(1, int(nominal_pair_count / max(1, crop_cost)))

        affordable_pair_count = max(BASE_PAIR_COUNT, round_queries // (2 * MIN_UPDATES_PER_ROUND))
        pair_count = count_pairs(min(self.batch * self.pairs_per_crop, affordable_pair_count))
        pairs_per_crop = min(self.pairs_per_crop, pair_count)
        batch = pair_count // pairs_per_crop
        # The square-root rule keeps Adam's progress per query constant while noise dominates the gradient.
        learning_rate = self.learning_rate * math.sqrt(batch * pairs_per_crop / count_pairs(BASE_PAIR_COUNT))
        return replace(self, batch=batch, pairs_per_crop=pairs_per_crop, learning_rate=learning_rate)

    def configure_fine_tuning(self) -> PairedLearner:
        """Once the attack succeeds, only its number of steps and its distortion can improve."""
        return replace(self, learning_rate=self.learning_rate / 3, distortion_weight=3 * self.distortion_weight)

    def compute_advantages(self, positive: State, negative: State, step: int) -> Tensor:
        """Return each agent's reward in `positive` minus its reward in `negative`, averaged over its neighborhood."""
        distortion_weight = self.distortion_weight * self.distortion_decay**step
        reward_difference = self.reward(positive, distortion_weight) - self.reward(negative, distortion_weight)
        advantages = apply_box_blur(reward_difference, self.neighbourhood)
        return advantages / compute_masked_rms(advantages, positive.mask, 0.01) if self.normalise else advantages

    def select_detected(self, state: State) -> State:
        """Return the crops that are still detected. At least one stays, so that all ranks take the same steps."""
        recall = state.recall
        is_selected = (recall > self.least_recall).index_fill_(0, recall.argmax()[None], True)
        return state[is_selected.nonzero()[:, 0]]

    def run_episode(
        self, network: TrainableNetwork, environment: Environment, state: State, generator: torch.Generator
    ) -> EpisodeStatistics:
        state = first_state = self._train_on_step(network, environment, state, 0, generator)
        for step in range(1, self.steps):
            is_any_detected = bool(state.recall.max() > self.least_recall)
            if not any(distributed.gather_objects(is_any_detected)):
                break
            state = self._train_on_step(network, environment, state, step, generator)
        return {"training_recall": float(first_state.recall.mean())}

    def _train_on_step(
        self, network: TrainableNetwork, environment: Environment, state: State, step: int, generator: torch.Generator
    ) -> State:
        """Query all antithetic pairs as one batch, update `network`, and return the state that one sample reached."""
        assert isinstance(network.module, PairedNetwork)
        state = self.select_detected(state)
        action_mean, feature_maps = network.forward(state)
        noise_samples = self.exploration.sample_noise(feature_maps, state.mask, self.pairs_per_crop, generator)

        # Around a mean beyond epsilon, both samples of a pair would be projected to the same image.
        feasible_mean = apply_actions(state, action_mean.detach(), environment.epsilon) - state.image
        samples = [sample for noise in noise_samples for sample in (feasible_mean + noise, feasible_mean - noise)]
        actions = [network.module.quantize_actions(sample, state) for sample in samples]
        next_states = environment.step_branches(state, actions)

        reward_gradient = torch.zeros_like(feasible_mean)
        for positive, negative in zip(next_states[::2], next_states[1::2], strict=True):
            reward_gradient.addcmul_(self.compute_advantages(positive, negative, step), positive.image - negative.image)
        # This keeps the scale of the gradient's noise, and so Adam's second moments, valid when the batch grows.
        loss_scale = QUERY_PIXELS * math.sqrt(BASE_PAIR_COUNT * self.batch * self.pairs_per_crop)
        policy_loss = -(reward_gradient * action_mean).sum() / loss_scale
        network.minimize_loss(policy_loss)
        return next_states[0]


PREPROCESSING_LEARNER = PairedLearner(
    distortion_weight=0.005, exploration=Exploration(pattern=0.6, feature=0.9, grey_share=0.8, blur=3)
)
"""Compression and resizing remove faint, high-frequency and chromatic noise, which would give no reward signal."""
