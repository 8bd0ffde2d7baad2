"""The metrics that each step of an attack needs, computed for a whole batch on its device."""

import torch
from torch import Tensor

from rlgc.detectors.prediction import Predictions
from rlgc.metrics import THRESHOLD, ConfusionCounts
from rlgc.tensors import IMAGE_DIMS
from rlgc.threat_model import Criterion, Evaluation

HISTOGRAM_BINS = 4096
MAX_HISTOGRAM_LOGIT = 32.0


def evaluate_batch(criterion: Criterion, predictions: Predictions, masks: Tensor) -> list[Evaluation]:
    positives = predictions.maps > THRESHOLD
    planes = torch.cat([positives & masks, positives, masks], 1)
    counts = planes.sum((2, 3), dtype=torch.int32).tolist()
    pixel_count = masks[0].numel()
    return [
        criterion.evaluate_counts(ConfusionCounts(true_positives, predicted, actual, pixel_count), score)
        for (true_positives, predicted, actual), score in zip(counts, predictions.list_scores(), strict=True)
    ]


def measure_perturbations(images: Tensor, originals: Tensor) -> tuple[list[int], list[float]]:
    """Return the L-inf norm and the mean squared error of each uint8 image."""
    distances = torch.maximum(images, originals).sub_(torch.minimum(images, originals))
    squared_errors = distances.float().square_().sum(IMAGE_DIMS).tolist()
    return distances.amax(IMAGE_DIMS).tolist(), [error / images[0].numel() for error in squared_errors]


def estimate_aucs(maps: Tensor, masks: Tensor) -> list[float]:
    """Return each map's ROC AUC from histograms of its logits, which is precise enough to rank candidates."""
    logits = maps.logit().clamp_(-MAX_HISTOGRAM_LOGIT, MAX_HISTOGRAM_LOGIT)
    bins = logits.add_(MAX_HISTOGRAM_LOGIT).mul_((HISTOGRAM_BINS - 1) / (2 * MAX_HISTOGRAM_LOGIT)).long()
    histogram_indices = 2 * torch.arange(len(maps), device=maps.device).view(-1, 1, 1, 1) + masks
    flat_bins = bins.add_(histogram_indices, alpha=HISTOGRAM_BINS).flatten()
    histograms = flat_bins.bincount(minlength=2 * len(maps) * HISTOGRAM_BINS).view(len(maps), 2, -1)
    negatives, positives = (histograms / histograms.sum(2, keepdim=True).clamp_min(1)).unbind(1)
    negatives_below = negatives.cumsum(1) - negatives / 2
    return (positives * negatives_below).sum(1).tolist()
