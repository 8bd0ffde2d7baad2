"""How many images one detector call holds, and what happens when a call fails."""

from collections.abc import Callable
from dataclasses import dataclass

from rlgc.errors import DetectorCrash

MAX_AUTOMATIC_BATCH_SIZE = 256
CPU_BATCH_PIXELS = 2**16
"""On a CPU a larger batch leaves the cache, and takes up to twice as long for each image."""
ACCELERATOR_BATCH_PIXELS = 2**19
LARGE_IMAGE_PIXELS = 2**22
"""For a larger image memory comes before speed: it runs one attack at a time, and freed memory is released."""


@dataclass
class BatchLimit:
    """The size limit of one kind of detector call, in pixels as the model receives them."""

    automatic_pixels: int
    """Applies unless the user has requested a batch size."""
    failed_pixels: int | None = None
    """The smallest call that failed although its halves did not, as when memory runs out."""

    def get_batch_size(self, image_pixels: int, requested: int | None) -> int:
        batch_size = requested or min(self.automatic_pixels // image_pixels, MAX_AUTOMATIC_BATCH_SIZE)
        if self.failed_pixels:
            batch_size = min(batch_size, self.failed_pixels // 2 // image_pixels)
        return max(batch_size, 1)

    def call_with_bisection[T](
        self, call: Callable[[slice], T], rows: slice, image_pixels: int
    ) -> list[tuple[slice, T | DetectorCrash]]:
        """Run `call` on `rows`, and on each half of them if it fails. A crash is returned for single images only."""
        image_count = rows.stop - rows.start
        try:
            return [(rows, call(rows))]
        except DetectorCrash as crash:
            if image_count == 1:
                return [(rows, crash)]
        middle = rows.start + image_count // 2
        results = self.call_with_bisection(call, slice(rows.start, middle), image_pixels)
        results += self.call_with_bisection(call, slice(middle, rows.stop), image_pixels)
        if not any(isinstance(result, DetectorCrash) for _, result in results):
            call_pixels = image_count * image_pixels
            self.failed_pixels = min(call_pixels, self.failed_pixels or call_pixels)
        return results
