"""Distills a detector's predictions into a surrogate model."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.attacks.base import AttackBatch
from rlgc.attacks.surrogate_search import SurrogateDescent
from rlgc.detectors.detector import Detector
from rlgc.detectors.prediction import Predictions
from rlgc.errors import RlgcError
from rlgc.learning.environment import QUERY_PIXELS, Cost, Environment
from rlgc.optimization.optimizer import Optimizer, compute_lr_factor
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.progress import Progress, logger
from rlgc.storage.base import Fingerprint, to_parameters
from rlgc.storage.headers import AttackTraining, PolicyGoal, SurrogateHeader, SurrogateOrigin
from rlgc.storage.weights import save_weights
from rlgc.surrogate.distillation import Observation, compute_distillation_loss, convert_to_targets
from rlgc.surrogate.mosaics import MosaicSampler
from rlgc.surrogate.network import get_learning_rate

NOISE_SCALES = (1, 1, 2, 4)
AMPLITUDE_GRID_SIZE = 5
AMPLITUDE_GAIN = 2.5
"""Multiplies a smooth uniform field, which is then clipped to 1. So most of an image gets the full amplitude."""


@dataclass(frozen=True)
class SurrogateTraining:
    """The hyperparameters. The field names are stored in the `settings` of the surrogate's file."""

    queries: int
    """The budget, in queries of 64×64 pixels."""
    epsilon: int
    seed: int
    goal: PolicyGoal = "hide"
    mosaic_size: int = 128
    batch: int = 8
    """The queries of 64×64 pixels for one update."""
    updates: int = 5
    """The updates in one step. Each has a query of its own."""
    adversarial_updates: int = 3
    """How many of them follow one attack on the surrogate. The others get new images with noise."""
    adversarial_start: float = 0.15
    """The fraction of the training before the first attack."""
    adversarial_steps: int = 2
    """The gradient steps of that attack before each query."""


@dataclass
class SurrogateTrainerState(TrainerState):
    cost: Cost = field(default_factory=Cost)


class SurrogateTrainer(Trainer[SurrogateTrainerState]):
    """Fine-tunes `surrogate` in place. Each step queries new images, which cost less than a step on old ones.

    The queries that `environment` has already made, to select a backbone, count towards the budget.
    """

    def __init__(
        self, surrogate: Detector, environment: Environment, sampler: MosaicSampler, config: SurrogateTraining
    ) -> None:
        network = surrogate.network
        if network is None or not surrogate.has_trainable_weights():
            raise RlgcError(
                f"--substitute {surrogate.name} has no weights to train. To use it unchanged, pass --train-queries 0."
            )
        image_pixels = environment.detector.count_query_pixels(*sampler.shape)
        self.batch_size = max(1, config.batch * QUERY_PIXELS // image_pixels)
        remaining_pixels = config.queries * QUERY_PIXELS - environment.cost.pixels
        step_count = max(0, remaining_pixels // (config.updates * self.batch_size * image_pixels))
        state = SurrogateTrainerState()
        super().__init__(state, stage="Training the surrogate model", total=step_count, seed=config.seed)
        self.surrogate = surrogate
        self.environment = environment
        self.sampler = sampler
        self.config = config
        self.optimizer = Optimizer(network, betas=(0.9, 0.99))

    def _sample_noise(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """Return Gaussian noise, white or smooth, with a standard deviation of up to half of epsilon."""
        scale, (image_count, _, height, width) = int(rng.choice(NOISE_SCALES)), images.shape
        coarse = torch.randn(image_count, 3, height // scale, width // scale, device=images.device)
        noise = F.interpolate(coarse, (height, width), mode="bilinear")
        return noise / noise.std() * torch.rand(image_count, 1, 1, 1, device=images.device) * self.config.epsilon / 2

    def _iterate_adversarial_perturbations(self, images: Tensor, masks: Tensor, seed: int) -> Iterator[Tensor]:
        """Continue one attack on the surrogate. The amplitude varies over each image, so one query tests several."""
        batch = AttackBatch(images, masks, self.config.epsilon, self.config.adversarial_steps)
        descent = SurrogateDescent(policy_goal=self.config.goal, path_length=1.25)
        iterate, generator = descent.create_iterate(batch), torch.Generator(images.device).manual_seed(seed)
        while True:
            adversarial = descent.run_steps(self.surrogate, batch, iterate, generator)
            grid = torch.rand(len(images), 1, AMPLITUDE_GRID_SIZE, AMPLITUDE_GRID_SIZE, device=images.device)
            amplitudes = (AMPLITUDE_GAIN * F.interpolate(grid, images.shape[2:], mode="bilinear")).clamp_max(1)
            yield amplitudes * (adversarial - images) + 0.5 * torch.randn_like(images)

    def _fit_to_query(self, clean: Tensor, masks: Tensor, perturbations: Tensor) -> None:
        epsilon = self.config.epsilon
        images = (clean + perturbations.round().clamp(-epsilon, epsilon)).clamp(0, 255)
        maps, scores = self.environment.query_detector(images)
        self.state.cost = self.environment.cost
        targets = convert_to_targets(Predictions(maps, None if scores is None else scores.flatten()), 0.5)
        loss = compute_distillation_loss(self.surrogate, Observation(images, masks, targets), self.config.goal)
        learning_rate = get_learning_rate(self.surrogate) * compute_lr_factor(self.state.step, self.total)
        self.optimizer.minimize_loss(loss, learning_rate)

    def train_step(self, seed: int) -> None:
        config, step, rng = self.config, self.state.step, np.random.default_rng(seed)
        adversarial_count = config.adversarial_updates if step > config.adversarial_start * self.total else 0
        for _ in range(config.updates - adversarial_count):
            clean, masks = self.sampler.sample_batch(self.batch_size, step, rng)
            self._fit_to_query(clean, masks, self._sample_noise(clean, rng))
        for perturbations in islice(self._iterate_adversarial_perturbations(clean, masks, seed), adversarial_count):
            self._fit_to_query(clean, masks, perturbations)

    def fit_surrogate(self, origin: SurrogateOrigin | None, output_path: Path, progress: Progress) -> None:
        """Train, or resume training, and write the weights to `output_path`."""
        settings, network = to_parameters(asdict(self.config)), self.optimizer.network
        fingerprint = Fingerprint(settings=settings | {"backbone": origin.backbone if origin else None}, behaviour={})
        self.enable_checkpoints(output_path, fingerprint, {"network": network, "optimizer": self.optimizer})
        if self.state.step:
            self.environment.cost = self.state.cost
        if origin:
            logger.info(f"The surrogate model starts from {origin.backbone or self.surrogate.name}.")
        self.train(progress)
        cost = self.environment.cost.to_record(self.state.seconds)
        training = AttackTraining(settings=settings, cost=cost, surrogate=origin)
        save_weights(output_path, network.state_dict(), SurrogateHeader(training=training))
        self.remove_checkpoint()
