"""The baseline of `harden`: PGD training, as the author of a detector would write it."""

import math
import time
from dataclasses import dataclass

from torch import Tensor, nn

from rlgc.attacks.base import AttackBatch, BatchResponse
from rlgc.attacks.signed_gradient import Iterate
from rlgc.data.crops import CropSampler
from rlgc.data.dataset import Dataset
from rlgc.detectors.prediction import Predictions
from rlgc.optimization.optimizer import Optimizer, compute_lr_factor
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.tensors import CPU
from rlgc.training.class_balance import ClassBalance
from rlgc.training.hardening_rates import compute_weight_scale
from rlgc.training.training_attack import TrainingAttack

PGD_STEP_SIZES = (1.5, 1, 0.5)
"""As multiples of epsilon."""
BATCH_SIZE, CLEAN_CROP_COUNT, CROP_SIZE = 10, 1, 96
RELATIVE_RATE = 0.015
"""The learning rate relative to the weight scale. On `convnext`, 0.007 and 0.02 give about the same result."""
EPSILON_WARMUP_FRACTION = 0.1
BALANCE = ClassBalance(untouched_weight=2.5, dice_weight=1)


@dataclass(frozen=True, kw_only=True)
class BaselineAttack(TrainingAttack):
    """PGD from a random start, with `PGD_STEP_SIZES`."""

    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        assert response.gradients is not None
        epsilon = response.batch.epsilon
        iterate.accumulate_gradients(response.gradients, momentum=0)
        iterate.take_step(PGD_STEP_SIZES[step_index] * epsilon, radius=epsilon)


class PGDTrainer(Trainer[TrainerState]):
    """Trains with AdamW on cross-entropy plus Dice loss, for `cpu_seconds`."""

    def __init__(self, network: nn.Module, data: Dataset, epsilon: int, cpu_seconds: float, seed: int) -> None:
        super().__init__(TrainerState(), stage="PGD training", total=round(1000 * cpu_seconds), seed=seed)
        self.network = network
        self.epsilon = epsilon
        self.optimizer = Optimizer(network, betas=(0.9, 0.99))
        self.learning_rate = RELATIVE_RATE * compute_weight_scale(network)
        self.crop_sampler = CropSampler(data, CROP_SIZE)
        self.start_cpu_time = time.process_time()

    def count_completed(self) -> int:
        """Return the CPU time so far, in milliseconds."""
        return min(int(1000 * (time.process_time() - self.start_cpu_time)), self.total)

    def _predict_maps(self, pixel_values: Tensor) -> Predictions:
        return Predictions(self.network(pixel_values / 255), None)

    def train_step(self, seed: int) -> None:
        completed = self.count_completed()
        images, masks = BALANCE.sample_batch(self.crop_sampler, BATCH_SIZE, self.state.step, seed, CPU)
        warmup_epsilon = math.ceil(self.epsilon * (completed + 1) / (EPSILON_WARMUP_FRACTION * self.total))
        epsilon = min(self.epsilon, warmup_epsilon)

        attacked = slice(CLEAN_CROP_COUNT, None)
        attack = BaselineAttack(objective=lambda logits: BALANCE.compute_loss(logits.maps.sigmoid(), masks[attacked]))
        batch = AttackBatch(images[attacked], masks[attacked] > 0, epsilon, budget=len(PGD_STEP_SIZES))
        images[attacked] = attack.generate(self._predict_maps, batch)

        loss = BALANCE.compute_loss(self._predict_maps(images).maps, masks)
        self.optimizer.minimize_loss(loss, self.learning_rate * compute_lr_factor(completed, self.total))
