"""The training batches of hardening."""

import numpy as np
import torch
from torch import Tensor

from rlgc.data.corruptions import Blur, Corruption, GaussianNoise, Jpeg, Resize
from rlgc.data.crops import CropSampler
from rlgc.data.dataset import Dataset
from rlgc.tensors import images_to_tensor, tensor_to_images
from rlgc.training.augmentation import add_random_perturbations, sample_noise_or_tiles, sample_walsh_pattern
from rlgc.training.class_balance import ClassBalance

AUTHENTIC_FRACTION = 0.2
"""Of each batch, if the data has authentic images."""
PERTURBED_FRACTION = 0.25
CORRUPTED_FRACTION = 0.35
"""Both are fractions of the crops without a gradient attack. The remainder stays clean."""


def round_stochastically(value: float) -> int:
    """Round up or down at random, so that the expected result is `value`."""
    return int(value + float(torch.rand(())))


class BatchSampler:
    """Mixes crops of forgeries with crops of authentic images, if `data` has any."""

    def __init__(self, data: Dataset, crop_size: int | None, balance: ClassBalance, device: torch.device) -> None:
        authentic_images = data.select_authentic_images()
        self.forged_sampler = CropSampler(data.select_forgeries(), crop_size)
        self.authentic_sampler = CropSampler(authentic_images, crop_size) if len(authentic_images) else None
        self.balance = balance
        self.device = device

    def sample_batch(self, count: int, step: int, seed: int) -> tuple[Tensor, Tensor]:
        """Return `count` crops, as 8-bit pixel values, and their masks, in random order."""
        authentic_count = round_stochastically(AUTHENTIC_FRACTION * count) if self.authentic_sampler else 0
        sources = [(self.forged_sampler, count - authentic_count), (self.authentic_sampler, authentic_count)]
        batches = [
            self.balance.sample_batch(sampler, crop_count, step, seed, self.device)
            for sampler, crop_count in sources
            if sampler and crop_count
        ]
        images, masks = zip(*batches, strict=True)
        order = torch.randperm(count)
        return torch.cat(images)[order], torch.cat(masks)[order]


def _sample_corruption(rng: np.random.Generator) -> Corruption:
    corruptions = (
        Jpeg(int(rng.integers(50, 96))),
        Resize(int(rng.integers(50, 100)), restore_size=True),
        Blur(int(rng.choice([3, 5, 7]))),
        GaussianNoise(int(rng.integers(3, 24))),
    )
    return corruptions[rng.integers(len(corruptions))]


def apply_gradient_free_attacks(images: Tensor, masks: Tensor, epsilon: int, seed: int) -> Tensor:
    """Give each crop a random perturbation, a random corruption or neither."""
    rng = np.random.default_rng(seed)
    attacked = images.clone()
    for index, variate in enumerate(rng.random(len(images))):
        row = slice(index, index + 1)
        if variate < PERTURBED_FRACTION:
            sampler = sample_walsh_pattern if rng.random() < 0.5 else sample_noise_or_tiles
            attacked[row] = add_random_perturbations(images[row], masks[row], epsilon, fraction=1, sampler=sampler)
        elif variate < PERTURBED_FRACTION + CORRUPTED_FRACTION:
            corrupted = _sample_corruption(rng)(tensor_to_images(images[row])[0])
            attacked[row] = images_to_tensor(corrupted[None], images.device)
    return attacked
