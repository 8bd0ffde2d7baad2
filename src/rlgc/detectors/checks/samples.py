"""The few forgeries, with the detector's predictions, that the sanity checks use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlgc.data.dataset import Dataset, ImageRecord
from rlgc.data.sample import Box, Mask, Pixels, Sample, compute_bounding_box
from rlgc.detectors.detector import Detector
from rlgc.detectors.prediction import Prediction
from rlgc.errors import DetectorCrash
from rlgc.metrics import ConfusionCounts

CROP_ALIGNMENT = 8
"""Crops start on JPEG's block grid."""


@dataclass(frozen=True)
class CheckSettings:
    """The thresholds of the sanity checks. A run stores them under these names."""

    probes: int = 4
    """The number of forgeries that are checked."""
    max_pixels: int = 8_000_000
    """The checks hold images of at most this many pixels in total, or else a single one."""
    max_crashes: int = 16
    max_image_sizes: int = 12
    """The maximum number of further image sizes that are tried."""
    repeat_tolerance: float = 1e-3
    random_draws: int = 5
    """A random detector's attack successes and false negatives rest on the median of this many predictions."""
    images_between: int = 200
    """An audit repeats the determinism check after this many images, and at its end."""
    batch_tolerance: float = 0.02
    """GPUs choose other kernels for a batch. A model that mixes its images differs by far more."""
    crop_sizes: tuple[int, ...] = (64, 128)
    crop_tolerance: float = 0.15
    perturbed_crop_tolerance: float = 0.28
    center_logit_tolerance: float = 1.0
    min_gradient_fraction: float = 0.02
    """Gradients count as vanishing unless a larger fraction of the forged pixels has a non-zero one."""
    min_kappa_gain: float = 0.15
    """The gain in mean kappa from which another input/output config is suggested."""
    poor_kappa: float = 0.25
    """Below this mean kappa, other thresholds and input ranges are tried."""
    min_signal_auc: float = 0.7


@dataclass(frozen=True)
class CheckSample:
    sample: Sample
    prediction: Prediction

    @property
    def name(self) -> str:
        return self.sample.name

    @property
    def image(self) -> Pixels:
        return self.sample.image

    @property
    def mask(self) -> Mask:
        return self.sample.mask

    @cached_property
    def kappa(self) -> float:
        return ConfusionCounts.from_map(self.prediction.map, self.mask).kappa


def compute_max_difference(first: Prediction, second: Prediction) -> float:
    """Return the L-inf distance between `first` and `second`, over map and score."""
    return max(float(np.abs(first.map - second.map).max()), abs((first.score or 0) - (second.score or 0)))


def select_crop(sample: Sample, size: int) -> Box:
    """Return a `size`×`size` box around the median forged pixel."""
    rows, columns = compute_bounding_box(sample.mask)
    forged_indices = np.flatnonzero(sample.mask[rows, columns])
    row, column = divmod(forged_indices[len(forged_indices) // 2], columns.stop - columns.start)
    center = np.array([rows.start + row, columns.start + column])
    max_corner = np.maximum(np.subtract(sample.mask.shape, size), 0)
    top, left = np.clip(center - size // 2, 0, max_corner) // CROP_ALIGNMENT * CROP_ALIGNMENT
    return slice(top, top + size), slice(left, left + size)


def add_uniform_noise(image: Pixels, amplitude: int) -> Pixels:
    """Add noise of up to `amplitude` 8-bit pixel values, with a fixed seed."""
    noise = np.random.default_rng(0).integers(-amplitude, amplitude + 1, image.shape, np.int16)
    return np.asarray((image + noise).clip(0, 255), np.uint8)


def predict_records(
    detector: Detector, data: Dataset, records: Sequence[ImageRecord], settings: CheckSettings
) -> Iterator[tuple[Sample, Prediction | DetectorCrash]]:
    """Read and predict `records` lazily, a batch at a time."""
    start = 0
    while start < len(records):
        stop, pixel_count = start + 1, records[start].pixel_count
        max_stop = min(start + detector.get_batch_size(*records[start].shape), len(records))
        while stop < max_stop and (pixel_count := pixel_count + records[stop].pixel_count) <= settings.max_pixels:
            stop += 1
        samples = [data.read(record) for record in records[start:stop]]
        yield from zip(samples, detector.predict_each([sample.image for sample in samples], "checks"), strict=True)
        start = stop


class SampleSelector:
    """Selects forgeries spread evenly over a data set and, if none of them is detected, searches for one that is."""

    def __init__(self, detector: Detector, forgeries: Dataset, settings: CheckSettings) -> None:
        self._detector, self._forgeries, self._settings = detector, forgeries, settings
        max_image_pixels = max(record.pixel_count for record in forgeries.records)
        sample_count = min(settings.probes, max(1, settings.max_pixels // max_image_pixels))
        selected = forgeries.select_evenly(sample_count).records
        selected_names = {record.name for record in selected}
        self._pending = selected + [record for record in forgeries.records if record.name not in selected_names]
        self._sample_count = len(selected)
        self.crashes: list[tuple[Sample, DetectorCrash]] = []
        """The first few forgeries on which the detector raised an exception."""

    def predict_first_sample(self) -> CheckSample | None:
        """Return the first forgery that the detector processes, in a call of its own."""
        while self._pending and len(self.crashes) <= self._settings.max_crashes:
            sample = self._forgeries.read(self._pending.pop(0))
            try:
                return CheckSample(sample, self._detector.predict(sample.image, "checks"))
            except DetectorCrash as crash:
                self.crashes.append((sample, crash))
        return None

    def complete_selection(self, first_sample: CheckSample) -> list[CheckSample]:
        """Return `first_sample` and the other selected forgeries, by descending kappa."""
        is_detected = self._detector.criterion.is_detected
        remaining_count = max(self._sample_count - 1 - len(self.crashes), 0)
        samples = [first_sample, *self._predict_samples(self._pending[:remaining_count])]
        if not any(is_detected(sample.kappa) for sample in samples):
            for sample in self._predict_samples(self._pending[remaining_count:]):
                # The best of many false negatives would be a biased sample, so only a detected one displaces another.
                if is_detected(sample.kappa) or len(samples) < self._sample_count:
                    samples.append(sample)
                if is_detected(sample.kappa):
                    break
        return sorted(samples, key=lambda sample: -sample.kappa)[: self._sample_count]

    def _predict_samples(self, records: Sequence[ImageRecord]) -> Iterator[CheckSample]:
        for sample, result in predict_records(self._detector, self._forgeries, records, self._settings):
            if not isinstance(result, DetectorCrash):
                yield CheckSample(sample, result)
            elif len(self.crashes) < self._sample_count:
                self.crashes.append((sample, result))
