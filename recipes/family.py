"""The detectors that the bundled policies are trained against. They vary in filters, layers and augmentation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.data.corruptions import Jpeg
from rlgc.detectors.models.hpfcn import HPFCN, Residual, build_conv_block
from rlgc.devices import use_full_precision
from rlgc.tensors import apply_box_blur, compress_range, compute_logits, images_to_tensor, tensor_to_images
from rlgc.training.augmentation import (
    add_random_perturbations,
    sample_noise_or_tiles,
    sample_perturbation_regions,
    sample_walsh_pattern,
)


def compute_box_residuals(images: Tensor) -> Tensor:
    residual = images - apply_box_blur(images, 3)
    chroma = residual - residual.mean(1, keepdim=True)
    return torch.cat([compress_range(residual) / 2, compress_range(3 * chroma) / 2, images / 128 - 1], 1)


def compute_second_differences(images: Tensor) -> Tensor:
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    horizontal = padded[..., 1:-1, 2:] + padded[..., 1:-1, :-2] - 2 * images
    vertical = padded[..., 2:, 1:-1] + padded[..., :-2, 1:-1] - 2 * images
    return (torch.cat([horizontal, vertical], 1) / 4).clamp(-3, 3)


def compute_wide_residuals(images: Tensor) -> Tensor:
    residual = images - apply_box_blur(images, 5)
    opponent_colors = residual[:, ::2] - residual[:, 1:2]
    return F.softsign(torch.cat([residual / 4, opponent_colors / 2], 1)) * 2


def compute_gray_residuals(images: Tensor) -> Tensor:
    gray = images.mean(1, keepdim=True)
    smooth = apply_box_blur(gray, 3)
    return compress_range(torch.cat([2 * (gray - smooth), 4 * (smooth - apply_box_blur(smooth, 3))], 1))


def compute_downscaled_residuals(images: Tensor) -> Tensor:
    """Return residuals at half resolution, as in a detector that downscales its input."""
    return F.interpolate(compute_box_residuals(F.avg_pool2d(images, 2)), images.shape[2:])


class LearnedResiduals(nn.Conv2d):
    """Trainable zero-sum filters, randomly initialized."""

    def __init__(self, size: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__(3, 12, size, bias=False)
        self.activation = activation

    def forward(self, images: Tensor) -> Tensor:
        padded = F.pad(images, [self.kernel_size[0] // 2] * 4, mode="replicate")
        return self.activation(F.conv2d(padded, self.weight - self.weight.mean((2, 3), keepdim=True)))


def compute_log_energy(residuals: Tensor) -> Tensor:
    return (residuals / 2).square().log1p()


class Pyramid(nn.Module):
    """High-pass filters, then plain convolutions down to 1/8 of the resolution and back to 1/4."""

    def __init__(self, filters: Callable[[Tensor], Tensor], width: int = 40) -> None:
        super().__init__()
        self.filters = filters
        channels = filters(torch.zeros(1, 3, 8, 8)).shape[1]
        half_width = width // 2
        self.fine = nn.Sequential(
            build_conv_block(channels, half_width, 2),
            build_conv_block(half_width, half_width),
            build_conv_block(half_width, width, 2),
            build_conv_block(width, width),
        )
        self.coarse = nn.Sequential(
            build_conv_block(width, width, 2), Residual(*(build_conv_block(width, width) for _ in range(3)))
        )
        self.head = nn.Sequential(build_conv_block(width, half_width), nn.Conv2d(half_width, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        with use_full_precision(images.device):
            residuals = self.filters((images * 255).contiguous(memory_format=torch.channels_last))
        fine = self.fine(residuals)
        logits = self.head(fine + F.interpolate(self.coarse(fine), fine.shape[2:])).float()
        return F.interpolate(logits, images.shape[2:], mode="bilinear").sigmoid()


class PretrainedBackbone(nn.Module):
    """The first stages of an ImageNet network, on the unfiltered image."""

    def __init__(self, name: str, stages: tuple[int, ...]) -> None:
        super().__init__()
        self.backbone = timm.create_model(name, pretrained=True, features_only=True, out_indices=stages)
        self.laterals = nn.ModuleList(nn.Conv2d(count, 32, 1) for count in self.backbone.feature_info.channels())
        self.head = nn.Sequential(build_conv_block(32, 32), nn.Conv2d(32, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(((images - 0.45) / 0.225).contiguous(memory_format=torch.channels_last))
        projections = [lateral(stage) for lateral, stage in zip(self.laterals, features, strict=True)]
        merged = sum(F.interpolate(projection, features[0].shape[2:]) for projection in projections)
        return F.interpolate(self.head(merged).float(), images.shape[2:], mode="bilinear").sigmoid()


def sample_blurred_noise(height: int, width: int, epsilon: int) -> Tensor:
    return (apply_box_blur(torch.randn(1, 1, height, width), 3)[0] * 4 * epsilon).round().clamp(-epsilon, epsilon)


def sample_mixed_perturbation(height: int, width: int, epsilon: int) -> Tensor:
    samplers = (sample_noise_or_tiles, sample_noise_or_tiles, sample_walsh_pattern, sample_blurred_noise)
    return samplers[torch.randint(len(samplers), ())](height, width, epsilon)


def skip_augmentation(network: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
    return images


def add_noise(network: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
    return add_random_perturbations(images, masks, fraction=0.6)


def add_patterns(network: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
    return add_random_perturbations(images, masks, fraction=0.75, sampler=sample_mixed_perturbation)


def apply_jpeg(network: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
    noisy_images = tensor_to_images(add_random_perturbations(images, masks, fraction=0.3))
    return images_to_tensor(np.stack([Jpeg(int(torch.randint(75, 101, ())))(image) for image in noisy_images]))


def apply_fgsm(network: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
    """Add random perturbations, then take one FGSM step of 1 to 3 pixel values on a third of the crops."""
    images = add_random_perturbations(images, masks)
    count = len(images) // 3
    inputs = images[:count].clone().requires_grad_()
    errors = F.softplus(compute_logits(network(inputs / 255)) * (1 - 2 * masks[:count]))
    (gradient,) = torch.autograd.grad(errors.sum(), inputs)
    regions = sample_perturbation_regions(masks[:count])
    images[:count] += gradient.sign() * regions * torch.randint(1, 4, (count, 1, 1, 1))
    return images.clamp(0, 255)


@dataclass(frozen=True)
class DetectorRecipe:
    build_network: Callable[[], nn.Module]
    augment: Callable[[nn.Module, Tensor, Tensor], Tensor]
    """From the network, 8-bit pixel values and masks to the pixel values to train on."""
    steps: int = 2000
    latent: bool = False
    """Whether it is trained on latent diffusion forgeries instead of classical ones."""
    textured: bool = False
    """Whether its classical forgeries include those of FSR, whose inpainting has texture."""
    learning_rate: float = 3e-3
    bfloat16: bool = True
    """Must be false for networks with dense dilated convolutions; see `use_reduced_precision`."""


def make_pyramid_factory(size: int, activation: Callable[[Tensor], Tensor]) -> Callable[[], nn.Module]:
    return lambda: Pyramid(LearnedResiduals(size, activation))


FAMILY = {
    "box-plain": DetectorRecipe(partial(Pyramid, compute_box_residuals), skip_augmentation, 1200),
    "box-noisy": DetectorRecipe(partial(Pyramid, compute_box_residuals, 48), add_noise),
    "box-adversarial": DetectorRecipe(partial(Pyramid, compute_box_residuals, 48), apply_fgsm),
    "second-noisy": DetectorRecipe(partial(Pyramid, compute_second_differences), add_noise),
    "grey-resisting": DetectorRecipe(partial(Pyramid, compute_gray_residuals), add_patterns),
    "three-resisting": DetectorRecipe(make_pyramid_factory(3, compress_range), add_patterns, 2500),
    "five-noisy": DetectorRecipe(make_pyramid_factory(5, torch.tanh), add_noise, 2500),
    "five-resisting": DetectorRecipe(make_pyramid_factory(5, compress_range), add_patterns, 2500),
    "energy-resisting": DetectorRecipe(make_pyramid_factory(5, compute_log_energy), add_patterns),
    "wide-compressed": DetectorRecipe(partial(Pyramid, compute_wide_residuals), apply_jpeg, 1500),
    "halved-noisy": DetectorRecipe(partial(Pyramid, compute_downscaled_residuals), add_noise, 1500),
    "hpfcn": DetectorRecipe(partial(HPFCN, 24), add_noise, 1800, textured=True, bfloat16=False),
    "box-latent": DetectorRecipe(partial(Pyramid, compute_box_residuals), add_noise, latent=True),
    "second-latent": DetectorRecipe(partial(Pyramid, compute_second_differences), skip_augmentation, 1500, latent=True),
    "resnet50": DetectorRecipe(
        partial(PretrainedBackbone, "resnet50.a1_in1k", (1, 2)), add_noise, 1000, learning_rate=1e-3
    ),
    "efficientnet": DetectorRecipe(partial(PretrainedBackbone, "efficientnet_b0.ra_in1k", (1, 2, 3)), add_noise, 800),
}
