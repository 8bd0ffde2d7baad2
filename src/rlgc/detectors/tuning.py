"""Choosing a detector's batch size from the device's memory and from measured throughput."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from rlgc.data.sample import Pixels
from rlgc.detectors.batching import MAX_AUTOMATIC_BATCH_SIZE
from rlgc.detectors.detector import Detector, stack_images
from rlgc.detectors.gradients import backpropagate_loss, get_gradient_tile_size
from rlgc.errors import DetectorCrash

MAX_CUDA_BATCH_PIXELS = 2**24
CUDA_MEMORY_FRACTION = 0.5
ATTACK_BYTES_PER_PIXEL = 200
"""The device memory that running attacks hold, beside the detector's own."""
MAX_TIMED_BATCH_PIXELS = 2**22
TIMED_GROWTH = 4
MIN_SPEEDUP = 1.5
"""Above the usual timing noise, so that a compute-bound detector keeps the default batch size."""


def _call_detector(detector: Detector, image: Pixels, batch_size: int, gradients: bool) -> None:
    inputs = stack_images([image], detector.device).expand(batch_size, -1, -1, -1)
    if gradients:
        inputs = inputs.float().requires_grad_()
        predictions = detector.call_model(inputs, ["checks"] * batch_size, get_gradient_tile_size(detector))
        result = backpropagate_loss(inputs, predictions, lambda logits: logits.maps, score_threshold=0.5)
    else:
        result = detector.call_model(inputs, ["checks"] * batch_size).maps
    result[0, 0, 0, 0].item()  # Waits for the device.


def _fit_cuda_memory(call: Callable[[], None], call_pixels: int, device: torch.device) -> int:
    """Return the pixels in a batch that fills `CUDA_MEMORY_FRACTION` of the free memory."""
    allocated_bytes = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    call()
    call_bytes = torch.cuda.max_memory_allocated(device) - allocated_bytes
    free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated_bytes
    bytes_per_pixel = call_bytes / call_pixels + ATTACK_BYTES_PER_PIXEL
    return min(int(CUDA_MEMORY_FRACTION * free_bytes / bytes_per_pixel), MAX_CUDA_BATCH_PIXELS)


def measure_seconds_per_image(detector: Detector, image: Pixels, batch_size: int, gradients: bool = False) -> float:
    """Time one call on `batch_size` copies of `image`. A batch that fails counts as infinitely slow."""
    try:
        if detector.device.type != "cpu":  # An accelerator's first call at each shape also selects its kernels.
            _call_detector(detector, image, batch_size, gradients)
        start_time = time.perf_counter()
        _call_detector(detector, image, batch_size, gradients)
    except DetectorCrash:
        return math.inf if batch_size > 1 else 0
    return (time.perf_counter() - start_time) / batch_size


def _find_fastest_batch_size(detector: Detector, image: Pixels, default_size: int, max_size: int) -> int:
    """Grow the batch for as long as throughput rises, as it does where each call has a fixed latency.

    The first comparison is at about `default_size`, so that a compute-bound detector pays for few calls.
    """
    batch_size = max(1, default_size // 2)
    seconds = measure_seconds_per_image(detector, image, batch_size)
    larger_size = 2 * batch_size
    while batch_size < larger_size <= max_size:
        larger_seconds = measure_seconds_per_image(detector, image, larger_size)
        if seconds <= MIN_SPEEDUP * larger_seconds:
            break
        batch_size, seconds = larger_size, larger_seconds
        larger_size = min(TIMED_GROWTH * batch_size, max_size)
    return batch_size


def tune_batch_size(detector: Detector, image: Pixels) -> None:
    """Choose the automatic batch size from calls on copies of `image`. The sanity checks must have run."""
    if detector.requested_batch_size or not detector.capabilities.batches:
        return
    height, width = image.shape[:2]
    image_pixels = detector.count_query_pixels(height, width)
    if detector.device.type == "cuda":
        limits = [(detector.forward_limit, False)]
        if detector.capabilities.gradients == "usable":
            limits.append((detector.gradient_limit, True))
        batch_size = min(detector.get_batch_size(height, width, gradients=True), 4)
        for limit, gradients in limits:
            call = partial(_call_detector, detector, image, batch_size, gradients)
            with suppress(DetectorCrash):  # An image that fails alone is reported when it is attacked.
                limit.automatic_pixels = _fit_cuda_memory(call, batch_size * image_pixels, detector.device)
        return
    default_size = detector.get_batch_size(height, width)
    max_batch_size = min(MAX_TIMED_BATCH_PIXELS // image_pixels, MAX_AUTOMATIC_BATCH_SIZE)
    batch_size = _find_fastest_batch_size(detector, image, default_size, max_batch_size) if max_batch_size > 2 else 1
    if batch_size > max(default_size, 2):
        detector.forward_limit.automatic_pixels = batch_size * image_pixels
        detector.gradient_limit.automatic_pixels = batch_size * image_pixels
