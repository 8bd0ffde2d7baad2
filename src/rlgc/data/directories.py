"""Pairing images with masks by file and directory names. An ambiguous pairing is an error, never a guess."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from rlgc.data.images import is_data_file, is_image, list_files
from rlgc.data.pairs import Pair, Pairing
from rlgc.data.patterns import suggest_pattern
from rlgc.files import count_common_parts, make_absolute

MASK_SUFFIX = re.compile(r"[ _.-](mask|gt)$")
MASK_DIRECTORY = re.compile(r"(?P<prefix>.*[ _-])?(masks?|gts?|ground[ _-]?truths?)")
DEFACTO_MASK_DIRECTORY = "probe_mask"
"""DEFACTO has several mask directories. This one marks the forgery."""
AUTHENTIC_SUFFIX = re.compile(r"[ _.-]orig(inal)?(_512|_1024)?$")
AUTHENTIC_DIRECTORY = re.compile(r"au|real|authentic|pristine|untouched|orig(inals?)?")
VARIANT_SUFFIX = re.compile(r"_\d+$")
TGIF_MASKS = ((re.compile(r"(.+\.png_ps)_\d+"), r"\1_mask"), (re.compile(r"(.+)\.png_\w+-(\d+)_\d+"), r"\1_\2"))
"""Image and mask names in TGIF. Photoshop dilated its input mask, and a regenerated crop has a mask of its own size."""
AMBIGUITY_ADVICE = "Rename the files, or pair them with --pair or in a CSV or JSON list."

FileKey = tuple[Path, str]
"""A directory and a normalized stem."""


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _get_key(file: Path) -> FileKey:
    return file.parent, _normalize_name(file.stem)


def _get_image_key(mask: Path) -> FileKey:
    """Return the key of the image that `mask` belongs to if both are in one directory."""
    return mask.parent, MASK_SUFFIX.sub("", _normalize_name(mask.stem))


def _has_mask_suffix(file: Path) -> bool:
    return bool(MASK_SUFFIX.search(_normalize_name(file.stem)))


def _match_mask_directory(directory: Path) -> re.Match[str] | None:
    return MASK_DIRECTORY.fullmatch(_normalize_name(directory.name))


def _list_data_files(directory: Path, recursive: bool = True) -> list[Path]:
    return [file for file in list_files(directory, recursive) if is_data_file(file)]


@lru_cache(1024)
def _get_names_below(directory: Path, root: Path) -> frozenset[str]:
    directory, root = make_absolute(directory), make_absolute(root)
    return frozenset(map(_normalize_name, directory.parts[count_common_parts([directory, root]) :]))


def _get_directory_names(file: Path, root: Path) -> frozenset[str]:
    """Return the names of the directories that `file` does not share with `root`, which may be on another drive."""
    return _get_names_below(file.parent.absolute(), root.absolute())


def _is_in_authentic_directory(image: Path, root: Path) -> bool:
    return any(AUTHENTIC_DIRECTORY.fullmatch(name) for name in _get_directory_names(image, root))


def has_authentic_name(image: Path, root: Path) -> bool:
    return _is_in_authentic_directory(image, root) or bool(AUTHENTIC_SUFFIX.search(_normalize_name(image.stem)))


def _find_files_in_mask_directories(files: Sequence[Path], root: Path) -> set[Path]:
    """A directory such as `center_mask` is not a mask directory if it contains both images and their masks."""
    keys = set(map(_get_key, files))
    mask_ancestors: dict[Path, list[Path]] = {}
    for directory in {file.parent for file in files}:
        ancestors = [directory, *directory.parents][: len(directory.relative_to(root).parts)]
        mask_ancestors[directory] = list(filter(_match_mask_directory, ancestors))
    data_directories: set[Path] = set()
    for file in files:
        ancestors = mask_ancestors[file.parent]
        is_beside_image = ancestors and _has_mask_suffix(file) and _get_image_key(file) in keys
        data_directories.update(ancestors if is_beside_image else filter(_has_prefix, ancestors[1:]))
    return {file for file in files if not data_directories.issuperset(mask_ancestors[file.parent])}


def _has_prefix(directory: Path) -> bool:
    match = _match_mask_directory(directory)
    return bool(match and match["prefix"])


class MaskIndex:
    """Looks up the candidate masks of an image by its name."""

    def __init__(self, root: Path, sibling_masks: Sequence[Path], separate_masks: Sequence[Path]) -> None:
        """`sibling_masks` apply only to images in their own directory; `separate_masks` are in mask directories."""
        self.root = root
        self.masks = [*sibling_masks, *separate_masks]
        self.siblings: dict[FileKey, list[Path]] = defaultdict(list)
        self.separate: dict[str, list[Path]] = defaultdict(list)
        for mask in sibling_masks:
            self.siblings[_get_image_key(mask)].append(mask)
        for mask in separate_masks:
            for stem in {_get_key(mask)[1], _get_image_key(mask)[1]}:
                self.separate[stem].append(mask)

    def find_masks(self, image: Path) -> list[Path]:
        """Return the masks that have the name of `image`."""
        key = _get_key(image)
        return self.siblings.get(key) or self._find_nearest_masks(image, key[1])

    def find_shared_masks(self, image: Path) -> list[Path]:
        """Return the masks of a variant: `<id>_<k>` of `<id>_mask`, or a name that starts with a mask's file name."""
        stem = _normalize_name(image.stem)
        for image_pattern, mask_template in TGIF_MASKS:
            if match := image_pattern.fullmatch(stem):
                return self._find_nearest_masks(image, match.expand(mask_template))
        for extension in reversed(list(re.finditer(r"\.png_", stem))):
            if masks := self._find_nearest_masks(image, stem[: extension.start()]):
                return masks
        return list(filter(_has_mask_suffix, self._find_nearest_masks(image, VARIANT_SUFFIX.sub("", stem))))

    def _find_nearest_masks(self, image: Path, stem: str) -> list[Path]:
        """Of the separate masks named `stem`, return those with the most directory names in common with `image`."""
        masks = self.separate.get(stem, [])
        if len(masks) < 2:
            return masks
        image_names = _get_directory_names(image, self.root)
        mask_names = [_get_directory_names(mask, self.root) for mask in masks]
        ranks = [(len(image_names & names), DEFACTO_MASK_DIRECTORY in names) for names in mask_names]
        best_rank = max(ranks)
        return [mask for mask, rank in zip(masks, ranks, strict=True) if rank == best_rank]


def _find_mask_conflicts(pairs: Sequence[Pair], root: Path) -> Iterator[str]:
    """Yield an error for each mask that is paired with several unrelated images of the same name."""
    images_by_mask: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for pair in pairs:
        if pair.mask:
            images_by_mask[pair.mask, _normalize_name(pair.image.stem)].append(pair.image)
    for (mask, _), images in images_by_mask.items():
        if len(images) > 1:
            mask_names = _get_directory_names(mask, root)
            common_counts = {len(mask_names & _get_directory_names(image, root)) for image in images}
            # Directories that differ only in a number, like Forged_JPEG90 and Forged_JPEG75, hold the same forgeries.
            prefixes = {re.sub(r"\d+$", "", str(image.parent)) for image in images}
            if len(common_counts) > 1 or len(prefixes) > 1 or len({image.parent for image in images}) < len(images):
                yield f"{mask}: matches {' and '.join(map(str, images))}. {AMBIGUITY_ADVICE}"


def _find_own_masks(image: Path, index: MaskIndex) -> list[Path]:
    """An image in a directory of authentic images does not get the mask of a forgery with the same name."""
    masks = index.find_masks(image)
    is_sibling = _get_key(image) in index.siblings
    if not is_sibling and _is_in_authentic_directory(image, index.root):
        return [mask for mask in masks if mask.parent == image.parent]
    return masks


def _pair_images(images: Sequence[Path], index: MaskIndex, optional_masks: Container[Path] = ()) -> Pairing:
    pairing, unpaired = Pairing(index.root), []
    own_masks = {image: _find_own_masks(image, index) for image in images}
    assigned = {mask for masks in own_masks.values() for mask in masks}
    for image, masks in own_masks.items():
        if not masks and has_authentic_name(image, index.root):
            pairing.pairs.append(Pair(image, None))
            continue
        masks = masks or [mask for mask in index.find_shared_masks(image) if mask not in assigned]
        masks = list(filter(is_image, masks)) or masks  # A NumPy file is often a second copy of a mask.
        if len(masks) > 1:
            pairing.errors.append(f"{image}: several masks match: {', '.join(map(str, masks))}. {AMBIGUITY_ADVICE}")
        elif masks or image in optional_masks:
            pairing.pairs.append(Pair(image, masks[0] if masks else None))
        else:
            unpaired.append(image)
    if unpaired:
        pairing.errors += [f"{image}: no mask." for image in unpaired]
        pairing.errors.append(
            f"Add a mask such as {unpaired[0].stem}_mask.png next to each image, move authentic images to a directory "
            "named 'real', write a CSV or JSON list, or pass a directory and a pattern such as "
            + suggest_pattern(unpaired[0], index.masks, index.root)
        )
    pairing.errors += _find_mask_conflicts(pairing.pairs, index.root)
    return pairing


def _separate_masks(files: Sequence[Path], root: Path, masks_directory: Path | None) -> tuple[list[Path], MaskIndex]:
    """Return the `files` that are not masks, and an index of the masks."""
    if masks_directory and masks_directory.resolve() != root.resolve():
        separate = _list_data_files(masks_directory)
        resolved = {mask.resolve() for mask in separate}
        return [file for file in files if file.resolve() not in resolved], MaskIndex(root, [], separate)
    in_mask_directories = _find_files_in_mask_directories(files, root)
    separate = [file for file in files if file in in_mask_directories]
    remaining = [file for file in files if file not in in_mask_directories]
    suffixed = list(filter(_has_mask_suffix, remaining))
    # `X_mask` is itself an image if it has a mask and there is no image `X`.
    index, keys = MaskIndex(root, suffixed, separate), set(map(_get_key, remaining))
    siblings = [file for file in suffixed if _get_image_key(file) in keys or not index.find_masks(file)]
    sibling_set = set(siblings)
    return [file for file in remaining if file not in sibling_set], MaskIndex(root, siblings, separate)


def pair_directory(files: Sequence[Path], directory: Path, masks_directory: Path | None) -> Pairing:
    others, index = _separate_masks(files, directory, masks_directory)
    images = list(filter(is_image, others))
    pairing = _pair_images(images, index)
    image_keys = set(map(_get_key, images))
    orphans = (mask for key, masks in index.siblings.items() if key not in image_keys for mask in masks)
    pairing.errors += [
        f"{mask}: a mask without an image. Add it, or remove the mask." for mask in orphans if is_image(mask)
    ]
    return pairing


def pair_listed_images(
    images: Sequence[Path], root: Path, masks_directory: Path | None, optional_masks: Container[Path] = ()
) -> Pairing:
    """Pair `images` with masks in their own directory or in a mask directory next to it.

    It is no error if an image in `optional_masks` has no mask.
    """
    if masks_directory:
        return _pair_images(images, MaskIndex(root, [], _list_data_files(masks_directory)), optional_masks)
    directories = sorted(filter(Path.is_dir, {image.parent for image in images}))
    files = [file for directory in directories for file in _list_data_files(directory, recursive=False)]
    parents = {directory.absolute().parent for directory in directories}
    neighbors = sorted(path for parent in parents for path in parent.iterdir() if _match_mask_directory(path))
    separate = [file for neighbor in neighbors if neighbor.is_dir() for file in _list_data_files(neighbor)]
    return _pair_images(images, MaskIndex(root, list(filter(_has_mask_suffix, files)), separate), optional_masks)
