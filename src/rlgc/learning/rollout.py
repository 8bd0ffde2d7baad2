"""Runs one training episode, in the trainer's process or in an A3C worker."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rlgc.data.crops import CropSampler
from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.distributed import derive_step_seed
from rlgc.learning.environment import Cost, Environment
from rlgc.learning.learner import EpisodeStatistics, Learner, TrainableNetwork
from rlgc.storage.headers import PolicyGoal
from rlgc.tensors import get_device


@dataclass(frozen=True)
class Episode:
    index: int
    learner: Learner
    learning_rate: float


@dataclass(frozen=True)
class EpisodeResult:
    cost: Cost
    statistics: EpisodeStatistics


@dataclass(frozen=True)
class RolloutConfig:
    """The settings that all episodes of a training share."""

    data: Dataset
    crop_size: int | None
    """None stands for whole images."""
    epsilon: int
    seed: int
    goal: PolicyGoal


@dataclass
class RolloutWorker:
    config: RolloutConfig
    detector: Detector
    network: nn.Module
    parallel_network: nn.Module
    minimize_loss: Callable[[Tensor, float], None]
    """Takes one optimizer step, given a loss and a learning rate."""

    def __post_init__(self) -> None:
        self.crop_sampler = CropSampler(self.config.data, self.config.crop_size)

    def run_episode(self, episode: Episode) -> EpisodeResult:
        config = self.config
        seed = derive_step_seed(config.seed, episode.index)
        device = get_device(self.network)
        environment = Environment(self.detector, config.epsilon, device, config.goal)
        # A false-positive attack acts on authentic pixels, so its crops need not contain a forgery.
        uniform_fraction = float(config.goal == "flood")
        rng = np.random.default_rng(seed)
        images, masks = self.crop_sampler.sample_batch(episode.learner.batch, episode.index, rng, uniform_fraction)

        network = TrainableNetwork(
            self.network.train(), self.parallel_network, lambda loss: self.minimize_loss(loss, episode.learning_rate)
        )
        generator = torch.Generator(device).manual_seed(seed)
        statistics = episode.learner.run_episode(network, environment, environment.reset(images, masks), generator)
        return EpisodeResult(environment.cost, statistics)
