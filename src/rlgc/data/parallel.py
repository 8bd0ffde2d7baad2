"""A thread pool for decoding and analyzing images. Pillow, OpenCV and hashlib release the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import joblib

MAX_THREADS = 16
MAX_CONCURRENT_PIXELS = 50_000_000


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], pixels_per_item: int
) -> Iterator[Result]:
    """Yield `function(item)` in order. Large images get fewer threads, which bounds the peak memory."""
    thread_count = min(MAX_THREADS, joblib.cpu_count(), max(1, MAX_CONCURRENT_PIXELS // pixels_per_item))
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items)
