"""Prepares the surrogate model of `rlgc` or `transfer`: selects its starting point, trains it, and loads it again."""

from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import torch

from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.devices import seed_torch
from rlgc.learning.environment import QUERY_PIXELS, Environment
from rlgc.progress import Progress, logger
from rlgc.storage.headers import AttackTraining, SurrogateHeader, SurrogateOrigin
from rlgc.storage.weights import load_state_dict, load_weights
from rlgc.surrogate.backbones import BANK, Backbone, BackboneDownloadError, announce_downloads
from rlgc.surrogate.mosaics import MosaicSampler, select_mosaic_shape
from rlgc.surrogate.network import SurrogateNetwork, wrap_as_detector
from rlgc.surrogate.selection import (
    MIN_MATCH,
    count_selection_queries,
    list_candidates,
    measure_cell_count,
    rank_candidates,
)
from rlgc.surrogate.substitute import DEFAULT_SUBSTITUTE, copy_substitute, load_substitute
from rlgc.training.surrogate import SurrogateTrainer, SurrogateTraining

CALIBRATION_PIXELS = 6 * 256**2
MAX_SELECTION_FRACTION = 0.5
"""If selecting a backbone would take more of the budget than this, the images are too large for the stage."""


@dataclass(frozen=True)
class SurrogateJob:
    """One training of a surrogate model for `detector`. Only the predictions of `detector` are used."""

    detector: Detector
    data: Dataset
    config: SurrogateTraining
    substitute: Detector | None
    """The starting point without a backbone. By default the bundled `reference`."""
    output_path: Path
    device: torch.device

    @property
    def _backbone_config(self) -> SurrogateTraining:
        """A backbone needs the context of a whole image."""
        return replace(self.config, mosaic_size=256, batch=16)

    def _create_sampler(self, config: SurrogateTraining) -> MosaicSampler:
        return MosaicSampler(self.data, select_mosaic_shape(self.detector, self.data, config.mosaic_size), self.device)

    def _create_environment(self) -> Environment:
        return Environment(self.detector, self.config.epsilon, self.device)

    def _build_surrogate(self, origin: SurrogateOrigin | None, backbone: Backbone | None = None) -> Detector:
        """Return an untrained surrogate. That of `rlgc` has the detector's `--through` preprocessing in front."""
        if origin and origin.backbone:
            with seed_torch(self.config.seed):
                backbone = backbone or Backbone(origin.backbone, pretrained=False)
                network = SurrogateNetwork(backbone, origin.input_size, self.detector.capabilities.score)
            surrogate = wrap_as_detector(network, self.device)
        else:
            substitute = self.substitute or load_substitute(DEFAULT_SUBSTITUTE, self.data, self.device)
            surrogate = copy_substitute(substitute, needs_score=bool(origin) and self.detector.capabilities.score)
        preprocessing = reversed(self.detector.preprocessing) if origin else ()
        return reduce(Detector.with_preprocessing, preprocessing, surrogate)

    def fit_substitute(
        self, progress: Progress, origin: SurrogateOrigin | None = None, environment: Environment | None = None
    ) -> None:
        surrogate, sampler = self._build_surrogate(origin), self._create_sampler(self.config)
        trainer = SurrogateTrainer(surrogate, environment or self._create_environment(), sampler, self.config)
        trainer.fit_surrogate(origin, self.output_path, progress)

    def _load_backbones(self, names: list[str]) -> tuple[dict[str, Backbone], list[str]]:
        """Return the backbones that can be had, and the names of the others."""
        announce_downloads(names)
        backbones, unavailable, last_error = {}, [], None
        for name in names:
            try:
                backbones[name] = Backbone(name).to(self.device)
            except BackboneDownloadError as error:
                unavailable.append(name)
                last_error = error
        if unavailable:
            logger.warning(f"Continuing without the backbones {', '.join(unavailable)}. {last_error}")
        return backbones, unavailable

    def _select_origin(
        self, origin: SurrogateOrigin, backbones: dict[str, Backbone], environment: Environment, progress: Progress
    ) -> SurrogateOrigin:
        """Return `origin` with the backbone and input size that match the detector best, if any does."""
        sampler, rng = self._create_sampler(self._backbone_config), np.random.default_rng(self.config.seed)
        cell_count = measure_cell_count(environment, sampler, rng)
        candidates = list(list_candidates(list(backbones), sampler.shape, cell_count))
        if origin.is_known and len(candidates) == 1:
            return origin.model_copy(update={"backbone": candidates[0].backbone})
        image_pixels = self.detector.count_query_pixels(*sampler.shape)
        selection_queries = count_selection_queries(len(candidates), sampler.shape) * image_pixels / QUERY_PIXELS
        if selection_queries > MAX_SELECTION_FRACTION * self.config.queries:
            return origin.model_copy(update={"is_over_budget": True})

        best, *_ = rank_candidates(candidates, backbones, environment, sampler, rng, progress)
        origin = origin.model_copy(update={"matches": {each.label: round(each.match, 3) for each in candidates}})
        if best.match < MIN_MATCH and not origin.is_known:
            return origin
        return origin.model_copy(update={"backbone": best.backbone, "input_size": best.input_size})

    def fit_best_backbone(self, known_backbone: str | None, progress: Progress) -> None:
        """Train from the backbone that matches the detector best, or from the substitute if none does."""
        config, environment = self._backbone_config, self._create_environment()
        backbones, unavailable = self._load_backbones([known_backbone] if known_backbone else list(BANK))
        origin = SurrogateOrigin(is_known=bool(known_backbone and backbones), unavailable=unavailable)
        if backbones:
            with seed_torch(config.seed):
                origin = self._select_origin(origin, backbones, environment, progress)
        if origin.backbone is None:
            self.fit_substitute(progress, origin, environment)
            return
        surrogate, sampler = self._build_surrogate(origin, backbones[origin.backbone]), self._create_sampler(config)
        assert isinstance(surrogate.network, SurrogateNetwork)
        image_count = max(1, CALIBRATION_PIXELS // (sampler.shape[0] * sampler.shape[1]))
        with seed_torch(config.seed):
            images, _ = sampler.sample_batch(image_count, 0, np.random.default_rng(config.seed))
        surrogate.network.calibrate_norms(images / 255)
        SurrogateTrainer(surrogate, environment, sampler, config).fit_surrogate(origin, self.output_path, progress)

    def load_surrogate(self) -> tuple[Detector, AttackTraining]:
        tensors, header = load_weights(self.output_path, SurrogateHeader)
        surrogate = self._build_surrogate(header.training.surrogate)
        assert surrogate.network is not None
        load_state_dict(surrogate.network, tensors, self.output_path)
        return surrogate, header.training
