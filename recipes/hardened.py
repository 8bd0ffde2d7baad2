"""Builds `reference-hardened` from scratch, in four trainings."""

from pathlib import Path

from branches import BranchTraining, train_branch
from small_regions import forge_small_regions
from torch import nn

from rlgc.data.dataset import Dataset
from rlgc.detectors.models.cascade import Cascade
from rlgc.detectors.models.texture import TextureNet
from rlgc.devices import seed_torch
from rlgc.progress import Progress
from rlgc.storage.headers import DetectorHeader
from rlgc.storage.weights import save_weights
from rlgc.tensors import to_channels_last

SMOOTH_INPAINTERS = ("telea", "ns", "biharmonic")
ROBUST_PRETRAINING = BranchTraining(steps=27_000, attacked_count=8, attack_steps=(2, 3), max_zoom=1.25, bfloat16=True)
ROBUST_FINE_TUNING = BranchTraining(
    steps=10_000,
    attacked_count=5,
    attack_steps=(3, 3),
    crop_size=208,
    max_zoom=1.2,
    authentic_weight=1,
    per_crop_dice=True,
    epsilon_warmup_fraction=1e-4,
    muon_learning_rate=0.004,
    adam_learning_rate=0.001,
    bfloat16=True,
)
SENSITIVE_PRETRAINING = BranchTraining(
    steps=7000, attacked_count=3, attack_steps=(1, 1), unattacked_count=9, max_contrast=1.3
)
SENSITIVE_FINE_TUNING = BranchTraining(
    steps=11_000,
    attacked_count=4,
    attack_steps=(1, 1),
    epsilon=3,
    unattacked_count=8,
    noise_fraction=0.8,
    sign_pattern_fraction=0.6,
    max_contrast=1.3,
    authentic_weight=1.5,
    muon_learning_rate=0.006,
)


def forge_single_regions(photos: Path, directory: Path) -> Dataset:
    inpainters = (*SMOOTH_INPAINTERS, *SMOOTH_INPAINTERS, "telea")
    return forge_small_regions(photos, directory / "forgeries" / "single", inpainters, region_count=1)


def save_float16_weights(path: Path, network: nn.Module, header: DetectorHeader) -> None:
    save_weights(path, {key: value.half() for key, value in network.state_dict().items()}, header)


def train_cascade(photos: Path, classical: Dataset, output_path: Path, credit: str, progress: Progress) -> None:
    directory = output_path.parent
    inpainters = (*SMOOTH_INPAINTERS, "telea", "ns", "fsr", *SMOOTH_INPAINTERS)
    three_regions = list(forge_small_regions(photos, directory / "forgeries" / "small", inpainters, region_count=3))
    one_region = forge_single_regions(photos, directory)
    with seed_torch(0):
        robust = to_channels_last(TextureNet(12, (64, 96, 96)))
    with seed_torch(0):
        sensitive = to_channels_last(TextureNet(2, (48, 64, 80)))
    cascade = to_channels_last(Cascade())

    # Pretraining on small crops is cheap. Fine-tuning uses almost whole images, as an audit does.
    train_branch(robust, three_regions, ROBUST_PRETRAINING, directory / "robust-pretrained.safetensors", progress)
    cascade.steady.load_state_dict(robust.state_dict())
    mixed = [*one_region, *classical.select_evenly(len(classical) // 3), *three_regions[::5]]
    train_branch(cascade.steady, mixed, ROBUST_FINE_TUNING, directory / "robust.safetensors", progress)

    pretrained_path = directory / "sensitive-pretrained.safetensors"
    train_branch(sensitive, three_regions, SENSITIVE_PRETRAINING, pretrained_path, progress)
    train_branch(sensitive, three_regions, SENSITIVE_FINE_TUNING, directory / "sensitive.safetensors", progress)
    cascade.keen.load_state_dict(sensitive.state_dict())

    save_float16_weights(output_path, cascade, DetectorHeader(arch="cascade", credit=credit))
