"""`--baseline`: a paired non-inferiority test of each metric against an earlier run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean

import numpy as np

from rlgc.errors import RlgcError
from rlgc.evaluation.aggregation.worst_case import group_results, select_worst_case
from rlgc.paired_differences import CONFIDENCE, estimate_mean_difference
from rlgc.storage.comparability import describe_suite, find_differing_settings
from rlgc.storage.results import AuditResults, Result
from rlgc.storage.summary import Settings, Summary

TOLERANCE = 0.02
"""The maximum drop of a mean."""
ATTACK_TOLERANCE = 0.05
"""The maximum upper confidence bound of the drop under an optimized attack, which is not reproducible on a GPU."""
NON_ADAPTIVE_ATTACKS = ("noise",)
"""Their queries do not depend on the detector, so they are compared separately, as corruptions are. An adaptive attack
can diverge after a trivial change of the detector, so it counts only in the worst case of its threat model."""
RULE = (
    f"Each mean may drop by at most {TOLERANCE}, and the upper {CONFIDENCE:.0%} confidence bound of its drop may be at "
    f"most {TOLERANCE} ({ATTACK_TOLERANCE} under black-box and white-box attacks)."
)


@dataclass(frozen=True)
class Change:
    """The delta of one mean metric between a baseline and a later run."""

    name: str
    before: float = 0.0
    after: float = 0.0
    noise: float = 0.0
    """The largest drop that passes. Sampling error lowers it, to below 0 if there is too little evidence."""
    problem: str | None = None
    """Why the runs cannot be compared on this metric."""

    @property
    def fails(self) -> bool:
        """Whether the metric has dropped by more than `noise`, or cannot be compared."""
        return self.problem is not None or self.before - self.after > self.noise

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name}: {self.problem}"
        limit = f"a drop of at most {self.noise:.3f}" if self.noise >= 0 else f"a gain of {-self.noise:.3f}"
        is_inconclusive = self.fails and self.before - self.after <= TOLERANCE
        advice = " There is too little evidence: audit more images." if is_inconclusive else ""
        return f"{self.name}: {self.before:.3f} → {self.after:.3f} (passing requires {limit}).{advice}"


@dataclass(frozen=True)
class ImageMetric:
    """One metric's value for each image name. Higher is better."""

    name: str
    values: Mapping[str, float]
    tolerance: float = TOLERANCE
    is_single_attack: bool = False
    """Whether it is reported only if it fails."""


def require_comparable(baseline: Summary, settings: Settings, data_digest: object, detects_any: bool) -> None:
    """Raise unless `baseline` is complete and has the same data and settings.

    A detector that detects nothing gets fewer attacks. It is not refused for that: it fails the gate.
    """
    if baseline.clean.kappa.value is None or not baseline.clean.found or baseline.failures:
        raise RlgcError("--baseline must be a complete run with a verdict in kappa. Run its audit again.")
    differences = find_differing_settings([baseline.settings, settings])
    if baseline.digests["data"] != data_digest:
        differences.insert(0, "data")
    if differences and detects_any:
        suites = f"It ran {describe_suite(baseline.settings)}, and this audit runs {describe_suite(settings)}. "
        raise RlgcError(
            f"--baseline differs from this audit in {', '.join(differences)}. "
            f"{suites if describe_suite(baseline.settings) != describe_suite(settings) else ''}"
            "Audit the baseline detector again with the same options, or see settings in its summary.json."
        )


def _list_clean_metrics(run: AuditResults, with_image_level: bool) -> Iterator[ImageMetric]:
    forgeries, authentic = run.results, run.untouched
    yield ImageMetric("Clean kappa", {row.image: max(row.clean_kappa or 0, 0) for row in forgeries})
    if with_image_level:
        yield ImageMetric("True positive rate", {row.image: bool(row.clean_flagged) for row in forgeries})
    if authentic:
        yield ImageMetric("True negative rate", {row.image: not row.clean_flagged for row in authentic})
        pixel_rates = {row.image: 1 - (row.clean_false_alarm_area or 0) for row in authentic}
        yield ImageMetric("Pixel-level true negative rate", pixel_rates)


def _list_attack_metrics(
    condition: str, forgeries: Sequence[Result], authentic: Sequence[Result], with_image_level: bool
) -> Iterator[tuple[str, Mapping[str, float]]]:
    """Yield the name and the values of each metric of the per-image worst case."""
    forgeries, authentic = select_worst_case(forgeries), select_worst_case(authentic)
    yield f"Robust kappa, {condition}", {row.image: max(row.kappa or 0, 0) for row in forgeries}
    if with_image_level:
        yield f"True positive rate, {condition}", {row.image: bool(row.flagged) for row in forgeries}
    if authentic:
        yield f"True negative rate, {condition}", {row.image: not row.flagged for row in authentic}


def _list_robust_metrics(run: AuditResults, with_image_level: bool) -> Iterator[ImageMetric]:
    """A worst case that is already 0 cannot drop, so the non-adaptive attacks also have metrics of their own."""
    get_threat_model, get_attack = attrgetter("attacker", "epsilon"), attrgetter("attack")
    authentic_groups = group_results(run.untouched, get_threat_model)
    for (attacker, epsilon), forgeries in group_results(run.results, get_threat_model).items():
        suffix = f", epsilon {epsilon}" if epsilon else ""
        tolerance = TOLERANCE if attacker == "everyday" else ATTACK_TOLERANCE
        authentic = authentic_groups.get((attacker, epsilon), [])
        for name, values in _list_attack_metrics(f"{attacker}{suffix}", forgeries, authentic, with_image_level):
            yield ImageMetric(name, values, tolerance)

        forgeries_by_attack, authentic_by_attack = (group_results(rows, get_attack) for rows in (forgeries, authentic))
        for attack, rows in forgeries_by_attack.items():
            if len(forgeries_by_attack) > 1 and (attacker == "everyday" or attack in NON_ADAPTIVE_ATTACKS):
                authentic_rows = authentic_by_attack.get(attack, [])
                for name, values in _list_attack_metrics(f"{attack}{suffix}", rows, authentic_rows, with_image_level):
                    yield ImageMetric(name, values, tolerance, is_single_attack=True)


def _index_metrics(run: AuditResults, with_image_level: bool) -> dict[str, ImageMetric]:
    metrics = (*_list_clean_metrics(run, with_image_level), *_list_robust_metrics(run, with_image_level))
    return {metric.name: metric for metric in metrics}


def compare_metric(before: ImageMetric, after: ImageMetric | None, source_photos: Mapping[str, str]) -> Change:
    """Require that the upper confidence bound of the mean drop is within the tolerance.

    The bound is Student's, with a cluster-robust standard error: images of one source photo are one observation.
    Every metric must pass, so the gate keeps the confidence level without a correction for multiple comparisons.
    """
    if after is None:
        return Change(before.name, problem="it was not measured in this run.")
    if before.values.keys() != after.values.keys():
        return Change(before.name, problem="the two runs have results for different images.")
    values_before, values_after = list(before.values.values()), [after.values[image] for image in before.values]
    drop = estimate_mean_difference(values_before, values_after, [source_photos[image] for image in before.values])
    # The bound never exceeds the largest drop on any image, so gains of uneven size cannot fail a better detector.
    margin = float(np.subtract(values_before, values_after, dtype=float).max()) - drop.mean
    if drop.photo_count > 1:
        margin = min(margin, drop.margin)
    max_drop = min(TOLERANCE, before.tolerance - margin)
    return Change(before.name, fmean(before.values.values()), fmean(after.values.values()), max_drop)


def _check_validity(summary: Summary) -> Iterator[Change]:
    """A weak verdict fails even if the baseline's is weak too: equally weak attacks can miss a regression."""
    reported: set[str] = set()
    for line in summary.lines:
        if warnings := [warning for warning in line.doubts if warning not in reported]:
            reported.update(warnings)
            yield Change(f"The {line.who} verdict", problem=f"weak, because {warnings[0]}")


def compute_metric_deltas(baseline: AuditResults, run: AuditResults) -> list[Change]:
    summary = run.record
    require_comparable(baseline.record, summary.settings, summary.digests["data"], bool(summary.clean.found))
    if summary.failures or not summary.clean.found:
        return [Change("This run", problem="it is incomplete." if summary.failures else "it has no verdict.")]
    has_score = baseline.record.checks.score or summary.checks.score
    before, after = _index_metrics(baseline, has_score), _index_metrics(run, has_score)
    source_photos = {row.image: row.source or row.image for row in (*run.results, *run.untouched)}
    deltas = [compare_metric(metric, after.get(name), source_photos) for name, metric in before.items()]
    reported = [delta for delta in deltas if delta.fails or not before[delta.name].is_single_attack]
    return [*reported, *_check_validity(summary)]
