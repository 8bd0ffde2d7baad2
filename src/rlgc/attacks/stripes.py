"""The discrete linear attack.

Chen et al., "Delving into Decision-based Black-box Attacks on Semantic Segmentation".
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchQueries, PerturbationAttack
from rlgc.attacks.interface import sample_signs
from rlgc.attacks.random_search import GreedySearch
from rlgc.data.sample import Mask, compute_bounding_box

BAND_MARGIN = 4


def get_stripe_shape(height: int, width: int, pattern_index: int) -> tuple[int, int, int]:
    """Return the H×W×C shape of a broadcast stripe pattern. Columns and rows alternate, as do color and gray."""
    channel_count = 1 if pattern_index // 2 % 2 else 3
    return (height, 1, channel_count) if pattern_index % 2 else (1, width, channel_count)


def sample_stripes(batch: AttackBatch, pattern_index: int) -> Tensor:
    """Return random stripes of ±epsilon, in a shape that broadcasts to the images."""
    shape = get_stripe_shape(batch.images.shape[2], batch.images.shape[3], pattern_index)
    stripes = np.stack([sample_signs(rng, shape, batch.epsilon) for rng in batch.rngs])
    return torch.from_numpy(stripes).to(batch.images.device).permute(0, 3, 1, 2)


def _iterate_bands(mask: Mask, horizontal: bool) -> Iterator[tuple[slice, slice]]:
    """Yield ever finer bands of whole stripes. Only those that cross the forgery are worth a query."""
    span = compute_bounding_box(mask, BAND_MARGIN)[0 if horizontal else 1]
    lines: NDArray[np.intp] = np.arange(span.start, span.stop)
    for level in count():
        band_count = min(2 ** (level % (len(lines).bit_length() + 1)), len(lines))
        for band in np.array_split(lines, band_count):
            band_span = slice(int(band[0]), int(band[-1]) + 1)
            yield (band_span, slice(None)) if horizontal else (slice(None), band_span)


@dataclass(frozen=True)
class Stripes(PerturbationAttack):
    name: str = "stripes"
    fewest_starts: int = 6
    """The minimum number of random restarts."""
    start_share: float = 0.2
    """The fraction of the budget for random restarts."""
    confidence_weight: float = 0.2

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        search = GreedySearch(batch, self.confidence_weight)
        search.best_perturbations[:] = sample_stripes(batch, 0)
        for pattern_index in range(max(self.fewest_starts, int(self.start_share * batch.budget))):
            yield from search.try_perturbations(sample_stripes(search.batch, pattern_index))

        first_rows = search.best_perturbations[:, :, 0]
        horizontal = (first_rows == first_rows[..., :1]).flatten(1).all(1).tolist()
        masks = search.batch.masks[:, 0].cpu().numpy()
        bands = dict(zip(search.image_indices, map(_iterate_bands, masks, horizontal, strict=True), strict=True))
        while True:
            perturbations = search.best_perturbations.clone()
            for perturbation, image_index in zip(perturbations, search.image_indices, strict=True):
                perturbation[:, *next(bands[image_index])].neg_()
            yield from search.try_perturbations(perturbations)
