"""Identifies, from a detector's predictions alone, the public backbone that it was fine-tuned from.

A perturbation that displaces one backbone's features is specific to that backbone's weights and stride grid. It
affects a detector on the same backbone much more than a copy of it that is slightly shifted does. For any other
detector the two are nearly equivalent, since they have the same spectrum. The ratio of the two effects is the match.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlgc.detectors.prediction import Predictions
from rlgc.learning.environment import Environment
from rlgc.progress import Progress
from rlgc.surrogate.backbones import Backbone, get_bank_entry
from rlgc.surrogate.distillation import convert_to_targets
from rlgc.surrogate.input_size import estimate_cell_count
from rlgc.surrogate.mosaics import MosaicSampler
from rlgc.surrogate.network import resize_inputs

STAGE = "Selecting the surrogate's backbone"
PROBE_EPSILON = 3
PROBE_STEPS = 4
PROBE_MOMENTUM = 0.5
PROBED_LEVELS = slice(1, 3)
"""Shallower features are alike in all backbones, and deeper ones change most in fine-tuning."""
SCREENING_PIXELS, FINAL_PIXELS = 4 * 256**2, 8 * 256**2
FINALIST_COUNT = 4
MIN_INPUT_SIZE, MAX_UPSCALING = 128, 2
MIN_MATCH = 1.2
"""Below this, the detector is related to none of the backbones."""


@dataclass(eq=False)
class Candidate:
    """A backbone at one input size, with the summed absolute effect of its probes on the detector's logits."""

    backbone: str
    input_size: int | None
    aligned_effect: float = 0.0
    shifted_effect: float = 0.0

    @property
    def label(self) -> str:
        return f"{self.backbone}-{self.input_size or 'native'}"

    @property
    def match(self) -> float:
        return self.aligned_effect / self.shifted_effect if self.shifted_effect else 0.0


def measure_cell_count(environment: Environment, sampler: MosaicSampler, rng: np.random.Generator) -> int | None:
    """Return the cell count of the detector's decoder, or None if the detector cannot be resizing its input."""
    images, _ = sampler.sample_batch(_count_images(SCREENING_PIXELS, sampler.shape), 0, rng)
    cell_count = estimate_cell_count(_query_logits(environment, images))
    if not environment.detector.capabilities.crop:
        return cell_count
    # Consistent predictions on crops do not rule out resizing, but a cell count that shrinks with the image does.
    height, width = (length * 3 // 4 for length in sampler.shape)
    is_fixed = estimate_cell_count(_query_logits(environment, images[..., :height, :width])) == cell_count
    return cell_count if is_fixed else None


def list_candidates(names: Sequence[str], shape: tuple[int, int], cell_count: int | None) -> Iterator[Candidate]:
    """`cell_count` is None for a detector that does not resize its input."""
    for name in names:
        yield Candidate(name, None)
        if cell_count is None:
            continue
        entry = get_bank_entry(name)
        sizes = [cell_count // divisor * entry.patch_size for divisor in (1, 2, 4) if cell_count % divisor == 0]
        plausible_sizes = [size for size in sizes if MIN_INPUT_SIZE <= size <= MAX_UPSCALING * max(shape)]
        for size in sorted({*plausible_sizes, *entry.common_sizes}):
            if (size, size) != shape:
                yield Candidate(name, size)


def _count_images(pixel_count: int, shape: tuple[int, int]) -> int:
    return min(max(1, pixel_count // (shape[0] * shape[1])), pixel_count // 128**2)


def count_selection_queries(candidate_count: int, shape: tuple[int, int]) -> int:
    """Return the number of images that `rank_candidates` sends to the detector."""
    screening_queries = _count_images(SCREENING_PIXELS, shape) * (1 + 2 * candidate_count)
    return screening_queries + _count_images(FINAL_PIXELS, shape) * (1 + 2 * min(candidate_count, FINALIST_COUNT))


def build_probe(backbone: Backbone, input_size: int | None, image: Tensor) -> Tensor:
    """Return a perturbation of the 1×3×H×W `image` that displaces the backbone's features at every position."""

    def extract_features(perturbation: Tensor) -> list[Tensor]:
        levels: list[Tensor] = backbone(resize_inputs((image + perturbation) / 255, input_size))
        return levels[PROBED_LEVELS]

    with torch.no_grad():
        clean_levels = extract_features(torch.zeros_like(image))
    scales = [features.std((2, 3), keepdim=True) + 0.05 * features.std() for features in clean_levels]
    perturbation, velocity = 0.5 * torch.randn_like(image), torch.zeros_like(image)
    for _ in range(PROBE_STEPS):
        levels = zip(extract_features(perturbation.requires_grad_()), clean_levels, scales, strict=True)
        distances = [(((features - clean) / scale).square().mean(1) + 1e-6).sqrt() for features, clean, scale in levels]
        displacement = torch.stack([distance.mean().log() for distance in distances]).sum()
        (gradient,) = torch.autograd.grad(displacement, perturbation)
        velocity = PROBE_MOMENTUM * velocity + gradient / gradient.abs().mean().clamp_min(1e-30)
        perturbation = (perturbation.detach() + velocity.sign()).clamp(-PROBE_EPSILON, PROBE_EPSILON)
    return perturbation.round()


def _measure_effects(
    candidate: Candidate, backbone: Backbone, environment: Environment, clean: Tensor, logits: Tensor
) -> None:
    probes = torch.cat([build_probe(backbone, candidate.input_size, image) for image in clean.split(1)])
    shift = get_bank_entry(candidate.backbone).probe_shift
    aligned, shifted = (
        (_query_logits(environment, clean + perturbations) - logits).abs().sum().item()
        for perturbations in (probes, probes.roll((shift, shift), (2, 3)))
    )
    candidate.aligned_effect += aligned
    candidate.shifted_effect += shifted


def _query_logits(environment: Environment, images: Tensor) -> Tensor:
    maps, _ = environment.query_detector(images.clamp(0, 255))
    return convert_to_targets(Predictions(maps, None), score_threshold=0.5).maps


@torch.enable_grad()
def rank_candidates(
    candidates: Sequence[Candidate],
    backbones: dict[str, Backbone],
    environment: Environment,
    sampler: MosaicSampler,
    rng: np.random.Generator,
    progress: Progress,
) -> list[Candidate]:
    """Screen all `candidates`, measure the best few on more images, and return those, best first."""
    total, completed = len(candidates) + min(len(candidates), FINALIST_COUNT), 0
    finalists = list(candidates)
    for pixel_count in (SCREENING_PIXELS, FINAL_PIXELS):
        clean, _ = sampler.sample_batch(_count_images(pixel_count, sampler.shape), 0, rng)
        clean_logits = _query_logits(environment, clean)
        for candidate in finalists:
            progress(STAGE, completed, total)
            _measure_effects(candidate, backbones[candidate.backbone], environment, clean, clean_logits)
            completed += 1
        finalists = sorted(finalists, key=lambda candidate: -candidate.match)[:FINALIST_COUNT]
    return finalists
