"""Li and Chen, "Towards Visual Distortion in Black-Box Attacks" (2021). It is designed for thousands of queries."""

from dataclasses import dataclass

import numpy as np
import torch

from rlgc.attacks.base import AttackBatch, BatchQueries, PerturbationAttack
from rlgc.attacks.random_search import GreedySearch
from rlgc.distortion import compute_ssim
from rlgc.tensors import tensor_to_images


@dataclass(frozen=True)
class LearnedNoise(PerturbationAttack):
    """Each tile has logits over the gray perturbations −epsilon, 0 and +epsilon, which learn by REINFORCE."""

    name: str = "learned-noise"
    tile: int = 2
    resampled_share: float = 0.01
    """The fraction of the tiles, in one square, that a query resamples. The others keep their best values."""
    distortion_weight: float = 10.0
    learning_rate: float = 0.01
    confidence_weight: float = 0.2
    single_image = True

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        (rng,), (original,) = batch.rngs, tensor_to_images(batch.images)
        height, width = original.shape[:2]
        row_count, column_count = -(-height // self.tile), -(-width // self.tile)
        square_size = round((self.resampled_share * row_count * column_count) ** 0.5)
        square_size = min(max(square_size, 1), row_count, column_count)
        generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
        logits = torch.zeros(row_count, column_count, 3, requires_grad=True)
        optimizer = torch.optim.Adam([logits], self.learning_rate)
        search = GreedySearch(batch, self.confidence_weight)
        square, best_actions = np.s_[:, :], torch.ones(row_count, column_count, dtype=torch.long)
        while True:
            log_probabilities = logits[square].log_softmax(2).flatten(0, 1)
            sampled = torch.multinomial(log_probabilities.detach().exp(), 1, generator=generator)
            actions = best_actions.clone()
            actions[square] = sampled.view_as(actions[square])
            signs = (actions - 1).short().repeat_interleave(self.tile, 0).repeat_interleave(self.tile, 1)
            perturbations = batch.epsilon * signs[None, None, :height, :width].to(batch.images.device)
            ssim = compute_ssim(original, tensor_to_images(batch.apply_perturbations(perturbations))[0])
            distortion_losses = search.best_losses.new_tensor([self.distortion_weight * (1 - ssim)])
            loss, best_loss = yield from search.try_perturbations(perturbations, distortion_losses)
            if best_loss.isfinite():  # The best loss so far is the baseline.
                optimizer.zero_grad()
                (float(loss - best_loss) * log_probabilities.gather(1, sampled).sum()).backward()
                optimizer.step()
            if loss < best_loss:
                best_actions = actions
            top, left = rng.integers(row_count - square_size + 1), rng.integers(column_count - square_size + 1)
            square = np.s_[top : top + square_size, left : left + square_size]
