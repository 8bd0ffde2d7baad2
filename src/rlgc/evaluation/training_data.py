"""Selects the forgeries on which an audit's attacks train. No attack is evaluated on a photo that it trained on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched

from rlgc.data.dataset import Dataset
from rlgc.data.synthesis.embedded import SIZE, build_training_forgeries
from rlgc.detectors.detector import Detector
from rlgc.detectors.prediction import Prediction
from rlgc.errors import RlgcError
from rlgc.metrics import ConfusionCounts
from rlgc.progress import logger

MAX_SAMPLE_IMAGES = 12
MAX_SAMPLE_PIXELS = 8_000_000
"""These two limit the sample that measures the detection rate on the embedded forgeries."""
MIN_DETECTION_RATE = 0.5
"""Below this detection rate on the embedded forgeries, the attacks train on the audited ones."""
MAX_CROSS_FITTING_IMAGES = 200
MIN_CROSS_FITTING_PHOTOS = 4
"""Each of the two folds needs one photo for training and one for validation."""
MAX_DECODED_PIXELS = 2**22
"""Bounds the images that are decoded and queried together."""


@dataclass(frozen=True)
class Fold:
    data: Dataset
    test_image_names: frozenset[str] = frozenset()
    """With two folds, the audited images that the attack trained on `data` is run on."""


def _select_detected(detector: Detector, data: Dataset) -> Dataset:
    """Return the forgeries of `data` that `detector` detects."""

    def iterate_detected_names() -> Iterator[str]:
        records_by_shape = sorted(data.records, key=lambda record: record.shape)
        batch_size = max(1, MAX_DECODED_PIXELS // max(record.pixel_count for record in data.records))
        for records in batched(records_by_shape, batch_size, strict=False):
            samples = [data.read(record) for record in records]
            predictions = detector.predict_each([sample.image for sample in samples], "checks")
            for record, sample, prediction in zip(records, samples, predictions, strict=True):
                if not isinstance(prediction, Prediction):
                    continue
                if detector.criterion.is_detected(ConfusionCounts.from_map(prediction.map, sample.mask).kappa):
                    yield record.name

    detected_names = set(iterate_detected_names())
    return data.select_records(record for record in data.records if record.name in detected_names)


def _build_cross_fitting_folds(audited: Dataset, detector: Detector) -> list[Fold]:
    """Split the detected forgeries of `audited` into two folds by source photo. Return [] if there are too few."""
    # Sorting by content makes the folds independent of file names.
    sorted_records = sorted(audited.select_forgeries().records, key=lambda record: record.image_digest)
    candidates = audited.select_records(sorted_records).select_evenly(MAX_CROSS_FITTING_IMAGES)
    detected = _select_detected(detector, candidates)
    if len(detected) < MIN_CROSS_FITTING_PHOTOS:
        return []

    photo_by_name = dict(zip((record.name for record in audited.records), audited.group_by_photo(), strict=True))
    detected_photos = sorted({photo_by_name[record.name] for record in detected.records})
    if len(detected_photos) < MIN_CROSS_FITTING_PHOTOS:
        return []

    first_photos = set(detected_photos[::2])
    first_names = frozenset(name for name, photo in photo_by_name.items() if photo in first_photos)
    second_names = frozenset(photo_by_name) - first_names
    folds = []
    for training_names, test_names in ((first_names, second_names), (second_names, first_names)):
        data = detected.select_records(record for record in detected.records if record.name in training_names)
        folds.append(Fold(replace(data, label="the audited forgeries, in two folds"), test_names))
    return folds


def _select_embedded_shape(audited: Dataset, detector: Detector) -> tuple[int, int]:
    """A detector that needs whole images gets forgeries of the median audited size."""
    if detector.capabilities.crop:
        return SIZE, SIZE
    records_by_size = sorted(audited.select_forgeries().records, key=lambda record: record.pixel_count)
    return records_by_size[len(records_by_size) // 2].shape


def _detects_embedded_forgeries(detector: Detector, height: int, width: int) -> bool:
    sample_size = min(MAX_SAMPLE_IMAGES, max(1, MAX_SAMPLE_PIXELS // (height * width)))
    sample = build_training_forgeries(height, width, sample_size).select_forgeries()
    return len(_select_detected(detector, sample)) >= MIN_DETECTION_RATE * len(sample)


def select_training_folds(train_data: Dataset | None, audited: Dataset, detector: Detector) -> list[Fold]:
    """Return one fold of `train_data` or of embedded forgeries, or else two folds of `audited`."""
    if train_data is None:
        shape = _select_embedded_shape(audited, detector)
        if not _detects_embedded_forgeries(detector, *shape) and (
            folds := _build_cross_fitting_folds(audited, detector)
        ):
            logger.warning(
                "The detector misses most of the embedded training forgeries, so the attacks train on the audited "
                "forgeries, in two folds. Each image is attacked with the model that was trained on the other fold."
            )
            return folds
        train_data = build_training_forgeries(*shape)

    forgeries = train_data.exclude_photos_of(audited).select_forgeries()
    if len(set(forgeries.group_by_photo())) < 2:
        raise RlgcError(
            f"--train-data {train_data.label} needs forgeries of at least two photos that are not audited: an attack "
            "never trains on the source photo of an audited image. Pass other forgeries, or omit --train-data."
        )
    detector.register_source_files(forgeries)
    return [Fold(forgeries)]
