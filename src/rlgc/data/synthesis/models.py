"""Running a neural or user-defined inpainter on batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rlgc.arguments import get_signature
from rlgc.data.sample import Mask, Pixels
from rlgc.data.synthesis.context import limit_image_size
from rlgc.data.synthesis.masks import InpaintingRequest
from rlgc.devices import seed_global_generators
from rlgc.errors import RlgcError, wrap_errors
from rlgc.factories import import_object
from rlgc.tensors import images_to_tensor, maps_to_tensor, tensor_to_images

MAX_INPUT_SIZE = 1024
"""A larger photo is cropped around the mask and, if necessary, downscaled to this size."""

InpaintBatch = Callable[[Pixels, Mask, Sequence[int]], Sequence[Any]]
"""Maps N×H×W×3 images whose masked pixels are zero, N×H×W masks and N seeds to the inpainted images."""


@dataclass(frozen=True)
class ModelInpainter:
    spec: str
    inpaint_batch: InpaintBatch
    size_multiple: int = 8
    """Inputs are padded to a multiple of this."""

    def __call__(self, requests: Sequence[InpaintingRequest]) -> list[Pixels]:
        results = []
        all_crops = (limit_image_size(request, MAX_INPUT_SIZE) for request in requests)
        for (height, width), same_shape in groupby(all_crops, key=lambda crop: crop.mask.shape):
            crops = list(same_shape)
            padding = [(0, 0), (0, -height % self.size_multiple), (0, -width % self.size_multiple)]
            images = np.pad(np.stack([crop.image for crop in crops]), [*padding, (0, 0)], "symmetric")
            masks = np.pad(np.stack([crop.mask for crop in crops]), padding, "symmetric")
            seeds = [crop.request.seed for crop in crops]
            with wrap_errors(f"The inpainter {self.spec}"), seed_global_generators(seeds[0]):
                outputs = np.stack([np.asarray(image) for image in self.inpaint_batch(images, masks, seeds)])
            if outputs.dtype != np.uint8 or outputs.shape != images.shape:
                raise RlgcError(
                    f"The inpainter {self.spec} must return RGB uint8 images of its input's shape, "
                    f"{images.shape[1:]}, not {outputs.dtype} {outputs.shape[1:]}."
                )
            results += [
                crop.composite_output(image[:height, :width]) for crop, image in zip(crops, outputs, strict=True)
            ]
        return results


def _wrap_module(module: nn.Module, device: torch.device) -> InpaintBatch:
    module.to(device).eval()

    @torch.no_grad()
    def inpaint_batch(images: Pixels, masks: Mask, seeds: Sequence[int]) -> Sequence[Any]:
        output = module(images_to_tensor(images, device).contiguous() / 255, maps_to_tensor(masks, device)).float()
        if not -0.2 <= output.min() <= output.max() <= 1.2:
            raise ValueError(f"its output ranges from {output.min():.3g} to {output.max():.3g}, but must be in [0, 1]")
        return list(tensor_to_images((output * 255).round().clamp(0, 255)))

    return inpaint_batch


def load_custom_model(spec: str, device: torch.device) -> InpaintBatch:
    """`spec` names a function of an image and a mask, or a factory that returns such a function or a module."""
    model, _ = import_object(spec, Path())
    with wrap_errors(f"The inpainter {spec}"):
        is_factory = all(
            parameter.default is not parameter.empty for parameter in get_signature(model).parameters.values()
        )
        model = model() if is_factory else model
    if isinstance(model, nn.Module):
        return _wrap_module(model, device)
    return lambda images, masks, seeds: [model(image, mask) for image, mask in zip(images, masks, strict=True)]
