"""Diagnoses a wrong input/output config or wrong masks, for a detector that runs without errors."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from rlgc.data.dataset import Dataset
from rlgc.data.pairs import Pair
from rlgc.data.sample import Map
from rlgc.detectors.adapter import Adapter
from rlgc.detectors.checks.samples import CheckSample, CheckSettings, predict_records
from rlgc.detectors.detector import Detector
from rlgc.detectors.prediction import Prediction
from rlgc.detectors.runtimes import FunctionModel
from rlgc.errors import DetectorCrash, DetectorError, RlgcError, format_list
from rlgc.metrics import ConfusionCounts, compute_auc
from rlgc.tensors import IMAGENET_MEAN, IMAGENET_STD

IMAGENET_NORMALIZATION = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
OTHER_INPUT_RANGES = ((0, 255), (-1, 1))
MAX_QUANTILE_PIXELS = 2**16
MIN_BACKBONE_PARAMETERS = 1_000_000
SIGN_TEST_IMAGES = 40
SIGN_TEST_LEVEL = 0.005
MIN_KAPPA_DIFFERENCE = 0.002
"""A smaller difference counts as a tie in the sign test."""
DRAW_COUNT = 11
"""The number of predictions of a random detector for each image and config."""


def compute_mean_auc(samples: Sequence[CheckSample]) -> float:
    aucs = [auc for sample in samples if (auc := compute_auc(sample.prediction.map, sample.mask)) is not None]
    return float(np.mean(aucs)) if aucs else 0.5


def _compute_mean_kappa(maps: Sequence[Map], samples: Sequence[CheckSample]) -> float:
    counts = (ConfusionCounts.from_map(values, sample.mask) for values, sample in zip(maps, samples, strict=True))
    return float(np.mean([max(count.kappa, 0) for count in counts]))


def _override_io_config(detector: Detector, overrides: dict[str, Any]) -> Detector:
    """Return a variant of `detector` that shares its model, preprocessing and query counts."""
    variant = copy.copy(detector)
    variant.io_config = detector.io_config.model_copy(update=overrides)
    variant.adapter = Adapter(detector.adapter.model, variant.io_config)
    return variant


def _draw_predictions(detector: Detector, sample: CheckSample) -> list[Prediction]:
    """Query a random detector `DRAW_COUNT` times, and return the predictions of the calls that do not crash."""
    results = detector.predict_each([sample.image] * DRAW_COUNT, "checks")
    return [result for result in results if not isinstance(result, DetectorCrash)]


def _select_median_draw(draws: Sequence[Prediction]) -> Prediction:
    """Rank by mean probability, which unlike kappa depends on neither the threshold nor the polarity."""
    return sorted(draws, key=lambda draw: float(draw.map.mean()))[len(draws) // 2]


def _predict_with_overrides(
    detector: Detector, samples: Sequence[CheckSample], overrides: dict[str, Any]
) -> list[Map] | None:
    """Return the maps for `samples` with `overrides` applied to the input/output config, or None if that fails."""
    variant = _override_io_config(detector, overrides)
    try:
        if detector.io_config.random:
            all_draws = (_draw_predictions(variant, sample) for sample in samples)
            maps = [_select_median_draw(draws).map for draws in all_draws if draws]
        else:
            results = variant.predict_each([sample.image for sample in samples], "checks")
            maps = [result.map for result in results if not isinstance(result, DetectorCrash)]
    except DetectorError:
        return None
    return maps if len(maps) == len(samples) else None


def _list_scaling_candidates(detector: Detector, is_poor: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the descriptions and overrides of other input scalings.

    Other ranges are tried only if kappa `is_poor`: more contrast can help a correct detector that over-segments.
    """
    if isinstance(detector.adapter.model, FunctionModel):  # A function receives 8-bit pixels, and scales them itself.
        return
    if detector.io_config.mean or detector.io_config.std:
        yield "removing mean and std, in case the model normalizes its own input,", {"mean": None, "std": None}
        return
    values = " and ".join(f"{name} = {list(value)}" for name, value in IMAGENET_NORMALIZATION.items())
    overrides: dict[str, Any] = {"range": None, **IMAGENET_NORMALIZATION}
    without_range = ", without range" if detector.io_config.range else ""
    yield f"ImageNet normalization ({values}{without_range})", overrides
    if is_poor and not detector.io_config.range:
        yield from ((f"scaling the input (range = {list(bounds)})", {"range": bounds}) for bounds in OTHER_INPUT_RANGES)


def _suggest_io_config(
    detector: Detector, samples: Sequence[CheckSample], kappa: float, settings: CheckSettings
) -> str | None:
    """Suggest the simplest change of channel order, input scaling or polarity that raises mean `kappa` by much."""
    if kappa > 1 - settings.min_kappa_gain:
        return None
    io_config, is_detected = detector.io_config, detector.criterion.is_detected
    other_channels = "bgr" if io_config.channels == "rgb" else "rgb"
    swap = f'swapping the channel order (channels = "{other_channels}")'
    invert = f"inverting the output (invert = {str(not io_config.invert).lower()}; or else the masks' color, --forged)"
    candidates: list[tuple[str, dict[str, Any]]] = [(swap, {"channels": other_channels})]
    for description, overrides in _list_scaling_candidates(detector, kappa < settings.poor_kappa):
        candidates.append((description, overrides))
        if not is_detected(kappa):
            candidates.append((f"{description} and {swap}", overrides | {"channels": other_channels}))

    kappas = {invert: _compute_mean_kappa([1 - sample.prediction.map for sample in samples], samples)}
    for description, overrides in candidates:
        if max(kappas.values()) > 1 - settings.min_kappa_gain:  # No later candidate can be much better.
            break
        if maps := _predict_with_overrides(detector, samples, overrides):
            kappas[description] = _compute_mean_kappa(maps, samples)
            kappas[f"{description} and {invert}"] = _compute_mean_kappa([1 - values for values in maps], samples)

    min_kappa = max(max(kappas.values()) - settings.min_kappa_gain, kappa + settings.min_kappa_gain)
    simplest = next((name for name, value in kappas.items() if value >= min_kappa and is_detected(value)), None)
    if simplest is None:
        return None
    finding = "The signal is there, but inverted" if simplest == invert else "The input/output config may be wrong"
    return f"{finding}: {simplest} raises mean kappa from {kappa:.2f} to {kappas[simplest]:.2f}."


def _measure_kappas(detector: Detector, data: Dataset, settings: CheckSettings) -> NDArray[np.float64]:
    """Return the kappa of each forgery in `data`, or NaN where the detector crashes."""
    kappas = [
        np.nan if isinstance(result, DetectorCrash) else max(CheckSample(sample, result).kappa, 0)
        for sample, result in predict_records(detector, data, data.records, settings)
    ]
    return np.array(kappas, np.float64)


def _suggest_backbone_normalization(
    detector: Detector, forgeries: Dataset, samples: Sequence[CheckSample], kappa: float, settings: CheckSettings
) -> str | None:
    """Suggest adding or removing ImageNet normalization if a sign test on more forgeries favors that.

    With normalization layers, a pretrained backbone loses little kappa to a wrong input scale, but on most images.
    """
    max_image_pixels = max(detector.count_query_pixels(*record.shape) for record in forgeries.records)
    subset = forgeries.select_evenly(min(SIGN_TEST_IMAGES, 4 * settings.max_pixels // max_image_pixels))
    parameters = () if detector.network is None else detector.network.parameters()
    can_be_significant = 0.5 ** len(subset) < SIGN_TEST_LEVEL
    if sum(parameter.numel() for parameter in parameters) < MIN_BACKBONE_PARAMETERS or not can_be_significant:
        return None
    description, overrides = next(_list_scaling_candidates(detector, is_poor=False))
    maps = _predict_with_overrides(detector, samples, overrides)
    if maps is None or _compute_mean_kappa(maps, samples) <= kappa:
        return None

    current_kappas = _measure_kappas(detector, subset, settings)
    try:
        other_kappas = _measure_kappas(_override_io_config(detector, overrides), subset, settings)
    except DetectorError:
        return None
    gains = other_kappas - current_kappas
    better_count, worse_count = int((gains > MIN_KAPPA_DIFFERENCE).sum()), int((gains < -MIN_KAPPA_DIFFERENCE).sum())
    p_value = bdtr(worse_count, better_count + worse_count, 0.5)
    if p_value >= SIGN_TEST_LEVEL or np.nanmean(gains) <= 0:
        return None
    return (
        f"The input/output config may be wrong: {description} raises kappa on {better_count} of {len(subset)} "
        f"forgeries and lowers it on {worse_count}. Its mean goes from {np.nanmean(current_kappas):.2f} to "
        f"{np.nanmean(other_kappas):.2f}."
    )


def _list_threshold_candidates(maps: Sequence[Map]) -> list[float]:
    """Return thresholds between quantiles of `maps`, denser among the high values."""
    values = np.concatenate([values.ravel()[:: values.size // MAX_QUANTILE_PIXELS + 1] for values in maps])
    quantiles = np.unique(np.quantile(values, 1 - np.geomspace(0.003, 0.7, 30)).astype(np.float64))
    midpoints = np.convolve([values.min(), *quantiles, values.max()], [0.5, 0.5], "valid")
    return [threshold for threshold in midpoints if 0 < threshold < 1]


def _suggest_threshold(
    detector: Detector, samples: Sequence[CheckSample], kappa: float, settings: CheckSettings
) -> str | None:
    """Suggest a threshold, and a polarity, for a map that ranks pixels well but has a poor mean `kappa`."""
    if kappa >= settings.poor_kappa:
        return None
    pixel_auc, io_config = compute_mean_auc(samples), detector.io_config
    if max(pixel_auc, 1 - pixel_auc) < settings.min_signal_auc:
        return None
    is_inverted = pixel_auc < 0.5
    maps = [1 - sample.prediction.map if is_inverted else sample.prediction.map for sample in samples]
    kappas = {
        threshold: _compute_mean_kappa([(values > threshold).astype(np.float32) for values in maps], samples)
        for threshold in _list_threshold_candidates(maps)
    }
    max_kappa = max(kappas.values(), default=0)
    if max_kappa < kappa + settings.min_kappa_gain:
        return None
    # On so few images, the median of the good thresholds generalizes better than the very best.
    good_thresholds = [threshold for threshold, value in kappas.items() if value >= 0.9 * max_kappa]
    recentered = good_thresholds[len(good_thresholds) // 2]
    # The adapter has moved the configured threshold to 0.5. Convert back to the model's own scale.
    configured = 1 - io_config.threshold if is_inverted else io_config.threshold
    threshold = recentered * configured / (recentered * configured + (1 - recentered) * (1 - configured))
    digits = 3 - int(np.log10(1 - threshold))
    cause = "inverted" if is_inverted else f"{'under' if recentered < 0.5 else 'over'} the threshold"
    invert = f"invert = {str(not io_config.invert).lower()} and " if is_inverted else ""
    return (
        f"The signal is there (pixel AUC {pixel_auc:.2f}), but {cause}: {invert}threshold = {threshold:.{digits}g} in "
        f"a detector.toml raises mean kappa on these {len(samples)} images from {kappa:.2f} to "
        f"{kappas[recentered]:.2f}. Choose the final threshold on other images than those that you report."
    )


def list_config_hints(
    detector: Detector, data: Dataset, samples: Sequence[CheckSample], settings: CheckSettings
) -> list[str]:
    """Return suggestions for an input/output config that scores clearly better.

    For a random detector, the median draw of another config must exceed the best draw of the current one.
    """
    kappas, median_samples = [], []
    for sample in samples:
        draws = [sample.prediction, *(_draw_predictions(detector, sample) if detector.io_config.random else ())]
        kappas.append(max(0, *(CheckSample(sample.sample, draw).kappa for draw in draws)))
        median_samples.append(CheckSample(sample.sample, _select_median_draw(draws)))
    kappa, samples = float(np.mean(kappas)), median_samples
    hint = _suggest_io_config(detector, samples, kappa, settings)
    hint = hint or _suggest_threshold(detector, samples, kappa, settings)
    hint = hint or _suggest_backbone_normalization(detector, data.select_forgeries(), samples, kappa, settings)
    return [hint] if hint else []


def list_remarks(detector: Detector, sample: CheckSample) -> list[str]:
    """Return caveats that a reader of the results should know, although they need not be faults."""
    remarks = []
    if (key := detector.adapter.unread_score) is not None:
        remarks.append(
            f"The detector's output {key!r} has one or two values for each image. If that is an image-level score, "
            f"add score_output = {key!r} to a detector.toml, or it will be neither attacked nor reported."
        )
    if detector.io_config.file == "jpeg" and detector.criterion.is_detected(sample.kappa):
        modified = sample.image.copy()
        modified[0, 0, 0] ^= 1  # Any change makes the detector receive a re-encoded file.
        draws = (detector.predict(modified, "checks") for _ in range(DRAW_COUNT if detector.io_config.random else 1))
        if not any(detector.criterion.is_detected(CheckSample(sample.sample, draw).kappa) for draw in draws):
            remarks.append(
                f"Merely saving {sample.name} again, at JPEG quality 100, makes it a false negative. Every attack "
                "must save its image, so the attack success rate may come from that alone."
            )
    return remarks


def reject_inverted_masks(detector: Detector, data: Dataset, settings: CheckSettings) -> None:
    """Raise for each mostly white mask whose black region is exactly what the detector predicts as forged."""
    suspects = {
        record.name: (record, record.origin.mask)
        for record in data.records
        if record.looks_inverted and isinstance(record.origin, Pair)
    }
    problems = []
    for sample, result in predict_records(detector, data, [record for record, _ in suspects.values()], settings):
        if isinstance(result, DetectorCrash):
            continue
        kappa = ConfusionCounts.from_map(result.map, ~sample.mask).kappa
        if detector.criterion.is_detected(kappa):
            _, mask_path = suspects[sample.name]
            problems.append(f"{mask_path}: the detector's prediction matches its black region, with kappa {kappa:.2f}.")
    if problems:
        fix = "Invert them or, if they are right, pass --forged white."
        raise RlgcError(format_list("These masks are mostly white, and seem to be inverted:", [*problems, fix]))
