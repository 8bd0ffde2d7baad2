"""Runs the sanity checks, which precede every audit and every training."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from rlgc.data.corruptions import Corruption
from rlgc.data.dataset import Dataset
from rlgc.detectors.checks.capabilities import check_gradients, detect_any_size_support, find_min_crop_size
from rlgc.detectors.checks.determinism import confirm_prediction, detect_batch_support
from rlgc.detectors.checks.determinism import require_deterministic as require_deterministic
from rlgc.detectors.checks.determinism import require_same_prediction as require_same_prediction
from rlgc.detectors.checks.diagnostics import compute_mean_auc, list_config_hints, list_remarks, reject_inverted_masks
from rlgc.detectors.checks.samples import CheckSample, CheckSettings, SampleSelector
from rlgc.detectors.checks.sizes import describe_failure, find_size_failure
from rlgc.detectors.detector import Detector
from rlgc.devices import seed_global_generators
from rlgc.errors import DetectorCrash, DetectorError
from rlgc.progress import logger
from rlgc.storage.summary import Capabilities

DEFAULT_CHECK_SETTINGS = CheckSettings()


@dataclass(frozen=True)
class Checks:
    samples: list[CheckSample]
    """The forgeries that were checked, by descending kappa. The first prediction comes from a single-image call."""
    detects_any: bool
    capabilities: Capabilities
    hints: list[str]
    """Input/output settings that would score much better."""
    remarks: list[str]
    """Caveats for a reader of the results."""

    @property
    def pixel_auc(self) -> float:
        """The mean over `samples`."""
        return compute_mean_auc(self.samples)

    def require_detections(self, default_advice: str = "Inspect its input and output with rlgc check --data.") -> None:
        if not self.detects_any:
            raise DetectorError(f"The detector finds none of the forgeries. {' '.join(self.hints) or default_advice}")


def _select_samples(detector: Detector, selector: SampleSelector, settings: CheckSettings) -> list[CheckSample]:
    """Detect batch support on the first sample, so that every later check can query in batches."""
    first_sample = selector.predict_first_sample()
    if first_sample is None:
        failure = describe_failure(detector, *selector.crashes[0])
        raise DetectorCrash(f"{failure}\nIt failed on every image tried. docs/detectors.md describes its input.")
    detector.capabilities = Capabilities(
        batches=detect_batch_support(detector, first_sample, settings), score=first_sample.prediction.score is not None
    )
    return selector.complete_selection(first_sample)


def _detect_capabilities(detector: Detector, samples: Sequence[CheckSample], settings: CheckSettings) -> list[str]:
    """Complete `detector.capabilities`, and return a remark with the exception if computing a gradient raises one."""
    any_size, crop = detect_any_size_support(detector, samples[0]), find_min_crop_size(detector, samples, settings)
    gradients = check_gradients(detector, samples[0], any_size or crop is not None, settings)
    detected = {"any_size": any_size, "crop": crop, "gradients": gradients.status}
    detector.capabilities = detector.capabilities.model_copy(update=detected)
    return [f"Computing a gradient failed. {gradients.error}"] if gradients.error else []


def run_checks(
    detector: Detector, data: Dataset, *, force_capabilities: bool = False, raise_on_crash: bool = False
) -> Checks:
    """Raise `DetectorError` for a fault, and set `detector.capabilities`.

    Args:
        force_capabilities: Detect the capabilities even of a detector that detects nothing, and so gets no verdict.
        raise_on_crash: Raise if the detector crashes on some image. By default that is a warning, since an audit
            records such images as failed and evaluates the others.
    """
    settings = DEFAULT_CHECK_SETTINGS
    detector.register_source_files(data)
    selector = SampleSelector(detector, data.select_forgeries(), settings)
    with seed_global_generators(0) if detector.io_config.random else nullcontext():
        samples = _select_samples(detector, selector, settings)
        detects_any = detector.criterion.is_detected(samples[0].kappa)
        remarks = list_remarks(detector, samples[0])
        reject_inverted_masks(detector, data, settings)

        if selector.crashes:
            failure: str | None = describe_failure(detector, *selector.crashes[0])
        else:
            failure = find_size_failure(detector, data, samples, settings)
        if failure and raise_on_crash:
            raise DetectorCrash(failure)
        if failure:
            logger.warning(failure)
            remarks.append(failure)

        if detects_any or force_capabilities:
            remarks += _detect_capabilities(detector, samples, settings)
        hints = list_config_hints(detector, data, samples, settings)
    samples[0] = confirm_prediction(detector, samples[0], settings)
    return Checks(samples, detects_any, detector.capabilities, hints, remarks)


def run_checks_with_preprocessing(
    preprocessing: Sequence[Corruption], detector: Detector, data: Dataset
) -> tuple[Detector, Checks]:
    """Return the detector as attacks query it, with `preprocessing` in front, and its checks."""
    checks = run_checks(detector, data)
    if not preprocessing:
        return detector, checks
    for corruption in reversed(preprocessing):
        detector = detector.with_preprocessing(corruption)
    return detector, run_checks(detector, data)
