"""Checks that a prediction depends on its image alone: neither on earlier calls nor on the rest of its batch."""

import numpy as np

from rlgc.data.sample import Pixels
from rlgc.detectors.checks.samples import CheckSample, CheckSettings, compute_max_difference, select_crop
from rlgc.detectors.detector import Detector
from rlgc.detectors.prediction import Prediction
from rlgc.detectors.runtimes import FunctionModel
from rlgc.errors import DetectorError

MAX_BATCH_CHECK_PIXELS = 2**20
BATCH_CHECK_CROP_SIZE = 256
"""Batch support is checked on a crop of any image with more than `MAX_BATCH_CHECK_PIXELS`."""


def require_same_prediction(name: str, previous: Prediction, current: Prediction) -> None:
    """Raise unless two predictions for the image `name` agree within `CheckSettings.repeat_tolerance`."""
    difference = compute_max_difference(previous, current)
    if difference > CheckSettings.repeat_tolerance:
        raise DetectorError(
            f"The detector drifts between calls: two predictions for the same image, {name}, differ by "
            f"{difference:.2g}. Look for dropout, state that a call modifies, or errors and timeouts that it swallows. "
            "If it is randomized on purpose, pass --random or add random = true to a detector.toml."
        )


def require_deterministic(detector: Detector, name: str, image: Pixels, previous: Prediction) -> None:
    """Query `image` again, and raise unless the prediction matches `previous` or the detector is declared random."""
    if not detector.io_config.random:
        require_same_prediction(name, previous, detector.predict(image, "checks"))


def _build_contrasting_image(image: Pixels) -> Pixels:
    """Return an image whose mean, extremes and noise level differ from those of `image`."""
    contrasting = image[::-1] // 2
    stripe = contrasting[: len(image) // 4]
    stripe[:] = 255 * np.random.default_rng(0).integers(0, 2, stripe.shape, np.uint8)
    return contrasting


def detect_batch_support(detector: Detector, sample: CheckSample, settings: CheckSettings) -> bool:
    """Return whether the detector accepts batches, and raise if a prediction depends on the rest of its batch.

    `sample.prediction` must come from a call with that image alone.
    """
    is_function = isinstance(detector.adapter.model, FunctionModel)
    if is_function or not detector.io_config.batch or detector.requested_batch_size == 1:
        return False
    image, alone = sample.image, sample.prediction
    try:
        if sample.mask.size > MAX_BATCH_CHECK_PIXELS:
            image = image[select_crop(sample.sample, BATCH_CHECK_CROP_SIZE)]
            alone = detector.predict(image, "checks")
        _, batched = detector.predict_together([_build_contrasting_image(image), image], "checks")
    except DetectorError:  # The model is built for one image at a time.
        return False
    difference = compute_max_difference(alone, batched)
    if difference > settings.batch_tolerance and not detector.io_config.random:
        require_deterministic(detector, sample.name, image, alone)  # Drift would cause a difference too.
        raise DetectorError(
            f"The detector's prediction depends on the other images in its batch (by {difference:.2g}). Look for "
            "statistics taken over the batch, or pass --batch-size 1, or add batch = false to a detector.toml."
        )
    return True


def confirm_prediction(detector: Detector, sample: CheckSample, settings: CheckSettings) -> CheckSample:
    """Check determinism on `sample`, and return it with a prediction from a call with that image alone."""
    if detector.io_config.random:
        return sample
    alone = detector.predict(sample.image, "checks")
    difference = compute_max_difference(sample.prediction, alone)
    if detector.capabilities.batches and settings.repeat_tolerance < difference <= settings.batch_tolerance:
        # The first prediction may come from a batch, which explains a difference of this size.
        require_deterministic(detector, sample.name, sample.image, alone)
    else:
        require_same_prediction(sample.name, sample.prediction, alone)
    return CheckSample(sample.sample, alone)
