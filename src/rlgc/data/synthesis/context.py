"""Cropping and downscaling an inpainter's input to a size that it can process, and compositing its output."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from rlgc.data.sample import Box, Mask, Pixels, compute_bounding_box
from rlgc.data.synthesis.masks import InpaintingRequest

CONTEXT_MARGIN = 96
"""The margin around the mask that an inpainter receives, in pixels."""


@dataclass(frozen=True)
class ContextCrop:
    """The region around a mask. Masked pixels are zero, so the inpainter cannot copy the original content."""

    request: InpaintingRequest
    box: Box
    image: Pixels
    mask: Mask

    def composite_output(self, inpainted: Pixels) -> Pixels:
        """Return the whole photo, with only the masked pixels taken from `inpainted`."""
        mask = self.request.mask[self.box]
        if inpainted.shape[:2] != mask.shape:
            inpainted = np.asarray(cv2.resize(inpainted, mask.shape[::-1], interpolation=cv2.INTER_CUBIC), np.uint8)
        result = self.request.photo.copy()
        np.copyto(result[self.box], inpainted, where=mask[..., None])
        return result


def _crop_context(request: InpaintingRequest, box: Box, scale: float) -> ContextCrop:
    image, mask = request.photo[box], request.mask[box]
    if scale < 1:
        size = math.ceil(mask.shape[1] * scale), math.ceil(mask.shape[0] * scale)
        image = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)
        mask = cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0
    return ContextCrop(request, box, image * ~mask[..., None], np.ascontiguousarray(mask))


def limit_mask_area(request: InpaintingRequest, max_area: int) -> ContextCrop:
    """Crop around the mask, and downscale until the mask has about `max_area` pixels at most."""
    scale = min(1, math.sqrt(max_area / np.count_nonzero(request.mask)))
    return _crop_context(request, compute_bounding_box(request.mask, int(CONTEXT_MARGIN / scale)), scale)


def limit_image_size(request: InpaintingRequest, max_size: int) -> ContextCrop:
    """Crop and downscale a photo above `max_size`. A smaller one stays whole, so equal sizes can share a batch."""
    fits = max(request.mask.shape) <= max_size
    box = (slice(None), slice(None)) if fits else compute_bounding_box(request.mask, CONTEXT_MARGIN)
    return _crop_context(request, box, max_size / max(request.mask[box].shape))
