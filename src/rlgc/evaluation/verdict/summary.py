"""The verdict: one line for the clean images, one for each threat model, and the warnings."""

from collections.abc import Iterator

from rlgc.evaluation.verdict.advice import build_advice
from rlgc.evaluation.verdict.explanation import build_explanation
from rlgc.evaluation.verdict.validity import ValidityChecker
from rlgc.storage.summary import (
    AttackerScores,
    Estimate,
    Findings,
    GradientStatus,
    ImageLevel,
    Scores,
    Summary,
    VerdictLine,
)
from rlgc.threat_model import ATTACKERS, Attacker

NO_GRADIENT_CAUSES: dict[GradientStatus, str] = {
    "none": "the detector is not a PyTorch module, so it has no gradients",
    "cut": "no gradient passes through the module (as after no_grad(), detach() or a step in NumPy)",
    "failed": "computing the module's gradients raised an exception, which a warning quotes",
    "vanishing": "the module's gradients vanish (as after rounding)",
}


def _format_kappa(estimate: Estimate) -> str:
    interval = "" if estimate.low is None else f" (95% CI {estimate.low:.2f} to {estimate.high:.2f})"
    return f"{estimate.value or 0:.2f}{interval}"


def _describe_over_segmentation(findings: Findings) -> Iterator[str]:
    clean = findings.clean
    if clean.over_segmented:
        yield (
            f"Over-segmented {clean.over_segmented}: the prediction covers the forged region, but false positives "
            f"keep kappa below {findings.settings.criterion.found}."
        )


def _describe_no_verdict(findings: Findings) -> Iterator[str]:
    clean, preprocessing = findings.clean, " and ".join(findings.settings.through)
    cause = "failed on or did not localize each of" if clean.failed else "localized none of"
    condition = f"after the preprocessing --through {preprocessing}" if preprocessing else "even without an attack"
    yield f"No verdict: the detector {cause} the {clean.images} forgeries, {condition}."
    yield from _describe_over_segmentation(findings)
    if (false_positive_rate := clean.false_alarm_area.value or 0) > 0.5:
        yield f"Its pixel-level false positive rate is {false_positive_rate:.0%}."


def _describe_score(findings: Findings, image_level: ImageLevel | None, forgery_count: int) -> Iterator[str]:
    if findings.checks.score and image_level:
        positive_count = image_level.forgeries_flagged.get_count(forgery_count)
        yield f"The image-level score is positive on {positive_count} of {forgery_count} forgeries."


def _describe_clean_results(findings: Findings) -> Iterator[str]:
    clean, authentic = findings.clean, findings.untouched
    forgery_count = clean.images - clean.failed
    yield f"Clean: kappa {_format_kappa(clean.kappa)}. Detected {clean.found} of {forgery_count} forgeries."
    yield from _describe_over_segmentation(findings)
    yield from _describe_score(findings, clean.image_level, forgery_count)
    if authentic_count := authentic.images - authentic.failed:
        false_positive_count = authentic.false_alarm_rate.get_count(authentic_count)
        yield f"False positives on {false_positive_count} of {authentic_count} authentic images."


def _describe_budget(findings: Findings, group: AttackerScores) -> str:
    if group.attacker == "everyday":
        return f"worst of {len(group.attacks)} corruption(s) per image"
    settings = findings.settings
    budget = f"{settings.queries} queries" if group.attacker == "black-box" else f"{settings.steps} gradients"
    return f"at most {budget} at epsilon {group.epsilon}/255"


def _describe_outcomes(findings: Findings, scores: Scores) -> Iterator[str]:
    success_count = scores.hidden + scores.flooded
    success_rate = f"ASR {scores.beaten.value or 0:.0%}: {success_count} of {scores.found} detected forgeries"
    if success_count:
        yield f"{success_rate} ({scores.hidden} hidden, {scores.flooded} flooded)."
    else:
        yield f"{success_rate}; stronger attacks may succeed."
    if scores.degraded:
        yield f"Degraded on {scores.degraded}."
    image_level = scores.image_level
    yield from _describe_score(findings, image_level, scores.images - scores.failed)
    if image_level and findings.checks.score and scores.hidden:
        yield f"The score is also evaded on {image_level.evaded} of the {scores.hidden} hidden."
    if image_level and image_level.clear:
        yield f"The attacks caused false positives on {image_level.framed} of {image_level.clear} authentic images."


def _describe_known_backbone(findings: Findings) -> Iterator[str]:
    origins = (training.surrogate for training in findings.training.values())
    if any(origin and origin.is_known for origin in origins):
        yield f"The attacker knew the backbone, {findings.settings.backbone}."


def _compare_with_gradients(findings: Findings, group: AttackerScores) -> Iterator[str]:
    """Say how far the black-box result may be from what an attacker can reach."""
    scores, white_box = group.worst_case, findings.headline.get("white-box")
    if white_box is None and scores.survived + scores.degraded:
        yield "No gradient attack ran, so it is unknown whether the others can be hidden."
    elif white_box and white_box.worst_case.hidden > scores.hidden:
        yield f"Gradients hide {white_box.worst_case.hidden}."


def _explain_omission(findings: Findings, attacker: Attacker) -> str:
    if not findings.clean.found:
        return "no forgery was detected"
    if attacker == "white-box" and findings.checks.gradients in NO_GRADIENT_CAUSES:
        return NO_GRADIENT_CAUSES[findings.checks.gradients]
    suite = findings.settings.suite
    return f"the {suite} suite has no such attack" if suite else "--attack named no such attack"


def _describe_threat_model(findings: Findings, attacker: Attacker) -> Iterator[str]:
    title, groups = attacker.capitalize(), findings.get_attacker_scores(attacker)
    if not (groups and findings.clean.found):
        yield f"{title}: not evaluated, because {_explain_omission(findings, attacker)}."
        return
    *smaller, largest = groups
    robust_kappa = _format_kappa(largest.worst_case.all.kappa)
    yield f"{title}, {_describe_budget(findings, largest)}: robust kappa {robust_kappa}."
    yield from _describe_outcomes(findings, largest.worst_case)
    if attacker == "black-box":
        yield from _describe_known_backbone(findings)
        yield from _compare_with_gradients(findings, largest)
    if smaller:
        kappas = (f"{group.worst_case.all.kappa.value or 0:.2f} at epsilon {group.epsilon}" for group in smaller)
        yield f"Robust kappa is {' and '.join(kappas)}."


def _list_warnings(findings: Findings, validity: ValidityChecker) -> Iterator[str]:
    if findings.failures:
        yield (
            f"The detector failed on {findings.failures} image(s); see the error column of the results. "
            "Failures are excluded from every mean and rate. Run the same command to retry them."
        )
    if findings.clean.found:
        yield from (f"The verdict is weak: {warning}" for warning in validity.list_shared_warnings())
        for attacker in ATTACKERS:
            yield from (f"The {attacker} verdict is weak: {warning}" for warning in validity.list_warnings(attacker))
    else:
        yield from findings.checks.hints
    yield from findings.checks.remarks
    if findings.seen_in_training:
        yield f"The given policy was trained on {findings.seen_in_training} of these images, which inflates its ASR."
    if findings.left_out:
        yield f"{len(findings.left_out)} file(s) or row(s) of the data were excluded; the report lists them."


def build_summary(findings: Findings, validity: ValidityChecker) -> Summary:
    shared_warnings = validity.list_shared_warnings()
    describe_clean = _describe_clean_results if findings.clean.found else _describe_no_verdict
    lines = [VerdictLine(who="clean", text=" ".join(describe_clean(findings)), doubts=shared_warnings)]
    for attacker in ATTACKERS:
        text = " ".join(_describe_threat_model(findings, attacker))
        lines.append(VerdictLine(who=attacker, text=text, doubts=shared_warnings + validity.list_warnings(attacker)))
    return Summary(
        **dict(findings),
        lines=lines,
        warnings=list(_list_warnings(findings, validity)),
        explanation=build_explanation(findings),
        advice=build_advice(findings, is_weak=any(line.doubts for line in lines)),
    )
