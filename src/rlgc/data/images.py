"""Listing, reading and writing image files. All functions are thread-safe."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin

from rlgc.data.sample import Pixels
from rlgc.errors import RlgcError
from rlgc.files import write_atomically

FORMATS = ["PNG", "JPEG", "TIFF", "WEBP", "BMP", "AVIF", "GIF", "PPM", "JPEG2000"]
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp"),
    *(".avif", ".gif", ".ppm", ".pgm", ".pbm", ".jp2"),
}
ARRAY_SUFFIXES = {".npy", ".npz"}
"""Accepted for masks only."""
MAX_PIXELS = 120_000_000
SYSTEM_FILE_NAMES = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
ORIENTATIONS = {2: (0, (1,)), 3: (0, (0, 1)), 4: (0, (0,)), 5: (1, ()), 6: (1, (1,)), 7: (1, (0, 1)), 8: (1, (0,))}
"""For each EXIF orientation: whether to transpose, and the axes to flip afterwards."""
SOURCE_KEY, INPAINTER_KEY = "Source photo", "Inpainter"
"""The keys of the PNG text chunks that `rlgc forge` writes."""
PNG_HEADER_LENGTH = 33
"""The signature and the IHDR chunk, in bytes."""


@dataclass(frozen=True)
class Tags:
    """The metadata of an image file."""

    orientation: int = 1
    source: str | None = None
    inpainter: str | None = None


def list_files(directory: Path, recursive: bool = True) -> list[Path]:
    """Return the files in `directory` in sorted order, without hidden files and operating-system metadata."""
    files = []
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name.lower() in SYSTEM_FILE_NAMES:
            continue
        if not path.is_dir():
            files.append(path)
        elif recursive and not directory.resolve().is_relative_to(path.resolve()):  # Skip symlinks to an ancestor.
            files += list_files(path)
    return files


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def is_data_file(path: Path) -> bool:
    """Return whether `path` has the suffix of an image or a mask."""
    return is_image(path) or is_array_file(path)


def list_image_files(directory: Path) -> list[Path]:
    return [path for path in list_files(directory) if is_image(path)]


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` lazily. An oversized image is rejected from its header, before it is decoded."""
    too_large = f"{path}: more than {MAX_PIXELS // 10**6} megapixels. Crop it."
    try:
        with Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise RlgcError(too_large)
            yield file
    except Image.DecompressionBombError as error:
        raise RlgcError(too_large) from error
    except FileNotFoundError as error:
        raise RlgcError(f"{path}: no such file. Correct the path.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise RlgcError(f"{path}: not a readable image ({error}). Replace or remove it.") from error


def get_orientation(file: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied. Pillow applies and drops it when it decodes a TIFF."""
    if file.format == "PNG" and "exif" not in file.info:  # getexif() would decode the whole file.
        return 1
    orientation = file.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in ORIENTATIONS else 1


def apply_orientation(array: NDArray[Any], orientation: int, inverse: bool = False) -> NDArray[Any]:
    """Convert stored pixels to displayed pixels or, with `inverse`, displayed pixels to stored pixels."""
    if orientation not in ORIENTATIONS:
        return array
    swapped_axis, flipped_axes = ORIENTATIONS[orientation]
    if inverse:
        return np.ascontiguousarray(np.flip(array, flipped_axes).swapaxes(0, swapped_axis))
    return np.ascontiguousarray(np.flip(array.swapaxes(0, swapped_axis), flipped_axes))


def read_tags(path: Path) -> Tags:
    with open_image(path) as file:
        return Tags(get_orientation(file), file.info.get(SOURCE_KEY), file.info.get(INPAINTER_KEY))


def convert_to_rgb(image: Image.Image, name: str | Path) -> Pixels:
    """Return 8-bit RGB pixels. A 16-bit image gives its upper 8 bits, unless it uses only the lower 8."""
    if image.mode == "F":
        raise RlgcError(f"{name}: floating-point pixels have no fixed range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow would clip these values instead of scaling them.
        values = np.asarray(image)
        if values.min() < 0 or values.max() >= 2**16:
            raise RlgcError(f"{name}: 32-bit values have no fixed range. Save it with 8 or 16 bits.")
        is_16_bit = bool(values.max() > 255)
        pixels = np.repeat((values >> 8 if is_16_bit else values).astype(np.uint8)[..., None], 3, axis=2)
    else:
        is_16_bit = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
        pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    if is_16_bit and pixels.max() < 64:
        raise RlgcError(
            f"{name}: its bit depth is ambiguous: it is stored with 16 bits or more, but uses at most "
            f"{8 + int(pixels.max()).bit_length()}. Save it with 8 bits, or scale it to the full 16-bit range."
        )
    return pixels


def read_image(path: Path) -> Pixels:
    """Return the pixels as displayed, with the EXIF orientation applied."""
    with open_image(path) as file:
        pixels = convert_to_rgb(file, path)
        return apply_orientation(pixels, get_orientation(file))


def write_png(path: Path, pixels: Pixels, text: Mapping[str, str] | None = None) -> None:
    """Write an RGB or grayscale PNG, with `text` as text chunks.

    OpenCV's default, one fixed row filter and run-length coding, is faster than any setting of Pillow's encoder.
    """
    _, encoded = cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels)
    metadata = PngImagePlugin.PngInfo()
    for key, value in (text or {}).items():
        metadata.add_text(key, value)
    text_chunks = io.BytesIO()
    for chunk_type, chunk_data, _after_pixels in metadata.chunks:
        PngImagePlugin.putchunk(text_chunks, chunk_type, chunk_data)
    content = encoded.data
    write_atomically(path, b"".join([content[:PNG_HEADER_LENGTH], text_chunks.getvalue(), content[PNG_HEADER_LENGTH:]]))
