"""Supervised training of a detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from rlgc.data.crops import CropSampler
from rlgc.data.sample import Sample
from rlgc.devices import use_reduced_precision
from rlgc.optimization.optimizer import Optimizer, compute_lr_factor
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.tensors import get_device
from rlgc.training.augmentation import add_random_perturbations, corrupt_backgrounds
from rlgc.training.class_balance import ClassBalance

type Augmentation = Callable[[Tensor, Tensor], Tensor]
"""From 8-bit pixel values and masks to the pixel values to train on."""


@dataclass(frozen=True)
class DetectorTraining:
    """The hyperparameters. The field names are stored in the `settings` of weight files and checkpoints."""

    steps: int = 6000
    batch: int = 16
    """Crops per step and rank."""
    crop: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    seed: int = 0
    noise_share: float = 0.5
    """The fraction of crops that get a random perturbation."""
    background_share: float = 0.0
    """The fraction of crops whose authentic pixels are compressed, resized or blurred."""
    balance: ClassBalance = field(default_factory=ClassBalance)
    bfloat16_on_cpu: bool = False
    """Must be false for networks with dense dilated convolutions; see `use_reduced_precision`."""
    held_out_images: int = 16
    score_images: int = 300
    """The maximum number of whole images on which an image-level score is fitted."""


TRAINING_BY_ARCH = {
    "hpfcn": DetectorTraining(),
    "unet": DetectorTraining(noise_share=0.25, background_share=0.5, bfloat16_on_cpu=True),
    "iidnet": DetectorTraining(batch=8, learning_rate=1e-3, bfloat16_on_cpu=True),
}


class DetectorTrainer(Trainer[TrainerState]):
    """Trains `network` in place on crops of `samples`. `augment` replaces the augmentation that `config` describes."""

    def __init__(
        self,
        network: nn.Module,
        samples: Sequence[Sample],
        config: DetectorTraining,
        augment: Augmentation | None = None,
    ) -> None:
        super().__init__(TrainerState(), stage="Training the detector", total=config.steps, seed=config.seed)
        self.network = network
        self.config = config
        self.augment = augment or self._augment_batch
        self.crop_sampler = CropSampler(samples, config.crop)
        self.optimizer = Optimizer(network, weight_decay=config.weight_decay)

    def _augment_batch(self, images: Tensor, masks: Tensor) -> Tensor:
        images = corrupt_backgrounds(images, masks, self.config.background_share)
        return add_random_perturbations(images, masks, fraction=self.config.noise_share)

    def on_train_start(self) -> None:
        self.network.train()

    def train_step(self, seed: int) -> None:
        config, step, device = self.config, self.state.step, get_device(self.network)
        images, masks = config.balance.sample_batch(self.crop_sampler, config.batch, step, seed, device)
        images = self.augment(images, masks)
        with use_reduced_precision(device, config.bfloat16_on_cpu):
            probabilities = self.optimizer.parallel_network(images / 255)
        loss = config.balance.compute_loss(probabilities, masks)
        self.optimizer.minimize_loss(loss, config.learning_rate * compute_lr_factor(step, config.steps))

    def on_train_end(self) -> None:
        self.network.eval()
