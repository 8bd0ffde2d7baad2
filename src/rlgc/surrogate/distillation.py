"""Querying a surrogate model, and the loss that fits it to the detector's predictions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.detectors.detector import Detector
from rlgc.detectors.gradients import Logits, convert_to_logits, get_gradient_tile_size
from rlgc.detectors.prediction import Predictions
from rlgc.storage.headers import PolicyGoal

MAX_LOGIT = 10.0
BACKGROUND_WEIGHT, FALSE_POSITIVE_WEIGHT = 0.1, 0.5
FALSE_POSITIVE_LOGIT = -2.0
SCORE_WEIGHT = 0.25


class Observation(NamedTuple):
    """Queried images, N×3×H×W 8-bit values, with their masks and the detector's logits for them."""

    images: Tensor
    masks: Tensor
    logits: Logits


def convert_to_targets(predictions: Predictions, score_threshold: float) -> Logits:
    """Return the detector's logits, clipped to the range in which float32 probabilities resolve them."""
    maps, scores = convert_to_logits(predictions, score_threshold)
    return Logits(maps.clamp(-MAX_LOGIT, MAX_LOGIT), None if scores is None else scores.clamp(-MAX_LOGIT, MAX_LOGIT))


def query_surrogate(surrogate: Detector, images: Tensor) -> Predictions:
    """The result is differentiable if `images` requires gradients."""
    return surrogate.forward(images, "surrogate", get_gradient_tile_size(surrogate))


def compute_surrogate_logits(surrogate: Detector, images: Tensor) -> Logits:
    return convert_to_logits(query_surrogate(surrogate, images), surrogate.criterion.score_threshold)


def compute_distillation_loss(surrogate: Detector, observation: Observation, goal: PolicyGoal) -> Tensor:
    """Return the smooth L1 distance to the detector's logits, weighted towards the pixels that decide an attack."""
    predicted = compute_surrogate_logits(surrogate, observation.images.detach().float().requires_grad_())
    targets, masks = observation.logits, observation.masks.float()
    near_false_positives = (targets.maps > FALSE_POSITIVE_LOGIT) * (1 - masks)
    evasion_weights = masks + BACKGROUND_WEIGHT + FALSE_POSITIVE_WEIGHT * near_false_positives
    weights = evasion_weights if goal == "hide" else torch.ones_like(masks)
    loss = (weights * F.smooth_l1_loss(predicted.maps, targets.maps, reduction="none")).sum() / weights.sum()
    if predicted.scores is None or targets.scores is None:
        return loss
    return loss + SCORE_WEIGHT * F.smooth_l1_loss(predicted.scores, targets.scores)
