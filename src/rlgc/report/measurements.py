"""The metrics of a run that may be published: which are final, which are upper bounds, and which are withheld."""

from collections.abc import Iterator
from dataclasses import dataclass

from rlgc.storage.summary import AttackerGroup, AttackerScores, Estimate, ImageLevel, Summary

METRICS = {
    "kappa": "Kappa",
    "f1": "F1",
    "iou": "IoU",
    "mcc": "MCC",
    "pixel-auc": "Pixel AUC",
    "image-auc": "Image AUC",
}
COSTS = {"beaten": "ASR", "queries": "Queries", "gradients": "Gradients", "psnr": "PSNR"}
"""The keys of both mappings are CSV column names, and the values are table headings."""


@dataclass(frozen=True)
class Measurement:
    """The metrics on clean images (no `attacker`), in a threat model's worst case (no `attack`) or under an attack."""

    attacker: AttackerGroup | None
    attack: str | None
    epsilon: int | None
    stopped_early: bool
    """If so, `values` holds only the metrics that are valid upper bounds."""
    values: dict[str, Estimate]
    """`METRICS` are means over all forgeries, and `COSTS` over the detected ones."""
    counts: tuple[int, int] = (0, 0)
    """The numbers of detected and of all evaluated forgeries."""


def has_stopped_early(summary: Summary, group: AttackerScores, attack: str | None = None) -> bool:
    """Return whether `attack`, or by default any attack of `group`, stopped on success with budget left."""
    settings = summary.settings
    if settings.full_budget or group.attacker == "everyday":
        return False
    attack_means = (scores.all for name, scores in group.attacks.items() if attack in (None, name))
    if group.attacker == "white-box":
        return any((means.gradients.value or 0) < (settings.steps or 0) for means in attack_means)
    return any((means.queries.value or 0) < settings.queries for means in attack_means)


def _get_image_auc(image_level: ImageLevel | None) -> Estimate:
    return Estimate(value=image_level.auc if image_level else None)


def _measure_clean(summary: Summary) -> Measurement:
    means = summary.attackers[0].worst_case.all
    values = {
        "kappa": summary.clean.kappa,
        "f1": summary.clean.f1,
        "iou": means.clean_iou,
        "mcc": means.clean_mcc,
        "pixel-auc": means.clean_auc,
        "image-auc": _get_image_auc(summary.clean.image_level),
    }
    return Measurement(
        None, None, None, False, values, (summary.clean.found, summary.clean.images - summary.clean.failed)
    )


def _measure_attack(summary: Summary, group: AttackerScores, attack: str | None) -> Measurement:
    scores = group.attacks[attack] if attack else group.worst_case
    means, stopped_early = scores.all, has_stopped_early(summary, group, attack)
    metric = summary.settings.metric
    values = {"beaten": scores.beaten, metric: means.get_metric(metric)}
    if not (stopped_early and attack):
        values["f1"] = means.f1
    if not stopped_early and (attack or group.per_metric_minimum):
        values |= {"iou": means.iou, "mcc": means.mcc, "pixel-auc": means.auc}
        values["image-auc"] = _get_image_auc(scores.image_level)
    if attack and group.attacker != "everyday":
        values["psnr"] = scores.on_found.psnr
        if not summary.settings.full_budget:
            budget_unit = "gradients" if group.attacker == "white-box" else "queries"
            values[budget_unit] = getattr(scores.on_found, budget_unit)
    counts = scores.found, scores.images - scores.failed
    return Measurement(group.attacker, attack, group.epsilon, stopped_early, values, counts)


def iterate_measurements(summary: Summary) -> Iterator[Measurement]:
    """Yield the clean measurement first. A run without a verdict has none."""
    if not summary.clean.found:
        return
    yield _measure_clean(summary)
    for group in summary.attackers:
        for attack in (None, *group.attacks):
            yield _measure_attack(summary, group, attack)
