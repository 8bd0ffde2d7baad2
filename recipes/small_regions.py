"""Forgeries with several small masks each. A robust detector learns from mask boundaries, and needs many of them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import rlgc
from rlgc.data.dataset import Dataset
from rlgc.data.images import INPAINTER_KEY, SOURCE_KEY, list_image_files, read_image, write_png
from rlgc.data.sample import hash_pixels
from rlgc.data.synthesis.classical import CLASSICAL
from rlgc.data.synthesis.masks import InpaintingRequest, sample_mask

AREA_FRACTIONS = (0.012, 0.08)
"""The minimum and maximum fraction of the photo that one region covers."""


def forge_small_regions(photos: Path, output_directory: Path, inpainters: Sequence[str], region_count: int) -> Dataset:
    """Forge every photo once for each entry of `inpainters`. Existing forgeries are reused."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for inpainter_index, inpainter in enumerate(inpainters):
        for photo_index, photo_path in enumerate(list_image_files(photos)):
            output_path = output_directory / f"{photo_path.stem}_{inpainter_index:02d}_{inpainter}.png"
            if output_path.exists():
                continue
            photo = read_image(photo_path)
            rng = np.random.default_rng([region_count, inpainter_index, photo_index])
            mask = np.any([sample_mask(*photo.shape[:2], rng, AREA_FRACTIONS) for _ in range(region_count)], axis=0)
            (image,) = CLASSICAL[inpainter]([InpaintingRequest(photo, mask, int(rng.integers(2**31)))])
            write_png(output_path.with_stem(f"{output_path.stem}_mask"), mask.astype(np.uint8) * np.uint8(255))
            write_png(output_path, image, {SOURCE_KEY: hash_pixels(photo), INPAINTER_KEY: inpainter})
    return rlgc.load_data(output_directory)
