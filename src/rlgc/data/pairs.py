"""The result of pairing image files with mask files."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Pair:
    """An image file and its mask file. An authentic image has no mask."""

    image: Path
    mask: Path | None
    source: str | None = None
    inpainter: str | None = None
    labeled_forged: bool | None = None
    """The image-level label, if a list file gives one."""
    undo_orientation: int = 1
    """The image's EXIF orientation, if the mask was drawn on the stored, unrotated pixels."""


@dataclass
class Pairing:
    root: Path
    """Image names are relative to this directory."""
    pairs: list[Pair] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Each unused row or file, with the reason."""
