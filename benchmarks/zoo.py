"""Detectors that resemble published ones, with the specs benchmarks/zoo.py:NAME. Each is trained on first use.

No bundled policy is trained against them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from common import (
    WORK,
    get_network,
    load_detector,
    load_latent_training_data,
    load_smooth_training_data,
    read_photos,
    save_state_dict,
)
from safetensors.torch import load_file
from torch import Tensor, nn
from zoo_backbones import BackboneNet, ConcatenatingDecoder, Dino, ScoredNet, TwoStreamNet, UNetDecoder
from zoo_networks import Bayar, BlockDct, PatchMixer, PoolingUNet, Pyramid, SeparateScore, Srm

from rlgc.data.corruptions import Jpeg
from rlgc.data.dataset import Dataset
from rlgc.devices import seed_torch, use_reduced_precision
from rlgc.optimization.optimizer import Optimizer, compute_lr_factor
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.tensors import CPU, images_to_tensor, maps_to_tensor, tensor_to_images, to_channels_last
from rlgc.training.augmentation import add_random_perturbations, sample_noise_or_tiles, sample_walsh_pattern
from rlgc.training.class_balance import ClassBalance
from rlgc.training.detector_training import Augmentation, DetectorTrainer, DetectorTraining

FROM_SCRATCH = DetectorTraining(3000, bfloat16_on_cpu=True)
FINE_TUNING = replace(FROM_SCRATCH, steps=2000, batch=12, crop=96, learning_rate=1e-3, noise_share=0.3)
MOBILE_FINE_TUNING = replace(FINE_TUNING, steps=1200, bfloat16_on_cpu=False)
"""On a CPU, the gradients of large depthwise kernels are much slower in bfloat16."""
RESNET = "resnet18.a1_in1k"


class HeadTrainer(Trainer[TrainerState]):
    """Trains `head` on precomputed features. `compute_loss` takes the indices of a batch of examples."""

    BATCH_SIZE = 16
    LEARNING_RATE = 2e-3

    def __init__(
        self, head: nn.Module, compute_loss: Callable[[Tensor], Tensor], example_count: int, step_count: int
    ) -> None:
        super().__init__(TrainerState(), stage="Training the head", total=step_count, seed=0)
        self.optimizer = Optimizer(head.train(), weight_decay=0.1)
        self.compute_loss = compute_loss
        self.example_count = example_count

    def train_step(self, seed: int) -> None:
        loss = self.compute_loss(torch.randint(self.example_count, (self.BATCH_SIZE,)))
        self.optimizer.minimize_loss(loss, self.LEARNING_RATE * compute_lr_factor(self.state.step, self.total))


def augment_with_patterns(images: Tensor, masks: Tensor) -> Tensor:
    sampler = sample_walsh_pattern if torch.rand(()) < 0.4 else sample_noise_or_tiles
    return add_random_perturbations(images, masks, fraction=0.75, sampler=sampler)


def augment_with_jpeg(images: Tensor, masks: Tensor) -> Tensor:
    perturbed = tensor_to_images(add_random_perturbations(images, masks, fraction=0.25))
    compressed = [Jpeg(int(torch.randint(70, 101, ())))(image) for image in perturbed]
    return images_to_tensor(np.stack(compressed))


def train_on_crops(
    network: nn.Module,
    config: DetectorTraining,
    load_data: Callable[[], Dataset] = load_smooth_training_data,
    augment: Augmentation | None = None,
) -> None:
    DetectorTrainer(network, load_data(), config, augment).train()


def train_scored(network: ScoredNet, config: DetectorTraining) -> None:
    network.classifier.requires_grad_(False)
    train_on_crops(network, replace(config, batch=8, crop=128))

    forged = [sample.image for sample in load_smooth_training_data().select_evenly(680)]
    authentic = read_photos("train")
    images = forged + authentic + [image[:, ::-1].copy() for image in authentic]
    with torch.no_grad():
        features = torch.cat([network.extract_features(images_to_tensor(image[None]) / 255)[2] for image in images])
    labels = (torch.arange(len(images)) < len(forged)).float()

    def compute_loss(indices: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(network.classify_features(features[indices]), labels[indices])

    HeadTrainer(network.classifier.requires_grad_(), compute_loss, len(images), step_count=1000).train()


def train_dino(network: Dino) -> None:
    samples = list(load_smooth_training_data())
    inputs = (images_to_tensor(sample.image[None]) / 255 for sample in samples)
    with torch.no_grad(), use_reduced_precision(CPU, on_cpu=True):
        features = torch.cat([network.extract_features(image) for image in inputs])
    masks = maps_to_tensor(np.stack([sample.mask for sample in samples]))

    def compute_loss(indices: Tensor) -> Tensor:
        with use_reduced_precision(CPU, on_cpu=True):
            maps = network.decode_features(features[indices], masks.shape[2:])
        return ClassBalance(untouched_weight=1).compute_loss(maps, masks[indices])

    HeadTrainer(network.head, compute_loss, len(samples), step_count=800).train()


@dataclass(frozen=True)
class Recipe:
    """A detector factory that caches the trained weights under WORK."""

    name: str
    build_network: Callable[[], nn.Module]
    train_network: Callable[[Any], None]

    def __call__(self) -> nn.Module:
        path = WORK / "zoo" / f"{self.name}.safetensors"
        with seed_torch(0):
            network = to_channels_last(self.build_network())
            if not path.exists():
                self.train_network(network)
                save_state_dict(network, path)
        network.load_state_dict(load_file(path))
        return network.eval()


train_with_patterns = partial(train_on_crops, config=replace(FROM_SCRATCH, steps=5000), augment=augment_with_patterns)
train_mobile = partial(train_on_crops, config=MOBILE_FINE_TUNING)
train_on_latent_data = partial(
    train_on_crops, config=replace(FROM_SCRATCH, noise_share=0.3), load_data=load_latent_training_data
)

# The attacks' hyperparameters were tuned on these.
unet = Recipe("unet", PoolingUNet, train_with_patterns)
srm = Recipe("srm", lambda: Pyramid(Srm()), train_on_latent_data)
resnet = Recipe("resnet", partial(BackboneNet, RESNET), partial(train_on_crops, config=FINE_TUNING))
dino = Recipe("dino", Dino, train_dino)
jpeg = Recipe("jpeg", PatchMixer, partial(train_on_crops, config=FROM_SCRATCH, augment=augment_with_jpeg))

# These are held out from tuning.
bayar = Recipe("bayar", lambda: Pyramid(Bayar(), (32, 48, 80)), train_with_patterns)
dct = Recipe("dct", lambda: Pyramid(BlockDct()), train_on_latent_data)
scored = Recipe("scored", partial(ScoredNet, RESNET, 224), partial(train_scored, config=FINE_TUNING))
mobilenet = Recipe("mobilenet", partial(TwoStreamNet, "mobilenetv3_large_100.ra_in1k", UNetDecoder), train_mobile)
efficientnet = Recipe(
    "efficientnet",
    partial(ScoredNet, "efficientnet_b0.ra_in1k", 192, ConcatenatingDecoder),
    partial(train_scored, config=MOBILE_FINE_TUNING),
)
regnet = Recipe("regnet", partial(BackboneNet, "regnety_002.pycls_in1k"), train_mobile)


def split() -> nn.Module:
    return SeparateScore(get_network(load_detector("sturdy")), bayar()).eval()
