"""The paper's simplest attack: a random walk that adds −1, 0 or +1 to every value before each query."""

from dataclasses import dataclass

import numpy as np
import torch

from rlgc.attacks.base import AttackBatch, BatchQueries, BatchQuery, PerturbationAttack


@dataclass(frozen=True)
class Noise(PerturbationAttack):
    name: str = "noise"

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        perturbations = torch.zeros_like(batch.images, dtype=torch.int16)
        height, width = batch.images.shape[2:]
        while True:
            steps = np.stack([rng.integers(-1, 2, (height, width, 3), dtype=np.int16) for rng in batch.rngs])
            perturbations += torch.from_numpy(steps).to(perturbations.device).permute(0, 3, 1, 2)
            perturbations.clamp_(-batch.epsilon, batch.epsilon)
            response = yield BatchQuery(batch.apply_perturbations(perturbations))
            batch, perturbations = response.batch, perturbations[response.kept_rows]
