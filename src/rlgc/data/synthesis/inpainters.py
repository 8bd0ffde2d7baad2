"""Loading an inpainter by name, and forging one image."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rlgc.arguments import require_known, validate_keywords
from rlgc.data.sample import Pixels, Sample, hash_pixels
from rlgc.data.synthesis.classical import CLASSICAL
from rlgc.data.synthesis.masks import AREA_RANGE, InpaintingRequest, sample_mask
from rlgc.errors import RlgcError
from rlgc.factories import is_import_spec

DEFAULT_INPAINTERS = ("telea", "ns", "biharmonic")
MIN_PHOTO_SIZE = 32

Inpainter = Callable[[Sequence[InpaintingRequest]], list[Pixels]]
"""Returns each request's photo, modified only inside its mask."""


def load_inpainter(spec: str, device: str = "auto") -> Inpainter:
    if spec in CLASSICAL:
        return CLASSICAL[spec]
    kind, _, model = spec.partition(":")
    if kind != "latent" and not (kind == "diffusers" and model) and not is_import_spec(spec):
        require_known("--inpainter", [spec], [*CLASSICAL, "latent", "diffusers:MODEL", "file.py:name"])
    # Classical inpainters do not need PyTorch, which is slow to import.
    from rlgc.data.synthesis import diffusion, latent, models
    from rlgc.devices import select_device

    torch_device = select_device(device)
    if kind == "latent":
        return latent.LatentInpainter(model or latent.DEFAULT_AUTOENCODER, torch_device)
    if kind == "diffusers":
        return models.ModelInpainter(spec, diffusion.load_pipeline(model, torch_device), diffusion.SIZE_MULTIPLE)
    return models.ModelInpainter(spec, models.load_custom_model(spec, torch_device))


def get_short_name(spec: str) -> str:
    """Return a name for files and tables that omits the directories in `spec`."""
    parts = (Path(part).name.removesuffix(".py") for part in spec.split(":"))
    return re.sub(r"[^\w.]+", "-", "-".join(parts))[:60]


def sample_request(
    photo: Pixels, seed: int | Sequence[int], name: str, area_range: tuple[float, float] = AREA_RANGE
) -> InpaintingRequest:
    """Sample a random mask for `photo`. `name` is for error messages."""
    if photo.dtype != np.uint8 or photo.ndim != 3 or photo.shape[2] != 3:
        raise RlgcError(f"photo must be an RGB uint8 H×W×3 array, not {photo.dtype} {photo.shape}.")
    if min(photo.shape[:2]) < MIN_PHOTO_SIZE:
        raise RlgcError(f"{name}: a photo must be at least {MIN_PHOTO_SIZE} pixels high and wide. Remove it.")
    rng = np.random.default_rng(seed)
    return InpaintingRequest(
        photo, sample_mask(photo.shape[0], photo.shape[1], rng, area_range), int(rng.integers(2**31))
    )


@validate_keywords
def forge_image(
    photo: Pixels,
    inpainter: str = "telea",
    seed: int | Sequence[int] = 0,
    name: str = "",
    shares: tuple[float, float] = AREA_RANGE,
) -> Sample:
    """Inpaint a random region of one photo.

    Args:
        photo: An RGB uint8 H×W×3 array.
        inpainter: As for `forge`. A model is loaded on every call, so use `forge` for many photos.
        seed: The same seed gives the same mask and result.
        name: The sample's name.
        shares: The minimum and maximum mask area, as fractions of the photo.
    """
    request = sample_request(photo, seed, name, shares)
    (image,) = load_inpainter(inpainter)([request])
    return Sample(name, image, request.mask, hash_pixels(photo), get_short_name(inpainter))
