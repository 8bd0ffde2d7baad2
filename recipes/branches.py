"""Adversarial training, from scratch, of one branch of `reference-hardened`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlgc.attacks.base import AttackBatch
from rlgc.data.sample import Sample
from rlgc.detectors.models.texture import STRIDE, TextureNet
from rlgc.detectors.prediction import Predictions
from rlgc.devices import use_reduced_precision
from rlgc.optimization.muon import MuonOptimizer
from rlgc.optimization.optimizer import compute_lr_factor
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.progress import Progress
from rlgc.storage.base import Fingerprint, to_parameters
from rlgc.tensors import get_device, images_to_tensor, maps_to_tensor, repeat_tile
from rlgc.training.augmentation import add_random_perturbations, sample_noise_or_tiles, sample_walsh_pattern
from rlgc.training.class_balance import compute_crop_dice
from rlgc.training.training_attack import TrainingAttack


@dataclass(frozen=True, kw_only=True)
class BranchTraining:
    steps: int
    attacked_count: int
    """The number of crops per step that get a gradient attack."""
    attack_steps: tuple[int, int]
    """PGD steps in the first two thirds of the training, and in the last third."""
    epsilon: int = 4
    unattacked_count: int = 0
    """The number of additional crops, of which `noise_fraction` get a random perturbation."""
    noise_fraction: float = 0.6
    sign_pattern_fraction: float = 0.0
    """The fraction of steps in which those perturbations have full amplitude."""
    crop_size: int = 128
    max_zoom: float = 1.0
    """Half of the crops are upscaled or downscaled by up to this factor."""
    max_contrast: float = 1.5
    authentic_weight: float = 2.5
    """The loss weight of authentic pixels. A crop has three times the forged fraction of a whole image."""
    per_crop_dice: bool = False
    epsilon_warmup_fraction: float = 0.03
    muon_learning_rate: float = 0.008
    adam_learning_rate: float = 0.002
    weight_decay: float = 0.05
    bfloat16: bool = False
    """Its rounding error is a third of a pixel value, which only a large `texture_scale` tolerates."""


def sample_crop(sample: Sample, config: BranchTraining, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a rotated, zoomed and recolored crop and its mask. Without this, a few hundred photos are overfitted."""
    size = round(config.crop_size * config.max_zoom ** rng.uniform(-1, 1)) if rng.random() < 0.5 else config.crop_size
    top, left = rng.integers(np.array(sample.mask.shape) - size + 1)
    box = np.s_[top : top + size, left : left + size]
    channels = np.dstack([sample.image[box], sample.mask[box]]).astype(np.float32)
    channels = cv2.resize(channels, (config.crop_size, config.crop_size), interpolation=cv2.INTER_CUBIC)
    channels = np.rot90(channels, rng.integers(4))[:: rng.choice([-1, 1])]
    image, mask = channels[..., :3], channels[..., 3] > 0.5
    if rng.random() < 0.7:
        gain, mean = config.max_contrast ** rng.uniform(-1, 1), image.mean()
        image = (image[..., rng.permutation(3)] - mean) * gain + mean
        image = 255 - image if rng.random() < 0.3 else image
    return image.round().clip(0, 255), mask


def compute_branch_loss(logits: Tensor, targets: Tensor, config: BranchTraining) -> Tensor:
    """Return cross-entropy plus Dice loss against `targets`, the forged fraction of each output cell."""
    weights = targets + config.authentic_weight * (1 - targets)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, weights)
    if config.per_crop_dice:  # As in an audit, a small forgery then counts as much as a large one.
        dice = compute_crop_dice((2 * logits).sigmoid(), targets, smoothing=20)
        return 4 * cross_entropy + 1 - dice.mean()
    positives = logits.sigmoid()
    dice = (2 * (positives * targets).sum() + 1) / ((positives * weights).sum() + targets.sum() + 1)
    return cross_entropy + 1 - dice


def sample_sign_pattern(height: int, width: int, epsilon: int) -> Tensor:
    """Return ±`epsilon`, with a random sign for each row, column, band or block, or in a small repeated tile."""
    channel_count = (1, 3)[int(torch.randint(2, ()))]
    layout = ("rows", "columns", "bands", "blocks", "tile")[int(torch.randint(5, ()))]
    size = int(torch.randint(1, 5, ()))
    shape, repeats = {
        "rows": ((height, 1), (1, 1)),
        "columns": ((1, width), (1, 1)),
        "bands": ((height, 1), (size, 1)),
        "blocks": ((height, width), (size, size)),
        "tile": ((size + 1, size + 1), (1, 1)),
    }[layout]
    signs = 2.0 * torch.randint(2, (channel_count, *shape)) - 1
    signs = signs.repeat_interleave(repeats[0], 1).repeat_interleave(repeats[1], 2)
    return epsilon * repeat_tile(signs, height, width).expand(3, -1, -1)


class BranchTrainer(Trainer[TrainerState]):
    """Muon updates the hidden convolution kernels, and Adam the other parameters."""

    def __init__(self, network: TextureNet, samples: Sequence[Sample], config: BranchTraining, stage: str) -> None:
        super().__init__(TrainerState(), stage=stage, total=config.steps, seed=0)
        self.network = network
        self.samples = samples
        self.config = config
        convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
        kernels = [layer.weight for layer in convolutions if layer is not network.head]
        rate_factors = dict.fromkeys(kernels, config.muon_learning_rate / config.adam_learning_rate)
        self.optimizer = MuonOptimizer(network, rate_factors, config.weight_decay)

    def train_step(self, seed: int) -> None:
        config, rng = self.config, np.random.default_rng(seed)
        indices = rng.integers(len(self.samples), size=config.attacked_count + config.unattacked_count)
        crops, masks = zip(*(sample_crop(self.samples[index], config, rng) for index in indices), strict=True)
        device = get_device(self.network)
        images, masks = images_to_tensor(np.stack(crops), device), maps_to_tensor(np.stack(masks), device)
        learning_rate = config.adam_learning_rate * compute_lr_factor(self.state.step, config.steps)
        self.optimizer.minimize_loss(self.compute_loss(images, masks, rng), learning_rate)

    def compute_loss(self, images: Tensor, masks: Tensor, rng: np.random.Generator) -> Tensor:
        config, targets = self.config, F.avg_pool2d(masks, STRIDE)
        attacked, others = slice(config.attacked_count), slice(config.attacked_count, None)
        images[attacked] = self.attack_crops(
            images[attacked], masks[attacked], lambda logits: compute_branch_loss(logits, targets[attacked], config)
        )
        if config.unattacked_count:
            sampler = sample_walsh_pattern if rng.random() < 0.3 else sample_noise_or_tiles
            if rng.random() < config.sign_pattern_fraction:
                sampler = sample_sign_pattern
            images[others] = add_random_perturbations(
                images[others], masks[others], fraction=config.noise_fraction, sampler=sampler
            )
        return compute_branch_loss(self.compute_logits(images), targets, config)

    def compute_logits(self, images: Tensor) -> Tensor:
        with use_reduced_precision(images.device, self.config.bfloat16):
            return self.network(images)

    def attack_crops(self, images: Tensor, masks: Tensor, objective: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `images`, perturbed to maximize `objective` of the network's logits."""
        config, step = self.config, self.state.step
        warmup_factor = min(1, (step + 1) / (config.epsilon_warmup_fraction * config.steps))
        attack_steps = config.attack_steps[3 * step >= 2 * config.steps]
        batch = AttackBatch(images, masks > 0, config.epsilon * warmup_factor, attack_steps)
        attack = TrainingAttack(objective=lambda logits: objective(logits.maps))
        return attack.generate(lambda inputs: Predictions(self.compute_logits(inputs).sigmoid(), None), batch)


def train_branch(
    network: TextureNet,
    samples: Sequence[Sample],
    config: BranchTraining,
    output_path: Path,
    progress: Progress,
    trainer_type: type[BranchTrainer] = BranchTrainer,
) -> None:
    """Train `network`, resuming from any checkpoint. If `output_path` exists, load it instead."""
    if not output_path.exists():
        trainer = trainer_type(network, samples, config, f"Training {output_path.stem}")
        components = {"network": network, "optimizer": trainer.optimizer}
        trainer.enable_checkpoints(output_path, Fingerprint(settings=to_parameters(asdict(config))), components)
        trainer.train(progress)
        save_file({key: value.contiguous() for key, value in network.state_dict().items()}, output_path)
        trainer.remove_checkpoint()
    network.load_state_dict(load_file(output_path))
