"""Recommended next steps, given the findings of an audit."""

from collections.abc import Iterator

from rlgc.storage.summary import Findings, Scores

MAJORITY = 0.5
FIX_OVER_SEGMENTATION = (
    "The detector over-segments: it covers the forged regions, but also predicts many authentic pixels as forged. "
    "Raise its threshold, or train it with a larger penalty on false positives."
)


def _loses_detections(scores: Scores) -> bool:
    return scores.survived < scores.found


def _advise_on_clean_results(findings: Findings) -> Iterator[str]:
    clean = findings.clean
    evaluated_count = clean.images - clean.failed
    undetected_count = evaluated_count - clean.found
    if undetected_count > MAJORITY * evaluated_count:
        if clean.over_segmented >= MAJORITY * undetected_count:
            yield FIX_OVER_SEGMENTATION
        else:
            yield "Most of these forgeries are false negatives without any attack. Train on similar forgeries first."
    if (findings.untouched.false_alarm_rate.value or 0) >= MAJORITY:
        yield "Most clean authentic images are false positives. Raise the threshold, or train on similar photos."
    if findings.checks.score and clean.image_level:
        positive_count = clean.image_level.forgeries_flagged.get_count(evaluated_count)
        if positive_count < MAJORITY * clean.found:
            yield "The score is positive on few of the detected forgeries. Check score_output and score_threshold."


def _advise_on_attacks(findings: Findings) -> Iterator[str]:
    headline = findings.headline
    if (everyday := headline.get("everyday")) and _loses_detections(everyday.worst_case):
        corruption = min(everyday.attacks, key=lambda name: everyday.attacks[name].all.kappa.value or 0)
        yield f"Augment the training data with corruptions. Of those evaluated, {corruption} lowers kappa most."
    if (black_box := headline.get("black-box")) and _loses_detections(black_box.worst_case):
        method = "with rlgc harden" if findings.checks.gradients == "usable" else "on this run's adversarial examples"
        yield f"Fine-tune the detector {method}. If you serve it, detect repeated queries with rlgc.QueryMonitor."
    if (white_box := headline.get("white-box")) and _loses_detections(white_box.worst_case):
        effect = "defeat" if (white_box.worst_case.beaten.value or 0) >= MAJORITY else "degrade"
        yield f"Keep the weights private, or use adversarial training: gradient attacks {effect} the detector."


def _advise_on_image_level(findings: Findings) -> Iterator[str]:
    attacked = [group.worst_case.image_level for group in findings.headline.values() if group.worst_case.image_level]
    if findings.checks.score and (clean := findings.clean.image_level):
        min_positive_rate = MAJORITY * (clean.forgeries_flagged.value or 0)
        if any((scores.forgeries_flagged.value or 0) < min_positive_rate for scores in attacked):
            yield "Do not let the image-level score decide alone: an attack makes it negative on most forgeries."
    if any(scores.framed for scores in attacked):
        yield "Do not treat a positive prediction as proof: attacks cause false positives on authentic images."


def build_advice(findings: Findings, is_weak: bool) -> list[str]:
    clean = findings.clean
    if not clean.found:
        over_segments = clean.over_segmented > MAJORITY * (clean.images - clean.failed)
        steps = [FIX_OVER_SEGMENTATION] if over_segments else []
        return [*steps, "Run rlgc check with this data to inspect the detector's inputs and predictions."]
    steps = ["Resolve the warnings and audit again: a weak verdict may overestimate robustness."] if is_weak else []
    steps += [*_advise_on_clean_results(findings), *_advise_on_attacks(findings), *_advise_on_image_level(findings)]
    if findings.checks.gradients in ("cut", "failed", "vanishing"):
        steps.append("Let gradients reach the input, at least for the audit. Gradient masking is not a defense.")
    if not findings.untouched.images:
        steps.append("Add authentic photos, in a directory named real, to measure the false positive rate.")
    return steps or ["The detector withstood these attacks. To catch regressions, run the standard suite in CI."]
