"""Loading a validated data set from a directory, a list file or arrays. Every unused file is reported."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, get_args

from rlgc.arguments import require_known, validate_keywords
from rlgc.data import inspection
from rlgc.data.arrays import convert_samples
from rlgc.data.binarization import Polarity, parse_forged
from rlgc.data.dataset import Dataset
from rlgc.data.directories import has_authentic_name, pair_directory, pair_listed_images
from rlgc.data.images import is_data_file, is_image, list_files, open_image
from rlgc.data.inspection import Inspection, Orientation
from rlgc.data.lists import LIST_SUFFIXES, pair_list
from rlgc.data.pairs import Pair, Pairing
from rlgc.data.parallel import map_in_threads
from rlgc.data.patterns import pair_by_patterns
from rlgc.errors import RlgcError, format_list
from rlgc.files import StrPath, count_common_parts, make_absolute
from rlgc.progress import Progress, ignore_progress, logger

SIZE_SAMPLE_COUNT = 16
"""The number of image headers from which the memory per decoding thread is estimated."""


class MapStyleDataset(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


Data = StrPath | Dataset | Iterable[Any] | MapStyleDataset


def _get_used_files(pairing: Pairing) -> set[Path]:
    return {file for pair in pairing.pairs for file in (pair.image, pair.mask) if file}


def _find_unused_files(files: Iterable[Path], pairing: Pairing) -> list[Path]:
    used = _get_used_files(pairing)
    candidates = [file for file in dict.fromkeys(files) if file not in used]
    # A list file or a pattern may spell a path differently.
    used_absolute = set(map(make_absolute, used)) if candidates else set()
    return [file for file in candidates if make_absolute(file) not in used_absolute]


def _pair_directory(directory: Path, masks: Path | None, patterns: Sequence[str]) -> Pairing:
    files = list_files(directory)
    if patterns:
        images = [file for file in files if is_image(file)]
        pairing, reason = pair_by_patterns(images, directory, patterns, masks or directory), "matches no --pair"
        unused = _find_unused_files(images, pairing)
        pairing.pairs += [Pair(image, None) for image in unused if has_authentic_name(image, directory)]
    else:
        pairing = pair_directory([file for file in files if is_data_file(file)], directory, masks)
        reason = "treated as a mask, but no image uses it"
        if pairing.errors and (table := directory / "table.csv").is_file():
            pairing, reason = pair_list(table, masks), "not in table.csv"
            files.remove(table)
    for file in _find_unused_files([*files, *(list_files(masks) if masks else ())], pairing):
        pairing.skipped.append(f"{file}: {reason if is_image(file) else 'not an image format that rlgc reads'}")
    return pairing


def _pair_files(path: Path, masks: Path | None, patterns: Sequence[str]) -> Pairing:
    is_list = path.suffix.lower() in LIST_SUFFIXES
    if not path.exists():
        raise RlgcError(
            f"{path}: no such file or directory. Pass a directory of images and masks, a list file, or one image."
        )
    if masks and not masks.is_dir() and (path.is_dir() or is_list):
        raise RlgcError(f"--masks {masks} is not a directory.")
    if path.is_dir():
        return _pair_directory(path, masks, patterns)
    if patterns:
        raise RlgcError(f"--pair needs a directory, but {path} is a file.")
    if is_list:
        return pair_list(path, masks)
    if masks and not masks.is_dir():
        return Pairing(path.parent, [Pair(path, masks)])
    return pair_listed_images([path], path.parent, masks)


def _name_pairs(pairing: Pairing) -> list[tuple[str, Pair]]:
    """Name images relative to the root or, if a list points outside the root, to their common directory."""
    images, root_parts = [make_absolute(pair.image) for pair in pairing.pairs], make_absolute(pairing.root).parts
    prefix_length = len(root_parts)
    if any(image.parts[:prefix_length] != root_parts for image in images):
        # Images on several drives have no common directory. Their names then start below the drive.
        prefix_length = max(1, count_common_parts(image.parent for image in images))
    names = [os.fsencode("/".join(image.parts[prefix_length:])).decode(errors="replace") for image in images]
    return sorted(zip(names, pairing.pairs, strict=True), key=lambda named: named[0])


def _estimate_max_pixels(pairs: Sequence[Pair]) -> int:
    pixel_counts = [1]
    for pair in pairs[:: len(pairs) // SIZE_SAMPLE_COUNT + 1]:
        with suppress(RlgcError), open_image(pair.image) as file:  # The inspection reports unreadable files.
            pixel_counts.append(file.width * file.height)
    return max(pixel_counts)


def _build_dataset(
    label: str, pairing: Pairing, names: Sequence[str], inspections: Sequence[Inspection], forged: Polarity
) -> Dataset:
    """Raise one error that lists every defect, or else log what was loaded, resized and skipped."""
    records, duplicates = inspection.remove_duplicates([result.record for result in inspections if result.record])
    errors = [
        *pairing.errors,
        *inspection.find_name_errors(names),
        *(result.error for result in inspections if result.error),
        *inspection.find_ignore_index_errors(inspections, pairing.root),
        *inspection.find_polarity_errors(records),
    ]
    if errors:
        raise RlgcError(format_list(f"{label} cannot be loaded:", errors))
    skipped = (*pairing.skipped, *(result.skip_reason for result in inspections if result.skip_reason), *duplicates)
    forgery_count = sum(record.forged for record in records)
    if not forgery_count:
        heading = f"{label} contains no forgery. Expected images with masks, such as X.png and X_mask.png."
        raise RlgcError(format_list(heading, skipped))
    if file_count := len(_get_used_files(pairing)):
        logger.info(
            f"{label}: {file_count} image and mask files give {forgery_count} forged and "
            f"{len(records) - forgery_count} authentic images; {len(skipped)} skipped."
        )
    if notices := [result.resize_notice for result in inspections if result.resize_notice]:
        logger.warning(format_list(f"{label}: {len(notices)} mask(s) are resized to the size of their image:", notices))
    if skipped:
        logger.warning(format_list(f"Skipped in {label}:", skipped))
    return Dataset(records, label, forged, left_out=skipped)


@validate_keywords
def load_data(
    data: Data,
    *,
    masks: StrPath | None = None,
    forged: Polarity | None = None,
    pair: str | Sequence[str] = (),
    mask_orientation: Orientation | None = None,
    progress: Progress = ignore_progress,
) -> Dataset:
    """Pair and validate every file. One error lists everything that is invalid or ambiguous.

    Args:
        data: A directory, a list file or one image; or `(image, mask)` pairs of arrays, tensors or Pillow images, as a
            list, a PyTorch `Dataset` or `DataLoader`, or two batched tensors. An authentic image's mask is None or
            empty.
        masks: A separate directory of masks, or the mask of a single image.
        forged: The mask pixels that are forged: `white`, `black`, `opaque`, `transparent`, a label such as `1`, a
            threshold such as `>0`, or a color such as `red`. By default white, unless the masks are ambiguous.
        pair: Patterns such as `img/{id}.png=mask/mask_{id}.png`, for a directory with a custom layout.
        mask_orientation: Whether masks were drawn on the images as `shown` after EXIF rotation, or as `stored`.
        progress: Called with the stage name, the completed units and the total units.
    """
    if isinstance(data, Dataset):
        return data
    forged = None if forged is None else parse_forged(forged)
    require_known("--mask-orientation", filter(None, [mask_orientation]), get_args(Orientation))
    if not isinstance(data, str | os.PathLike):
        samples = list(convert_samples(data, forged or "white"))
        inspections = [inspection.inspect_sample(sample, decoded) for sample, decoded in samples]
        names = [sample.name for sample, _ in samples]
        return _build_dataset("arrays", Pairing(Path()), names, inspections, forged or "white")

    pairing = _pair_files(Path(data), Path(masks) if masks else None, [pair] if isinstance(pair, str) else pair)
    named_pairs = _name_pairs(pairing)
    inspections = []
    for result in map_in_threads(
        lambda named: inspection.inspect_pair(*named, forged, mask_orientation),
        named_pairs,
        _estimate_max_pixels(pairing.pairs),
    ):
        inspections.append(result)
        progress("Reading the data", len(inspections), len(named_pairs))
    dataset = _build_dataset(str(data), pairing, [name for name, _ in named_pairs], inspections, forged or "white")
    directories = tuple(Path(path).resolve() for path in (data, masks) if path and Path(path).is_dir())
    return replace(dataset, directories=directories)
