"""Reading masks from image files, NumPy files, Pillow images and arrays."""

import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rlgc.data.binarization import POLARITIES, AmbiguousMaskError, Polarity, binarize_mask, selects_values
from rlgc.data.images import MAX_PIXELS, apply_orientation, get_orientation, is_array_file, open_image
from rlgc.data.sample import Mask
from rlgc.errors import RlgcError

FLOAT_OVERSHOOT = 0.1
"""How far bicubic resizing may take values outside [0, 1]."""


@dataclass(frozen=True)
class StoredLabel:
    """The only non-zero value of a binary mask."""

    value: float
    data_type: str
    """The Pillow mode or the NumPy data type. Only values of one type are comparable."""


@dataclass(frozen=True)
class DecodedMask:
    mask: Mask
    polarity_certain: bool = True
    unmatched: bool = False
    """The mask marks a region, but `--forged` selects none of its pixels."""
    stored_label: StoredLabel | None = None


def _get_image_values(image: Image.Image, forged: Polarity) -> NDArray[Any]:
    if image.mode == "P" and selects_values(forged):
        return np.asarray(image)
    if image.mode.startswith(("I", "F")) or (image.mode in ("1", "L") and not image.has_transparency_data):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _normalize_array(values: NDArray[Any], name: str | Path, forged: Polarity) -> NDArray[Any]:
    """Convert an array in any usual layout and data type to what `binarize_mask` takes."""
    error = RlgcError(f"{name}: expected an H×W mask of finite numbers, not {values.dtype} {values.shape}.")
    if (
        values.dtype.kind not in "buif"
        or not values.size
        or (values.dtype.kind == "f" and not np.isfinite(values).all())
    ):
        raise error
    if values.dtype == bool:
        values = values.astype(np.uint8)
    if values.ndim == 3 and len(values) <= 4 < values.shape[2]:
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and not (values.dtype == np.uint8 and values.shape[2] in (3, 4)):
        if not (values == values[..., :1]).all():
            raise error
        values = values[..., 0]
    if values.ndim not in (2, 3):
        raise error
    if values.dtype.kind == "f" and forged in POLARITIES and values.max() <= 1 + FLOAT_OVERSHOOT:
        return values.clip(0, 1)
    return values


def _read_array(path: Path) -> NDArray[Any]:
    """Read a .npy file, or the only array or the array named `mask` of a .npz file. Nothing is unpickled."""
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return np.array(content)
        with content:
            if sum(member.file_size for member in content.zip.infolist()) > 8 * MAX_PIXELS:
                raise RlgcError(f"{path}: more than {MAX_PIXELS // 10**6} megapixels. Crop it.")
            if len(content.files) != 1 and "mask" not in content.files:
                raise RlgcError(f"{path}: contains the arrays {content.files}. Save one, or name one 'mask'.")
            return np.asarray(content["mask" if "mask" in content.files else content.files[0]])
    except FileNotFoundError as error:
        raise RlgcError(f"{path}: no such file. Correct the path.") from error
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise RlgcError(f"{path}: not a numeric NumPy array. Save it as one, without pickled objects.") from error


def _find_stored_label(source: Image.Image | NDArray[Any], values: NDArray[Any]) -> StoredLabel | None:
    """Return None unless the mask is binary. `values` are its normalized values."""
    data_type = source.mode if isinstance(source, Image.Image) else source.dtype.name
    values = np.asarray(source) if data_type == "P" else np.atleast_3d(values)[..., :3]
    high = values.max()
    is_binary = high > 0 and ((values == 0) | (values == high)).all()
    return StoredLabel(float(high), data_type) if is_binary else None


def decode_mask(
    source: Image.Image | NDArray[Any], name: str | Path, forged: Polarity, validate: bool = True
) -> DecodedMask:
    """Binarize a Pillow image or an array. `name` is for error messages."""
    values = _get_image_values(source, forged) if isinstance(source, Image.Image) else source
    values = _normalize_array(values, name, forged)
    try:
        mask, polarity_certain = binarize_mask(values, forged, validate)
    except AmbiguousMaskError as error:
        raise RlgcError(f"{name}: {error}") from error
    unmatched = forged not in POLARITIES and not mask.any() and bool((values != values[0, 0]).any())
    stored_label = _find_stored_label(source, values) if validate and forged == "white" else None
    return DecodedMask(np.ascontiguousarray(mask), polarity_certain, unmatched, stored_label)


def read_mask(path: Path, forged: Polarity, validate: bool = True) -> DecodedMask:
    """Read a mask file, with its EXIF orientation applied."""
    if is_array_file(path):
        return decode_mask(_read_array(path), path, forged, validate)
    with open_image(path) as file:
        decoded = decode_mask(file, path, forged, validate)
        return replace(decoded, mask=apply_orientation(decoded.mask, get_orientation(file)))


def has_same_aspect_ratio(mask_shape: tuple[int, ...], image_shape: tuple[int, ...]) -> bool:
    """Return whether one shape could result from resizing the other, with each dimension rounded either way."""
    (small_height, small_width), (large_height, large_width) = sorted([mask_shape[:2], image_shape[:2]])
    return abs(small_height * large_width - small_width * large_height) < max(large_height, large_width)


def resize_mask(mask: Mask, shape: tuple[int, ...]) -> Mask:
    if mask.shape == shape[:2]:
        return mask
    return np.asarray(cv2.resize(mask.view(np.uint8), (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT) > 0)
