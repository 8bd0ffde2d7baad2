"""The starting point of a surrogate model without a pretrained backbone: another detector."""

import copy

import torch
from torch import Tensor, nn

from rlgc.data.dataset import Dataset
from rlgc.detectors.checks.runner import run_checks
from rlgc.detectors.detector import Detector
from rlgc.detectors.gradients import compute_unclamped_logits
from rlgc.detectors.loading import Spec, load_detector
from rlgc.detectors.prediction import Prediction
from rlgc.errors import DetectorError, RlgcError
from rlgc.surrogate.backbones import BANK
from rlgc.surrogate.network import pool_logits

DEFAULT_SUBSTITUTE = "reference"


def load_substitute(spec: Spec, data: Dataset, device: torch.device) -> Detector:
    if isinstance(spec, str) and spec in BANK:
        raise RlgcError(f"--substitute {spec} names a backbone. Pass --backbone {spec}.")
    try:
        substitute = load_detector(spec, device=str(device))
        checks = run_checks(substitute, data.select_forgeries().select_evenly(2), force_capabilities=True)
    except RlgcError as error:
        raise DetectorError(f"--substitute cannot be loaded as a detector: {error}") from error
    if checks.capabilities.gradients != "usable":
        raise DetectorError(f"--substitute {substitute.name} gives no gradients. Give a torch.nn.Module.")
    return substitute


class ScoredSubstitute(nn.Module):
    """Pools the map of a second copy of `substitute` to a score, which may depend on other features than the map."""

    def __init__(self, substitute: Detector) -> None:
        super().__init__()
        self.map_adapter, self.score_adapter = (copy.deepcopy(substitute.adapter) for _ in range(2))
        self.map_network, self.score_network = self.map_adapter.model, self.score_adapter.model

    def forward(self, images: Tensor) -> Prediction:
        score_logits = pool_logits(compute_unclamped_logits(self.score_adapter(images).maps))
        return Prediction(self.map_adapter(images).maps, score_logits.sigmoid())  # type: ignore[arg-type]


def copy_substitute(substitute: Detector, needs_score: bool) -> Detector:
    if substitute.capabilities.score or not needs_score:
        return copy.deepcopy(substitute)
    scored = load_detector(ScoredSubstitute(substitute), device=str(substitute.device))
    scored.name = substitute.name
    scored.capabilities = substitute.capabilities.model_copy(update={"score": True})
    return scored
