"""Square Attack (Andriushchenko et al., ECCV 2020), aimed at the pixels that the detector still predicts positive."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch

from rlgc.attacks.base import AttackBatch, BatchQueries, PerturbationAttack
from rlgc.attacks.interface import sample_signs
from rlgc.attacks.random_search import GreedySearch
from rlgc.attacks.stripes import sample_stripes
from rlgc.data.sample import Box, Mask
from rlgc.metrics import THRESHOLD


def _sample_square(mask: Mask, true_positives: Mask, area_fraction: float, rng: np.random.Generator) -> Box:
    """Return a square of `area_fraction` of the forgery's area, centered on a true positive if there is one."""
    size = max(1, round((area_fraction * np.count_nonzero(mask)) ** 0.5))
    center = rng.choice(np.flatnonzero(true_positives if true_positives.any() else mask))
    top, left = (max(int(index) - size // 2, 0) for index in np.unravel_index(center, mask.shape))
    return slice(top, top + size), slice(left, left + size)


@dataclass(frozen=True)
class Square(PerturbationAttack):
    name: str = "square"
    fewest_starts: int = 8
    start_share: float = 0.1
    """The fraction of the budget for random restarts. With few queries, a restart gains more than a square."""
    first_share: float = 0.3
    """The first squares' area, as a fraction of the forgery's."""
    halvings: tuple[float, ...] = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
    """The fractions of the schedule at which that area halves."""
    shortest_schedule: int = 10_000
    confidence_weight: float = 0.2

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        search = GreedySearch(batch, self.confidence_weight)
        restart_count = min(batch.budget, max(self.fewest_starts, int(self.start_share * batch.budget)))
        for _ in range(restart_count):
            yield from search.try_perturbations(sample_stripes(search.batch, 0))

        schedule_length = max(batch.budget, self.shortest_schedule)
        for step_index in range(batch.budget - restart_count):
            area_fraction = self.first_share / 2 ** bisect_left(self.halvings, step_index / schedule_length)
            masks = search.batch.masks[:, 0].cpu().numpy()
            true_positives = masks & (search.best_maps[:, 0] > THRESHOLD).cpu().numpy()
            perturbations = search.best_perturbations.clone()
            for index, rng in enumerate(search.batch.rngs):
                box = _sample_square(masks[index], true_positives[index], area_fraction, rng)
                square = perturbations[index, :, *box]
                # Half of the squares have one color, as published; the others get new stripes.
                signs = sample_signs(rng, (1, square.shape[2] if step_index % 2 else 1, 3), batch.epsilon)
                square.copy_(torch.from_numpy(signs).permute(2, 0, 1))
            yield from search.try_perturbations(perturbations)
