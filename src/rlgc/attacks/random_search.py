"""What the random searches share: their loss, and greedy acceptance on batches."""

from collections.abc import Generator

import torch
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchQuery, BatchResponse
from rlgc.tensors import IMAGE_DIMS, select_rows

MAX_PROBABILITY = 1 - 1e-6


def compute_search_losses(response: BatchResponse, confidence_weight: float) -> Tensor:
    """Return each image's kappa plus the detector's weighted confidence, which responds to smaller perturbations."""
    masks, (maps, scores) = response.batch.masks, response.predictions
    pixel_confidences = -torch.log1p(-maps.clamp(1e-6, MAX_PROBABILITY))
    confidences = (pixel_confidences * masks).sum(IMAGE_DIMS) / masks.sum(IMAGE_DIMS)
    if scores is not None:
        confidences -= torch.log1p(-scores.clamp_max(MAX_PROBABILITY))
    kappas = maps.new_tensor([evaluation.kappa for evaluation in response.evaluations])
    return kappas + confidence_weight * confidences


class GreedySearch:
    """Keeps, for each image in the batch, the perturbation with the lowest loss so far."""

    def __init__(self, batch: AttackBatch, confidence_weight: float) -> None:
        assert batch.clean
        self.batch = batch
        self.confidence_weight = confidence_weight
        self.best_perturbations = torch.zeros_like(batch.images, dtype=torch.int16)
        self.best_maps = batch.clean.maps
        self.best_losses = torch.full((len(batch),), torch.inf, device=batch.images.device)
        self.image_indices = list(range(len(batch)))
        """The index that each remaining image had in the first batch."""

    def try_perturbations(
        self, perturbations: Tensor, extra_losses: Tensor | None = None
    ) -> Generator[BatchQuery, BatchResponse, tuple[Tensor, Tensor]]:
        """Query `perturbations`. Return, for the remaining images, their losses and the best losses before."""
        response = yield BatchQuery(self.batch.apply_perturbations(perturbations))
        rows = response.kept_rows
        losses, previous_losses = compute_search_losses(response, self.confidence_weight), self.best_losses[rows]
        if extra_losses is not None:
            losses += extra_losses[rows]
        improved = (losses < previous_losses).view(-1, 1, 1, 1)
        self.batch = response.batch
        self.image_indices = select_rows(self.image_indices, rows)
        self.best_perturbations = torch.where(improved, perturbations[rows], self.best_perturbations[rows])
        self.best_maps = torch.where(improved, response.predictions.maps, self.best_maps[rows])
        self.best_losses = torch.minimum(losses, previous_losses)
        return losses, previous_losses
