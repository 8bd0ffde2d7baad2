"""`rlgc.forge`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rlgc.arguments import require_integer, validate_keywords
from rlgc.data.images import is_image, list_files
from rlgc.data.synthesis.classical import CLASSICAL
from rlgc.data.synthesis.inpainters import DEFAULT_INPAINTERS, MIN_PHOTO_SIZE, forge_image, load_inpainter
from rlgc.data.synthesis.job import plan_forgeries, prepare_output_directory, write_forgeries
from rlgc.errors import RlgcError, format_list
from rlgc.files import StrPath, lock_output
from rlgc.progress import Progress, ignore_progress, logger


def _list_photos(path: Path, output_directory: Path) -> list[Path]:
    all_files = list_files(path) if path.is_dir() else [path]
    files = [file for file in all_files if not file.resolve().is_relative_to(output_directory.resolve())]
    photos = [file for file in files if is_image(file) and file.is_file()]
    if not photos:
        raise RlgcError(f"{path} contains no photos outside --out. Pass a directory of PNG, JPEG or other image files.")
    if skipped := [str(file) for file in files if not is_image(file)]:
        logger.warning(format_list("Skipped, as not an image format that rlgc reads:", skipped))
    return photos


@validate_keywords
def forge(
    photos: StrPath,
    out: StrPath,
    *,
    count: int | None = None,
    inpainters: str | Sequence[str] = (),
    seed: int = 0,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> list[Path]:
    """Write forgeries with their masks, and return the images' paths. Repeating the call writes any missing file.

    Args:
        photos: A directory of authentic photos, or one photo.
        out: The output directory.
        count: The number of forgeries. By default, one per photo.
        inpainters: `telea`, `ns`, `biharmonic` (the default three), `fsr`, `patchmatch`, `latent`,
            `diffusers:MODEL` or `file.py:name`. They are assigned round-robin.
        seed: The same seed gives the same masks.
        device: Where models run: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        progress: Called with the stage name, the completed units and the total units.
    """
    require_integer(count=(count, 1), seed=(seed, 0))
    output_directory = Path(out)
    photo_paths = _list_photos(Path(photos), output_directory)

    # Fail on an unknown name or a missing dependency before anything is written.
    specs = [inpainters] if isinstance(inpainters, str) else inpainters or DEFAULT_INPAINTERS
    loaded = {spec: load_inpainter(spec, device) for spec in dict.fromkeys(specs)}
    for spec in loaded.keys() & CLASSICAL:
        forge_image(np.zeros((MIN_PHOTO_SIZE, MIN_PHOTO_SIZE, 3), np.uint8), spec)

    forgeries = plan_forgeries(photo_paths, specs, count or len(photo_paths), output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    with lock_output(output_directory):
        prepare_output_directory(output_directory, photo_paths, forgeries, seed)
        write_forgeries(forgeries, loaded, seed, progress)
    return [forgery.image_path for forgery in forgeries]
