"""Detects whether a detector supports arbitrary image sizes, crops and gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy.special import logit

from rlgc.data.corruptions import Resize
from rlgc.data.sample import Box, Pixels
from rlgc.detectors.checks.samples import CheckSample, CheckSettings, add_uniform_noise, select_crop
from rlgc.detectors.detector import Detector, wrap_detector_errors
from rlgc.detectors.gradients import compute_gradient
from rlgc.detectors.prediction import Prediction
from rlgc.errors import DetectorCrash, DetectorError, is_out_of_memory
from rlgc.storage.summary import GradientStatus
from rlgc.tensors import images_to_tensor

PERTURBATION_EPSILON = 4
MAX_CROP_SIZE = 256
"""Where the detector allows it, the size and gradient checks use a crop of at most this size."""


class GradientCheck(NamedTuple):
    status: GradientStatus
    error: str | None = None
    """The exception behind the status `failed`."""


class CropErrors(NamedTuple):
    """How far the prediction for a crop is from the same region of the prediction for the whole image."""

    probability: float
    center_logit: float
    """Measured far from the crop's border. It exposes a model that resizes its input or uses global context."""


def detect_any_size_support(detector: Detector, sample: CheckSample) -> bool:
    """Try an odd height and width, which fail on a model built for one size or for multiples of a stride."""
    image = Resize(75)(sample.image[select_crop(sample.sample, MAX_CROP_SIZE)])
    odd_height, odd_width = ((size - 1) | 1 for size in image.shape[:2])
    try:
        detector.predict(image[:odd_height, :odd_width], "checks")
    except DetectorError:
        return False
    return True


def _predict_all(detector: Detector, images: Sequence[Pixels]) -> list[Prediction]:
    predictions = []
    for result in detector.predict_each(images, "checks"):
        if isinstance(result, DetectorCrash):
            raise result
        predictions.append(result)
    return predictions


def _perturb_samples(detector: Detector, samples: Sequence[CheckSample]) -> list[CheckSample]:
    """Add noise to the forged regions. Near its threshold, as under attack, a detector depends more on context."""
    images = []
    for sample in samples:
        noise = np.random.default_rng(0).standard_normal(sample.mask.shape, np.float32)
        signs = np.sign(cv2.GaussianBlur(noise, (0, 0), 1)).astype(np.int16)
        perturbation = PERTURBATION_EPSILON * signs * sample.mask
        images.append((sample.image + perturbation[..., None]).clip(0, 255).astype(np.uint8))
    return [
        CheckSample(replace(sample.sample, image=image), prediction)
        for sample, image, prediction in zip(samples, images, _predict_all(detector, images), strict=True)
    ]


def _compare_crop(sample: CheckSample, box: Box, crop_prediction: Prediction, size: int) -> CropErrors:
    expected_map = sample.prediction.map[box]
    errors = np.abs(crop_prediction.map - expected_map)
    # A crop is mostly forged, so its score may well be higher. Only a lower score would mislead training.
    score_drop = (sample.prediction.score or 0) - (crop_prediction.score or 0)
    probability_error = max(errors.mean(), errors[sample.mask[box]].mean(), score_drop)

    center = np.s_[size // 4 : 3 * size // 4, size // 4 : 3 * size // 4]
    actual, expected = (logit(values[center].clip(1e-4, 1 - 1e-4)) for values in (crop_prediction.map, expected_map))
    center_error = np.abs(actual - expected).mean() if actual.size else 0.0
    return CropErrors(float(probability_error), float(center_error))


def _measure_crop_errors(detector: Detector, samples: Sequence[CheckSample], size: int) -> list[CropErrors]:
    """Query a crop of each sample, all in one batch."""
    if all(max(sample.mask.shape) <= size for sample in samples):
        return [CropErrors(0.0, 0.0)] * len(samples)
    boxes = [select_crop(sample.sample, size) for sample in samples]
    try:
        predictions = _predict_all(detector, [sample.image[box] for sample, box in zip(samples, boxes, strict=True)])
    except DetectorError:  # The model is built for one size.
        return [CropErrors(np.inf, np.inf)] * len(samples)
    return [_compare_crop(*arguments, size) for arguments in zip(samples, boxes, predictions, strict=True)]


def find_min_crop_size(detector: Detector, samples: Sequence[CheckSample], settings: CheckSettings) -> int | None:
    """Return the smallest crop size at which predictions match those for the whole image, if there is one."""
    if detector.io_config.resize or detector.io_config.pad:  # A crop would cost as much as a whole image.
        return None
    clean = [sample for sample in samples if detector.criterion.is_detected(sample.kappa)] or list(samples)
    min_size, max_size = settings.crop_sizes[0], settings.crop_sizes[-1]
    if all(max(sample.mask.shape) <= min_size for sample in clean):
        return min_size
    both = clean + _perturb_samples(detector, clean)

    errors = {max_size: _measure_crop_errors(detector, both, max_size)}
    if np.mean([error.center_logit for error in errors[max_size][len(clean) :]]) > settings.center_logit_tolerance:
        return None
    for size in settings.crop_sizes:
        probability_errors = [
            error.probability for error in errors.get(size) or _measure_crop_errors(detector, both, size)
        ]
        clean_error, perturbed_error = np.reshape(probability_errors, (2, -1)).mean(1)
        if clean_error <= settings.crop_tolerance and perturbed_error <= settings.perturbed_crop_tolerance:
            return size
    return None


def _is_graph_cut(detector: Detector, image: Pixels) -> bool:
    """Return whether the map has no autograd path to `image`, as opposed to a path that raises an exception."""
    inputs = images_to_tensor(image[None], detector.device).requires_grad_()
    try:
        maps = detector.forward(inputs, "checks").maps
        with wrap_detector_errors():
            return not maps.requires_grad or torch.autograd.grad(maps.sum(), inputs, allow_unused=True)[0] is None
    except DetectorCrash:
        return False


def check_gradients(detector: Detector, sample: CheckSample, use_crop: bool, settings: CheckSettings) -> GradientCheck:
    if detector.network is None:
        return GradientCheck("none")
    box = select_crop(sample.sample, MAX_CROP_SIZE) if use_crop else np.s_[:, :]
    mask = torch.tensor(sample.mask[box], device=detector.device)
    image = add_uniform_noise(sample.image[box], 1)  # At a perfectly flat region, abs and ReLU have no gradient.
    try:
        _, gradient = compute_gradient(detector, image, lambda logits, _: logits[mask].sum(), purpose="checks")
    except DetectorCrash as crash:
        if is_out_of_memory(crash):
            raise
        return GradientCheck("cut") if _is_graph_cut(detector, image) else GradientCheck("failed", str(crash))
    nonzero_fraction = gradient[mask].any(1).float().mean()
    return GradientCheck("usable" if nonzero_fraction > settings.min_gradient_fraction else "vanishing")
