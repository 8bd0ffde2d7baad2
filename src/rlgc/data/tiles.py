"""Splitting a large image into overlapping tiles on a fixed grid."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from rlgc.data.sample import Box

OVERLAP = 64
"""Context in pixels around a tile's core. A multiple of 64 keeps network strides and JPEG blocks aligned."""


@dataclass(frozen=True)
class Tile:
    box: Box
    core: Box
    """The region whose output is taken from this tile. The cores cover the image exactly once."""
    core_in_box: Box
    """`core`, relative to the origin of `box`."""


def _iterate_spans(length: int, size: int, overlap: int) -> Iterator[tuple[slice, slice, slice]]:
    start = core_start = 0
    while core_start < length:
        stop = min(start + size, length)
        core_stop = length if stop == length else stop - overlap
        yield slice(start, stop), slice(core_start, core_stop), slice(core_start - start, core_stop - start)
        start, core_start = core_stop - overlap, core_stop


def iterate_tiles(height: int, width: int, size: int, overlap: int = OVERLAP) -> Iterator[Tile]:
    for rows, columns in product(_iterate_spans(height, size, overlap), _iterate_spans(width, size, overlap)):
        yield Tile(*zip(rows, columns, strict=True))
