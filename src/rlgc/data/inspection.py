"""Validating each image against its mask, and a data set as a whole."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from rlgc.data.binarization import Polarity, describe_labels, is_ignore_index, looks_inverted
from rlgc.data.dataset import ImageRecord, get_output_name
from rlgc.data.directories import has_authentic_name
from rlgc.data.images import apply_orientation, is_array_file, read_image, read_tags
from rlgc.data.masks import DecodedMask, StoredLabel, has_same_aspect_ratio, read_mask, resize_mask
from rlgc.data.pairs import Pair
from rlgc.data.sample import Mask, Pixels, Sample, hash_pixels
from rlgc.errors import RlgcError

Orientation = Literal["shown", "stored"]
MIN_IMAGE_SIZE = 16
MIN_WHITE_MASK_RATIO = 3
"""If 0/255 masks outnumber 0/1 masks by this factor, 255 marks forged pixels and is not an ignore index."""


@dataclass(frozen=True)
class Inspection:
    """The outcome for one image: a record, an error, or the reason for skipping it."""

    record: ImageRecord | None = None
    error: str | None = None
    skip_reason: str | None = None
    resize_notice: str | None = None
    stored_label: StoredLabel | None = None


def _is_drawn_on_stored_pixels(
    pair: Pair, image: Pixels, mask: Mask, exif_orientation: int, mask_orientation: Orientation | None
) -> bool:
    """Some tools draw a mask on the displayed image, and others ignore its EXIF orientation."""
    if exif_orientation == 1 or pair.mask is None:
        return False
    if not is_array_file(pair.mask) and read_tags(pair.mask).orientation != 1:
        return False
    oriented_mask = apply_orientation(mask, exif_orientation)
    fits_shown, fits_stored = (has_same_aspect_ratio(option.shape, image.shape) for option in (mask, oriented_mask))
    if mask.shape != oriented_mask.shape and image.shape[:2] in (mask.shape, oriented_mask.shape):
        return bool(oriented_mask.shape == image.shape[:2])
    if not (fits_shown and fits_stored):
        return fits_stored
    if mask_orientation is None and not np.array_equal(oriented_mask, mask):
        raise RlgcError(
            f"{pair.image} has EXIF orientation {exif_orientation}, and {pair.mask} fits it with or without that "
            "rotation. Pass --mask-orientation shown if the masks were drawn on the displayed images, or "
            "--mask-orientation stored if on the stored pixels."
        )
    return mask_orientation == "stored"


def _inspect_pixels(
    name: str, origin: Pair | Sample, image: Pixels, decoded: DecodedMask, check_polarity: bool
) -> Inspection:
    is_file = isinstance(origin, Pair)
    image_name, mask_name = (origin.image, origin.mask) if isinstance(origin, Pair) else (name, name)
    height, width = image.shape[:2]
    sizes = f"the mask is {decoded.mask.shape[1]}×{decoded.mask.shape[0]}, but {image_name} is {width}×{height}"
    if min(height, width) < MIN_IMAGE_SIZE:
        raise RlgcError(f"{image_name}: an image must be at least {MIN_IMAGE_SIZE} pixels high and wide. Remove it.")
    if not has_same_aspect_ratio(decoded.mask.shape, image.shape):
        raise RlgcError(f"{mask_name}: {sizes}. Use a mask with the image's size or aspect ratio.")
    mask = resize_mask(decoded.mask, image.shape)
    is_forged = bool(mask.any())
    if decoded.unmatched:
        return Inspection(skip_reason=f"{image_name}: its mask marks a region, but no pixel matches --forged")
    if decoded.mask.any() and not is_forged:
        return Inspection(skip_reason=f"{image_name}: its forged region is smaller than one pixel")
    if isinstance(origin, Sample):
        origin = replace(origin, mask=mask)
    elif origin.labeled_forged and not is_forged:
        return Inspection(skip_reason=f"{image_name}: labeled as forged, but has no mask or an empty one")
    elif origin.labeled_forged is False and is_forged:
        raise RlgcError(
            f"{image_name}: labeled as authentic, but {mask_name} marks forged pixels. Use the label 0 for authentic "
            "and 1 for forged images, or remove the label column."
        )
    is_inverted = is_file and check_polarity and not decoded.polarity_certain and looks_inverted(mask)
    return Inspection(
        ImageRecord(name, origin, (height, width), is_forged, hash_pixels(image), hash_pixels(mask), is_inverted),
        resize_notice=None if mask is decoded.mask else f"{mask_name}: {sizes}",
        stored_label=decoded.stored_label,
    )


def inspect_sample(sample: Sample, decoded: DecodedMask) -> Inspection:
    """Validate an in-memory sample."""
    try:
        return _inspect_pixels(sample.name, sample, sample.image, decoded, check_polarity=False)
    except RlgcError as error:
        return Inspection(error=str(error))


def inspect_pair(name: str, pair: Pair, forged: Polarity | None, mask_orientation: Orientation | None) -> Inspection:
    """Read and validate an image file and its mask file. An option that is None is inferred from the data."""
    try:
        image, tags = read_image(pair.image), read_tags(pair.image)
        decoded = read_mask(pair.mask, forged or "white") if pair.mask else DecodedMask(np.zeros(image.shape[:2], bool))
        pair = replace(pair, source=pair.source or tags.source, inpainter=pair.inpainter or tags.inpainter)
        if _is_drawn_on_stored_pixels(pair, image, decoded.mask, tags.orientation, mask_orientation):
            pair = replace(pair, undo_orientation=tags.orientation)
            image = apply_orientation(image, tags.orientation, inverse=True)
        # A mask from `rlgc forge` may cover much of the border, but never more than half of the image.
        is_synthesized = tags.inpainter and np.count_nonzero(decoded.mask) <= decoded.mask.size / 2
        return _inspect_pixels(name, pair, image, decoded, check_polarity=not (forged or is_synthesized))
    except RlgcError as error:
        return Inspection(error=str(error))


def find_name_errors(names: Sequence[str]) -> Iterator[str]:
    """Yield an error for each name that would escape the run directory or collide with another in it."""
    names_by_key: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFC", str(get_output_name(name))).casefold()
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            yield f"{name}: a name must be a relative path without '..'."
        elif key in names_by_key:
            yield f"{name}: would be saved under the same name as {names_by_key[key]}. Rename or remove one."
        names_by_key[key] = name


def find_polarity_errors(records: Sequence[ImageRecord]) -> Iterator[str]:
    """A few large masks are normal. If half of the masks are large, the data set may mark forgeries in black."""
    masks = [record.origin.mask for record in records if record.looks_inverted]
    if masks and 2 * len(masks) >= sum(record.forged for record in records):
        yield from (f"{mask}: white covers so much that the mask may be inverted." for mask in masks)
        yield "If black marks the forgery in all masks, pass --forged black; if white does, --forged white."


def _find_known_forgeries(candidates: Sequence[ImageRecord], records: Sequence[ImageRecord], root: Path) -> set[str]:
    """Return the names of the 0/255 `candidates` that a list labels as forged, or that fill a mask directory."""
    pairs = {record.name: record.origin for record in records if isinstance(record.origin, Pair)}
    directories = {name: pair.mask.parent for name, pair in pairs.items() if pair.mask}
    names = [record.name for record in candidates if record.name in directories]
    mask_counts = Counter(directories.values())
    candidate_counts = Counter(directories[name] for name in names if not has_authentic_name(pairs[name].image, root))
    uniform_directories = {path for path, count in candidate_counts.items() if 1 < count == mask_counts[path]}
    return {name for name in names if pairs[name].labeled_forged or directories[name] in uniform_directories}


def find_ignore_index_errors(inspections: Sequence[Inspection], root: Path) -> Iterator[str]:
    """In a data set of 0/1 masks, a 0/255 mask may consist of ignored pixels instead of forged ones."""
    records = [result.record for result in inspections if result.record]
    masks_by_type: defaultdict[str, list[tuple[float, ImageRecord]]] = defaultdict(list)
    for result in inspections:
        if result.record and result.stored_label:
            masks_by_type[result.stored_label.data_type].append((result.stored_label.value, result.record))
    for masks in masks_by_type.values():
        label = min(value for value, _ in masks)
        candidates = [(value, record) for value, record in masks if is_ignore_index(value, label)]
        if not 0 < len(candidates) < MIN_WHITE_MASK_RATIO * sum(value == label for value, _ in masks):
            continue
        known_forgeries = _find_known_forgeries([record for _, record in candidates], records, root)
        for value, record in candidates:
            if record.name not in known_forgeries:
                yield (
                    f"{record.origin.mask if isinstance(record.origin, Pair) else record.name}: {value:g} may be an "
                    f"ignore index, since the data set's masks have {describe_labels([0, label, value])}"
                )


def remove_duplicates(records: Sequence[ImageRecord]) -> tuple[list[ImageRecord], list[str]]:
    """Return the distinct records, and a notice for each duplicate. Duplicates would narrow confidence intervals."""
    distinct: dict[tuple[str, str], ImageRecord] = {}
    notices = []
    for record in records:
        first = distinct.setdefault((record.image_digest, record.mask_digest), record)
        if first is not record:
            notices.append(f"{record.name}: a copy of {first.name}, with the same mask")
    return list(distinct.values()), notices
