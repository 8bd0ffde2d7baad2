"""The acceptance test of hardened weights, on images that took no part in choosing them."""

from collections.abc import Callable, Sequence
from statistics import fmean

from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.errors import RlgcError
from rlgc.paired_differences import CONFIDENCE, estimate_mean_difference
from rlgc.storage.headers import AcceptanceTest, HardeningLogRow, RobustGain
from rlgc.training.hardening_config import Hardening
from rlgc.training.hardening_crops import can_use_crops
from rlgc.training.hardening_validation import Validator

MIN_ROBUST_GAIN = 0.02
"""A smaller gain in robust kappa, or in the score's true positive rate, counts as none."""
MAX_ATTACKED_IMAGES = 30


def run_acceptance_test(original: Detector, hardened: Detector, data: Dataset, config: Hardening) -> AcceptanceTest:
    """Compare the two detectors on the held-out `data`. Clean kappa is measured on whole images, as in an audit."""
    forgeries = data.select_forgeries()
    attacked_forgeries = forgeries.select_evenly(MAX_ATTACKED_IMAGES)
    clean_before, clean_after = (
        Validator(detector, forgeries, config, uses_crops=False).compute_clean_kappas()
        for detector in (original, hardened)
    )
    uses_crops = can_use_crops(original, config.crop)
    validators = [Validator(detector, attacked_forgeries, config, uses_crops) for detector in (original, hardened)]

    def measure_gain(measure: Callable[[Validator], Sequence[float]]) -> RobustGain:
        before, after = map(measure, validators)
        gain = estimate_mean_difference(after, before, attacked_forgeries.group_by_photo())
        return RobustGain(before=fmean(before), after=fmean(after), min_gain=gain.mean - gain.margin)

    drop = estimate_mean_difference(clean_before, clean_after, forgeries.group_by_photo())
    return AcceptanceTest(
        images=len(forgeries),
        kappa_before=fmean(clean_before),
        kappa_after=fmean(clean_after),
        max_kappa_drop=drop.mean + drop.margin,
        robust_kappa=measure_gain(lambda validator: validator.compute_robust_kappas(MAX_ATTACKED_IMAGES)),
        robust_score=measure_gain(Validator.compute_robust_detections) if original.capabilities.score else None,
    )


def build_no_gain_error(evidence: str, config: Hardening) -> RlgcError:
    epsilon_advice = "a smaller --epsilon" if config.epsilon > 1 else "another architecture"
    return RlgcError(
        f"Hardening gained no robustness within --clean-allowance {config.clean_allowance:g}, so no weights were "
        f"written. {evidence} Try more --steps, a larger --clean-allowance or {epsilon_advice}."
    )


def build_validation_error(log: list[HardeningLogRow], config: Hardening, learning_rate: float) -> RlgcError:
    """Explain, from the most robust trained weights in `log`, why validation preferred the original ones."""
    original, *trained = log
    best = max(trained, key=lambda row: row.robust_kappa or 0)
    allowance = f"--clean-allowance {config.clean_allowance:g}"
    rate_advice = f"a --learning-rate below {learning_rate:.2g}"
    if (best.robust_kappa or 0) < (original.robust_kappa or 0):
        return RlgcError(
            f"Hardening gained no robustness within {allowance}, so no weights were written. On validation images, "
            f"training lowered robust kappa from {original.robust_kappa:.3f} to {best.robust_kappa:.3f} at best. Try "
            f"{rate_advice}, forgeries with larger regions, or another architecture: this network may have no "
            "robust features to learn on this data."
        )
    epsilon_advice = ", a smaller --epsilon" if config.epsilon > 1 else ""
    return RlgcError(
        f"Hardening cost too much clean accuracy for {allowance}, so no weights were written. On validation images, "
        f"the most robust weights exceeded the tolerance in {' and '.join(best.lost)}. Clean kappa went from "
        f"{original.kappa:.3f} to {best.kappa:.3f}, and a margin of {best.kappa_margin:.3f} for sampling error counts "
        f"as a further drop. The false positive rate went from {original.false_alarm_area:.1%} to "
        f"{best.false_alarm_area:.1%}, and may rise by {100 * config.get_false_positive_allowance():g} percentage "
        f"points. Try a larger --clean-allowance, more images{epsilon_advice} or {rate_advice}."
    )


def require_acceptance(test: AcceptanceTest, config: Hardening) -> None:
    """Raise unless `test` shows both a drop in clean kappa within the allowance and a gain in robustness."""
    allowance = config.clean_allowance
    if min(test.max_kappa_drop, 1) > allowance:
        is_exceeded = test.kappa_before - test.kappa_after > allowance
        cause = "Hardening exceeded" if is_exceeded else "Too few images to show that so large a drop is within"
        raise RlgcError(
            f"{cause} --clean-allowance {allowance:g}, so no weights were written. On {test.images} held-out "
            f"forgeries, clean kappa went from {test.kappa_before:.3f} to {test.kappa_after:.3f}, and the "
            f"{CONFIDENCE:.0%} upper bound of the drop is {test.max_kappa_drop:.3f}. Add forgeries of other photos, "
            "raise --clean-allowance or lower --epsilon."
        )
    gains = filter(None, (test.robust_kappa, test.robust_score))
    if not any(gain.after - gain.before >= MIN_ROBUST_GAIN and gain.min_gain > 0 for gain in gains):
        kappa = test.robust_kappa
        evidence = (
            f"On held-out forgeries, kappa under {config.guard.attack_steps}-step PGD went from {kappa.before:.3f} to "
            f"{kappa.after:.3f}, and the {CONFIDENCE:.0%} lower bound of the gain is {kappa.min_gain:.3f}. The gain "
            f"must be at least {MIN_ROBUST_GAIN}, and that bound above 0."
        )
        raise build_no_gain_error(evidence, config)
