"""Pairing images with masks by a pattern such as 'img/{id}.png=mask/mask_{id}.png'."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path

from rlgc.data.pairs import Pair, Pairing
from rlgc.errors import RlgcError

FIELD = re.compile(r"\{(\w+)\}")
EXAMPLE = "--pair 'img/{id}.png=mask/mask_{id}.png'"
MAX_COMPARED_MASKS = 2000


def _compile_template(template: str) -> re.Pattern[str]:
    """A field or a `*` matches within one path component. A repeated field must match the same text."""
    parts, seen_fields = [], set()
    for index, part in enumerate(FIELD.split(template)):
        if index % 2 == 0:
            parts.append(re.escape(part).replace(r"\*", "[^/]*"))
        else:
            parts.append(f"(?P=_{part})" if part in seen_fields else f"(?P<_{part}>[^/]+)")
            seen_fields.add(part)
    return re.compile("".join(parts))


def _fill_template(template: str, match: re.Match[str]) -> str:
    return FIELD.sub(lambda field: match[f"_{field[1]}"], template)


def _parse_pattern(pattern: str) -> tuple[str, str]:
    """Return the image template and the mask template."""
    image, separator, mask = (part.strip().removeprefix("./") for part in pattern.replace("\\", "/").partition("="))
    if not separator or not image or "*" in mask or not set(FIELD.findall(mask)) <= set(FIELD.findall(image)):
        raise RlgcError(f"--pair {pattern} must be IMAGE=MASK, with every field of MASK also in IMAGE: {EXAMPLE}")
    return image, mask


def pair_by_patterns(files: Sequence[Path], root: Path, patterns: Sequence[str], masks_root: Path) -> Pairing:
    """The first pattern that matches an image applies. An empty mask template marks authentic images."""
    pairing = Pairing(root)
    names = {file: file.relative_to(root).as_posix() for file in files}
    masks: dict[Path, Path | None] = {}
    for pattern in patterns:
        image_template, mask_template = _parse_pattern(pattern)
        regex = _compile_template(image_template)
        matches = {file: match for file, name in names.items() if (match := regex.fullmatch(name))}
        if not matches:
            examples = ", ".join(list(names.values())[:4])
            pairing.errors.append(
                f"--pair {pattern} matches no image. Paths are relative to {root}, as in: {examples}."
            )
        for file, match in matches.items():
            masks.setdefault(file, masks_root / _fill_template(mask_template, match) if mask_template else None)
    mask_files = set(masks.values())
    pairing.pairs = [Pair(image, mask) for image, mask in masks.items() if image not in mask_files]
    return pairing


def _find_common_substring(first: str, second: str) -> str:
    """Return the longest common run of whole words."""
    first_words, second_words = (re.split(r"(?<=[_ .-])|(?=[_ .-])", name) for name in (first, second))
    match = difflib.SequenceMatcher(None, first_words, second_words, autojunk=False).find_longest_match()
    return "".join(first_words[match.a : match.a + match.size]).strip("_ .-")


def _build_template(path: Path, identifier: str) -> str:
    stem = re.sub(rf"(?<![^_ .-]){re.escape(identifier)}(?![^_ .-])", "{id}", path.stem, count=1)
    return path.with_name(stem + path.suffix).as_posix()


def suggest_pattern(image: Path, masks: Sequence[Path], root: Path) -> str:
    """Return a --pair option for an unpaired `image`, derived from the mask with the most similar name."""
    candidates = [mask for mask in masks[:MAX_COMPARED_MASKS] if mask.is_relative_to(root)]
    mask = max(candidates, key=lambda mask: len(_find_common_substring(image.stem, mask.stem)), default=None)
    if mask is None or not (identifier := _find_common_substring(image.stem, mask.stem)):
        return EXAMPLE
    image_template, mask_template = (_build_template(path.relative_to(root), identifier) for path in (image, mask))
    return f"--pair '{image_template}={mask_template}'"
