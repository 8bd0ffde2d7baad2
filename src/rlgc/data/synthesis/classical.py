"""Classical inpainting algorithms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from rlgc.data.sample import Mask, Pixels
from rlgc.data.synthesis.context import limit_mask_area
from rlgc.data.synthesis.masks import InpaintingRequest
from rlgc.errors import RlgcError, import_extra

MAX_MASK_AREA = 2**15
"""In pixels. These algorithms are slow on larger masks, which are therefore inpainted on a downscaled copy."""


def _inpaint_opencv(method: int, image: Pixels, mask: Mask, rng: np.random.Generator) -> Pixels:
    radius = int(rng.integers(3, 8))
    return np.asarray(cv2.inpaint(image, mask.astype(np.uint8), radius, method), np.uint8)


def _inpaint_biharmonic(image: Pixels, mask: Mask, rng: np.random.Generator) -> Pixels:
    from skimage.restoration import inpaint_biharmonic

    return np.asarray(np.rint(inpaint_biharmonic(image, mask, channel_axis=-1) * 255), np.uint8)


def _inpaint_frequency_selective(image: Pixels, mask: Mask, rng: np.random.Generator) -> Pixels:
    if not hasattr(getattr(cv2, "xphoto", None), "inpaint"):
        raise RlgcError(
            "--inpainter fsr needs OpenCV's contrib build, but another OpenCV wheel has replaced it. Run: pip install "
            "--force-reinstall --no-deps opencv-contrib-python-headless"
        )
    inpainted = np.zeros_like(image)
    cv2.xphoto.inpaint(image[..., ::-1].copy(), (~mask).astype(np.uint8), inpainted, cv2.xphoto.INPAINT_FSR_FAST)
    return inpainted[..., ::-1]


def _inpaint_patchmatch(image: Pixels, mask: Mask, rng: np.random.Generator) -> Pixels:
    patch_match = import_extra("patchmatch.patch_match", "patchmatch")
    patch_match.set_random_seed(int(rng.integers(2**31)))
    return np.asarray(patch_match.inpaint(image, mask.astype(np.uint8), patch_size=3), np.uint8)


@dataclass(frozen=True)
class ClassicalInpainter:
    inpaint: Callable[[Pixels, Mask, np.random.Generator], Pixels]

    def __call__(self, requests: Sequence[InpaintingRequest]) -> list[Pixels]:
        results = []
        for request in requests:
            crop = limit_mask_area(request, MAX_MASK_AREA)
            inpainted = self.inpaint(crop.image, crop.mask, np.random.default_rng(request.seed))
            results.append(crop.composite_output(inpainted))
        return results


CLASSICAL = {
    "telea": ClassicalInpainter(partial(_inpaint_opencv, cv2.INPAINT_TELEA)),
    "ns": ClassicalInpainter(partial(_inpaint_opencv, cv2.INPAINT_NS)),
    "biharmonic": ClassicalInpainter(_inpaint_biharmonic),
    "fsr": ClassicalInpainter(_inpaint_frequency_selective),
    "patchmatch": ClassicalInpainter(_inpaint_patchmatch),
}
