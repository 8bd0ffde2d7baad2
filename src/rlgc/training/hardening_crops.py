"""Decides whether a detector is hardened on crops, and on which size."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.errors import DetectorError, RlgcError

DEFAULT_CROP_SIZE = 128
"""Training on smaller crops raises the false positive rate."""
MIN_ACTIVATION_GROWTH = 3.5
"""For four times the pixels. A network that resizes its input grows less."""


def _count_activations(detector: Detector, image_size: int) -> int:
    """Return the number of values that the convolutional and linear layers output for one square image."""
    assert detector.network is not None
    counts: list[int] = []

    def record_output(layer: nn.Module, inputs: object, output: Tensor) -> None:
        counts.append(output.numel())

    with ExitStack() as hooks:
        for layer in detector.network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(record_output))
        detector.forward(torch.full((1, 3, image_size, image_size), 128.0, device=detector.device), "checks")
    return sum(counts)


def _keeps_input_resolution(detector: Detector) -> bool:
    try:
        crop_activations = _count_activations(detector, DEFAULT_CROP_SIZE)
        image_activations = _count_activations(detector, 2 * DEFAULT_CROP_SIZE)
    except DetectorError:
        return False
    return image_activations > MIN_ACTIVATION_GROWTH * crop_activations


def can_use_crops(detector: Detector, requested_size: int | None) -> bool:
    """Return whether `--crop` is given, or the network sees a crop at the same scale as a whole image."""
    return bool(requested_size or detector.capabilities.crop) or _keeps_input_resolution(detector)


def select_crop_size(detector: Detector, data: Dataset, requested_size: int | None, uses_crops: bool) -> int | None:
    """Return the size of training crops, or None to train on whole images, which then all have one size."""
    shapes = {record.shape for record in data.records}
    min_image_size = min(min(shape) for shape in shapes)
    if requested_size:
        if requested_size > min_image_size:
            raise RlgcError(
                f"--crop {requested_size} exceeds the smallest image, whose shorter side is {min_image_size} pixels."
            )
        return requested_size
    if uses_crops:
        return min(max(detector.capabilities.crop or 0, DEFAULT_CROP_SIZE), min_image_size)
    return min_image_size if len(shapes) > 1 else None
