"""An image-level score for a built-in network."""

from collections.abc import Iterable

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.data.sample import Sample
from rlgc.tensors import compute_logits, get_device, images_to_tensor

REGION_SIZES = (8, 16, 32)
FORGERY_MARGIN = 16
"""Pixels within this distance of a forgery are not used as authentic."""
WEIGHT_DECAY = 1e-3
SCORE_IO_CONFIG = {"output": 0, "score_output": 1}


def compute_region_logits(maps: Tensor) -> Tensor:
    """Return, for each map and each of `REGION_SIZES`, the logit of the highest mean probability in a region."""
    region_means = (F.avg_pool2d(maps, size, size // 2, size // 2) for size in REGION_SIZES)
    return compute_logits(torch.stack([means.amax((1, 2, 3)) for means in region_means], 1))


class ScoredNetwork(nn.Module):
    """Returns the maps of `network`, and scores from a logistic regression on their region logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.head = nn.Linear(len(REGION_SIZES), 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.network(images)
        return maps, self.head(compute_region_logits(maps))[:, 0].sigmoid()


@torch.no_grad()
def _extract_features(network: nn.Module, samples: Iterable[Sample]) -> tuple[Tensor, Tensor]:
    """Return the region logits of positives and of negatives. The area outside a forgery is one more negative."""
    margin_kernel = np.ones((2 * FORGERY_MARGIN + 1,) * 2, np.uint8)
    positives, negatives = [], []
    for sample in samples:
        maps = network(images_to_tensor(sample.image[None], get_device(network)) / 255).cpu()
        is_authentic = cv2.dilate(sample.mask.astype(np.uint8), margin_kernel) == 0
        negatives.append(compute_region_logits(maps * torch.tensor(is_authentic)))
        if sample.forged:
            positives.append(compute_region_logits(maps))
    return torch.cat(positives), torch.cat(negatives)


def fit_score(network: nn.Module, samples: Iterable[Sample]) -> ScoredNetwork:
    """Fit the score head on whole images, with both classes weighted equally."""
    positives, negatives = _extract_features(network, samples)
    scored_network = ScoredNetwork(network)
    head = scored_network.head
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def backpropagate_loss() -> Tensor:
        optimizer.zero_grad()
        positive_loss = F.softplus(-head(positives)).mean()
        negative_loss = F.softplus(head(negatives)).mean()
        loss = positive_loss + negative_loss + WEIGHT_DECAY * head.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(backpropagate_loss)
    return scored_network.to(get_device(network)).eval()
