"""Checks that the detector accepts the image sizes in a data set."""

import math
import re
from collections.abc import Collection, Sequence

import numpy as np

from rlgc.data.dataset import Dataset, ImageRecord
from rlgc.data.sample import Pixels, Sample
from rlgc.detectors.checks.samples import CheckSample, CheckSettings
from rlgc.detectors.detector import Detector
from rlgc.detectors.outputs import IN_TOML
from rlgc.errors import DetectorCrash, DetectorError, is_out_of_memory

STRIDES = (8, 16, 32, 64, 14, 128)
"""The usual total strides and patch sizes, in the order in which they are tried."""
WORKER_STRIDES = (64,)
"""Each failure restarts a worker, so only one stride is tried."""
CPU_TENSOR_PATTERN = re.compile(r"same device|should be the same|Tensor\.cpu\(\)")
"""It matches PyTorch's errors for an operation that mixes the CPU with an accelerator."""

type Shape = tuple[int, int]


def _find_pad_multiple(detector: Detector, image: Pixels) -> int | None:
    """Return a stride such that the detector accepts `image` once it is padded to a multiple of that stride."""
    if detector.io_config.resize or detector.io_config.pad:
        return None
    for stride in WORKER_STRIDES if detector.worker else STRIDES:
        if all(size % stride == 0 for size in image.shape[:2]):
            continue
        # An even multiple is also a multiple of twice the stride, so only an odd one shows that this stride suffices.
        padding = [(0, (math.ceil(size / stride) | 1) * stride - size) for size in image.shape[:2]]
        try:
            detector.predict(np.pad(image, [*padding, (0, 0)], mode="edge"), "checks")
        except DetectorError:
            continue
        return stride
    return None


def describe_failure(detector: Detector, sample: Sample, error: DetectorError) -> str:
    """Return a message for the detector's `error` on `sample`, with a remedy if the cause is known."""
    height, width = sample.mask.shape
    message = f"The detector fails on {sample.name}, which is {width}×{height}. {error}"
    if is_out_of_memory(error):
        return message
    if stride := _find_pad_multiple(detector, sample.image):
        message += f"\nIt accepts sizes that are multiples of {stride}: add pad_multiple = {stride} {IN_TOML}."
    elif detector.device.type != "cpu" and CPU_TENSOR_PATTERN.search(str(error)):
        message += (
            f"\nIts input is on {detector.device}, but it uses tensors on the CPU. Register them as buffers, create "
            "them on the input's device, or pass --device cpu."
        )
    return message


def _select_size_records(data: Dataset, known_shapes: Collection[Shape], settings: CheckSettings) -> list[ImageRecord]:
    """Return one record for each of a bounded number of sizes, those most likely to fail first."""
    by_shape = {record.shape: record for record in reversed(data.records)}
    records = sorted(by_shape.values(), key=lambda record: record.pixel_count)
    extremes = [
        min(records, key=lambda record: math.gcd(record.shape[0], 128)),
        min(records, key=lambda record: math.gcd(record.shape[1], 128)),
        min(records, key=lambda record: min(record.shape)),
        max(records, key=lambda record: max(record.shape)),
        max(records, key=lambda record: abs(math.log(record.shape[0] / record.shape[1]))),
        records[-1],
    ]
    candidates = {record.shape: record for record in (*extremes, *records) if record.shape not in known_shapes}
    selected: list[ImageRecord] = []
    for record in candidates.values():
        pixel_count = sum(selected_record.pixel_count for selected_record in selected)
        if len(selected) == settings.max_image_sizes or pixel_count > 2 * settings.max_pixels:
            break
        selected.append(record)
    return selected


def find_size_failure(
    detector: Detector, data: Dataset, samples: Sequence[CheckSample], settings: CheckSettings
) -> str | None:
    """Try the sizes in `data` that `samples` do not cover, and describe the first crash. Invalid output raises."""
    known_shapes = {(sample.mask.shape[0], sample.mask.shape[1]) for sample in samples}
    for record in _select_size_records(data, known_shapes, settings):
        sample = data.read(record)
        try:
            detector.predict(sample.image, "checks")
        except DetectorCrash as crash:
            return describe_failure(detector, sample, crash)
        except DetectorError as error:
            raise DetectorError(describe_failure(detector, sample, error)) from error
    return None
