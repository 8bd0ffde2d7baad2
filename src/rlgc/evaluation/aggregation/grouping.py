"""The keys by which forgeries are broken down."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from rlgc.storage.results import Result

MASK_SIZES = {
    "under 2%": 0.02,
    "2% to 4%": 0.04,
    "4% to 8%": 0.08,
    "8% to 16%": 0.16,
    "16% to 32%": 0.32,
    "32% or more": math.inf,
}
"""The exclusive upper bound of each group, as a fraction of the image."""
KNOWN_INPAINTERS = {
    *("telea", "ns", "biharmonic", "fsr", "patchmatch", "deepfill", "edgeconnect", "lama", "mat", "migan", "zits"),
    *("latent", "ldm", "glide", "sd15", "sd2", "sdxl", "brushnet", "powerpaint", "flux", "firefly"),
}


def get_mask_size(row: Result) -> str:
    return next(name for name, bound in MASK_SIZES.items() if (row.mask_area or 0) < bound)


def get_subdirectory(row: Result) -> str:
    return str(PurePosixPath(row.image).parent)


def _parse_inpainter(image_name: str) -> str | None:
    matches = KNOWN_INPAINTERS.intersection(re.split(r"[\W_]+", PurePosixPath(image_name).stem.lower()))
    return matches.pop() if len(matches) == 1 else None


def create_inpainter_key(rows: Sequence[Result]) -> Callable[[Result], str]:
    """File names count only if every forgery without a recorded inpainter names one, which rules out coincidence."""
    parsed = {name: _parse_inpainter(name) for name in {row.image for row in rows if not row.inpainter}}
    inpainters = parsed if all(parsed.values()) else {}
    return lambda row: row.inpainter or inpainters.get(row.image) or "unknown"
