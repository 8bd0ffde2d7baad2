"""Adversarial examples for training a detector, in `harden` and in `rlgc.Adversary`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rlgc.arguments import parse_epsilon, require_integer
from rlgc.attacks.base import AttackBatch
from rlgc.detectors.adapter import Adapter
from rlgc.detectors.gradients import Logits
from rlgc.detectors.io_config import parse_io_config
from rlgc.detectors.prediction import Predictions
from rlgc.errors import RlgcError
from rlgc.tensors import IMAGE_DIMS
from rlgc.training.class_balance import compute_crop_dice
from rlgc.training.training_attack import TrainingAttack

UNIFORM_LABEL_FRACTION = 0.15
"""With a single step, the fraction of images attacked as if all pixels were forged, or all authentic. Without them the
direction of that step would leak the mask."""
SCORE_ATTACK_FRACTION = 0.6
"""The fraction of images whose image-level score is attacked too."""
RANGE_TOLERANCE = 32
"""In 8-bit pixel values: how far a bicubic resize may overshoot 0 or 255."""


def generate_adversarial_examples(
    forward: Callable[[Tensor], Predictions], images: Tensor, masks: Tensor, epsilon: int, steps: int
) -> Tensor:
    """Perturb `images`, N×3×H×W 8-bit pixel values, to raise the error of the maps and scores that `forward` gives."""
    variates = torch.rand(len(images), 1, 1, 1, device=images.device)
    uniform_labels = (variates < UNIFORM_LABEL_FRACTION / 2).to(masks)
    pixel_labels = torch.where(variates < UNIFORM_LABEL_FRACTION, uniform_labels, masks) if steps == 1 else masks
    image_labels = masks.flatten(1).amax(1)
    attacks_score = variates.flatten() > 1 - SCORE_ATTACK_FRACTION
    pixel_count = masks[0].numel()
    score_weights = math.sqrt(pixel_count) * (1 - 2 * image_labels) * attacks_score

    def compute_errors(logits: Logits) -> Tensor:
        cross_entropy = F.binary_cross_entropy_with_logits(logits.maps, pixel_labels, reduction="none").sum(IMAGE_DIMS)
        map_errors = cross_entropy - pixel_count * compute_crop_dice(logits.maps.sigmoid(), pixel_labels)
        if logits.scores is None:
            return map_errors
        # The score's logit is used directly, because the cross-entropy of a confident score has almost no gradient.
        return map_errors + score_weights * logits.scores

    return TrainingAttack(objective=compute_errors).generate(forward, AttackBatch(images, masks > 0, epsilon, steps))


def _unwrap_model(model: nn.Module) -> nn.Module:
    """Remove the wrappers of `torch.compile` and `DistributedDataParallel`."""
    model = getattr(model, "_orig_mod", model)
    return model.module if isinstance(model, DistributedDataParallel) else model


class Adversary:
    """Generates adversarial examples inside a training loop, on the batch's device and under the caller's autocast.

    It does not modify the model's gradients, batch statistics or mode, and triggers no DDP communication.

    Args:
        model: A `torch.nn.Module`, which may be wrapped in `DistributedDataParallel`.
        epsilon: The L-inf bound of the perturbation, in 8-bit pixel values.
        steps: The number of PGD steps for each batch.
        conventions: The input/output config, with the keys of a `detector.toml`, such as `activation="sigmoid"` for
            logits. Here `range`, `mean` and `std` describe how the batch is already normalized.
    """

    def __init__(self, model: nn.Module, epsilon: int = 4, steps: int = 2, **conventions: Any) -> None:
        if not isinstance(model, nn.Module):
            raise RlgcError(f"Adversary needs a torch.nn.Module, not a {type(model).__name__}.")
        require_integer(steps=(steps, 1))
        self.epsilon = parse_epsilon(epsilon)
        self.steps = steps
        # The batch is already in the model's channel order, so the adapter must not reorder it.
        io_config = parse_io_config(conventions | {"channels": "rgb"}, "Adversary")
        self._adapter = Adapter(_unwrap_model(model), io_config)

    def __call__(self, images: Tensor, masks: Tensor) -> Tensor:
        """Return adversarial versions of `images`, N×3×H×W and normalized for the model. `masks` are 1 where forged."""
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise RlgcError(f"Adversary takes N×3×H×W floats, not {images.dtype} {tuple(images.shape)}.")
        image_count, _, height, width = images.shape
        if masks.shape not in ((image_count, 1, height, width), (image_count, height, width)):
            raise RlgcError(f"Masks of shape {tuple(masks.shape)} do not match images of shape {tuple(images.shape)}.")

        with torch.inference_mode(False):
            zero_and_one = torch.arange(2.0, device=images.device).expand(1, 3, 1, 2)
            black, white = self._adapter.normalize(zero_and_one).split(1, 3)
            pixel_values = 255 * (images.detach().float() - black) / (white - black)
            if pixel_values.min() < -RANGE_TOLERANCE or pixel_values.max() > 255 + RANGE_TOLERANCE:
                raise RlgcError(
                    f"The image values range from {images.min():.3g} to {images.max():.3g}. Pass Adversary the "
                    "mean and std, or the range, with which they were normalized."
                )
            clean = pixel_values.clamp(0, 255)
            binary_masks = (masks.to(images.device).reshape(image_count, 1, height, width) > 0.5).float()
            adversarial = generate_adversarial_examples(self._predict, clean, binary_masks, self.epsilon, self.steps)
            perturbations: Tensor = (adversarial - clean) * (white - black) / 255
            return (images.detach() + perturbations).to(images.dtype)

    def _predict(self, pixel_values: Tensor) -> Predictions:
        return self._adapter(pixel_values / 255)
