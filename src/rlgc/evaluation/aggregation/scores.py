"""Reducing result rows to the records of a summary. Each function makes a fixed number of passes over its rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from rlgc import metrics
from rlgc.evaluation.aggregation.estimates import convert_mse_to_psnr, estimate_fraction, estimate_mean, estimate_rate
from rlgc.evaluation.aggregation.worst_case import (
    get_image_level_score,
    group_by_image,
    group_results,
    select_worst_case,
)
from rlgc.storage import summary as records
from rlgc.storage.results import Result
from rlgc.threat_model import DETECTED_OUTCOMES, SUCCESS_OUTCOMES, Criterion, ThreatModel

MAX_CURVE_POINTS = 100
METRIC_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("kappa", "f1", "iou", "auc", "false_alarm_area", "precision", "recall"), (0, 1)),
    **dict.fromkeys(("clean_kappa", "clean_f1", "clean_iou", "clean_auc", "clean_false_alarm_area"), (0, 1)),
    **dict.fromkeys(("mcc", "clean_mcc", "ssim"), (-1, 1)),
    **dict.fromkeys(("queries", "gradients", "mse", "rms_in_mask"), (0, np.inf)),
}
"""The `Result` fields that `Means` averages under the same names, with the range that each is clipped to."""


def select_evaluated(rows: Iterable[Result]) -> list[Result]:
    return [row for row in rows if row.outcome != "failed"]


def select_detected(rows: Iterable[Result]) -> list[Result]:
    return [row for row in rows if row.outcome in DETECTED_OUTCOMES]


def select_one_per_image(rows: Iterable[Result]) -> list[Result]:
    """Return one row per image, from which to read the `clean_` fields: an evaluated one, if there is one."""
    selected: dict[str, Result] = {}
    for row in rows:
        if row.image not in selected or selected[row.image].outcome == "failed":
            selected[row.image] = row
    return list(selected.values())


def estimate_success_rate(rows: Sequence[Result]) -> records.Estimate:
    return estimate_rate(sum(row.outcome in SUCCESS_OUTCOMES for row in rows), len(select_detected(rows)))


def _to_metric_array(rows: Sequence[Result]) -> NDArray[np.void]:
    """Return a structured array of the fields that `Means` covers, with NaN for None."""
    names = [*METRIC_RANGES, "largest_change"]
    return np.fromiter(map(attrgetter(*names), rows), [(name, float) for name in names], len(rows))


def _compute_means(metric_array: NDArray[np.void]) -> records.Means:
    means = {name: estimate_mean(metric_array[name], *value_range) for name, value_range in METRIC_RANGES.items()}
    max_linf_norm = int(np.nanmax(metric_array["largest_change"], initial=0))
    return records.Means(**means, psnr=convert_mse_to_psnr(means["mse"]), largest_change=max_linf_norm)


def compute_image_level(
    forgeries: Sequence[Result], authentic: Sequence[Result], *, clean_forgeries: bool, clean_authentic: bool
) -> records.ImageLevel:
    """Both sequences hold one row per image. The two flags select the clean instead of the attacked predictions."""
    forgeries, authentic = select_evaluated(forgeries), select_evaluated(authentic)

    def estimate_positive_rate(rows: Sequence[Result], clean: bool) -> records.Estimate:
        return estimate_rate(sum(bool(row.clean_flagged if clean else row.flagged) for row in rows), len(rows))

    scores = [get_image_level_score(row, clean_forgeries) for row in forgeries]
    scores += [get_image_level_score(row, clean_authentic) for row in authentic]
    is_forged = np.arange(len(scores)) < len(forgeries)
    attacked_negatives = [] if clean_authentic else [row for row in authentic if not row.clean_flagged]
    return records.ImageLevel(
        forgeries_flagged=estimate_positive_rate(forgeries, clean_forgeries),
        untouched_flagged=estimate_positive_rate(authentic, clean_authentic),
        auc=metrics.compute_auc(np.array(scores), is_forged),
        clear=len(attacked_negatives),
        framed=sum(row.outcome == "framed" for row in attacked_negatives),
    )


def compute_scores(
    forgeries: Sequence[Result], attacked_authentic: Sequence[Result], clean_authentic: Sequence[Result]
) -> records.Scores:
    """Return the scores of the per-image worst case. `clean_authentic` is used if no authentic image was attacked."""
    worst_case = select_worst_case(forgeries)
    evaluated = select_evaluated(worst_case)
    metric_array = _to_metric_array(evaluated)
    is_detected = np.array([row.outcome in DETECTED_OUTCOMES for row in evaluated], bool)
    outcome_counts = Counter(row.outcome for row in worst_case)
    authentic = select_worst_case(attacked_authentic) or clean_authentic
    image_level = compute_image_level(
        worst_case, authentic, clean_forgeries=False, clean_authentic=not attacked_authentic
    )
    # The map and the image-level decision must both fail on the same adversarial example.
    evaded_images = {row.image for row in forgeries if row.outcome == "hidden" and not row.flagged}
    return records.Scores(
        images=len(worst_case),
        found=int(is_detected.sum()),
        missed=outcome_counts["missed"],
        survived=outcome_counts["survived"],
        degraded=outcome_counts["degraded"],
        hidden=outcome_counts["hidden"],
        flooded=outcome_counts["flooded"],
        failed=outcome_counts["failed"],
        beaten=estimate_success_rate(worst_case),
        on_found=_compute_means(metric_array[is_detected]),
        all=_compute_means(metric_array),
        image_level=image_level.model_copy(update={"evaded": len(evaded_images)}),
    )


def compute_curve(rows: Sequence[Result], threat_model: ThreatModel) -> list[records.CurvePoint]:
    """Return the mean metrics as a function of the budget. An image with several rows contributes their minimum."""
    if threat_model.attacker == "everyday" or not rows:
        return []
    min_budget = 1 if threat_model.attacker == "black-box" else 0
    max_budget = max(threat_model.budget, max(row.gradients for row in rows))
    budgets = np.arange(min_budget, max_budget + 1)
    if max_budget > MAX_CURVE_POINTS:
        budgets = np.unique(np.geomspace(1, max_budget, MAX_CURVE_POINTS).round()).astype(int)

    def sample_curve(row: Result) -> NDArray[np.float64]:
        steps = np.array([(0, max(row.clean_kappa or 0, 0), row.clean_f1, 0), *row.curve])
        return steps[steps[:, 0].searchsorted(budgets, "right") - 1, 1:]

    image_curves = [np.minimum.reduce(list(map(sample_curve, image_rows))) for image_rows in group_by_image(rows)]
    return [
        records.CurvePoint(spent=budget, value=kappa, f1=f1, psnr=metrics.compute_psnr(mse) if mse else None)
        for budget, (kappa, f1, mse) in zip(budgets.tolist(), np.mean(image_curves, 0).tolist(), strict=True)
    ]


def _compute_monitor_flags(alarm_queries: Sequence[int | None]) -> records.MonitorFlags:
    alarms = [query for query in alarm_queries if query]
    return records.MonitorFlags(
        by_second_query=estimate_rate(alarms.count(2), len(alarm_queries)),
        ever=estimate_rate(len(alarms), len(alarm_queries)),
        median_query=float(np.median(alarms)) if alarms else None,
    )


def compute_monitor_scores(detected: Sequence[Result]) -> records.Monitors:
    """Return the detection rates of the stateful defenses, over the attacks that sent a second query."""
    sequences = [row for row in detected if row.queries > 1]
    return records.Monitors(
        sequences=len(sequences),
        monitor=_compute_monitor_flags([row.monitor_flags_at for row in sequences]),
        blacklight=_compute_monitor_flags([row.blacklight_flags_at for row in sequences]),
    )


def compute_post_processing_scores(
    detected: Sequence[Result], suffix: str, criterion: Criterion
) -> records.PostProcessingScores:
    """`suffix` is a key of `POST_PROCESSING`."""
    processed = [row.survival[suffix] for row in detected if row.survival]
    successes = [row.survival[suffix] for row in detected if row.survival and row.outcome in SUCCESS_OUTCOMES]
    comparable = [scores for scores in successes if criterion.is_detected(scores.clean_kappa or 0)]
    success_count = sum(criterion.is_success(scores.kappa or 0) for scores in comparable)
    return records.PostProcessingScores(
        clean=estimate_fraction([scores.clean_kappa for scores in processed]),
        attacked=estimate_fraction([scores.kappa for scores in processed]),
        comparable=len(comparable),
        still_beaten=estimate_rate(success_count, len(comparable)),
    )


def compute_subset_scores(rows: Sequence[Result]) -> records.Subset:
    clean = select_one_per_image(rows)
    by_attacker = group_results(rows, attrgetter("attacker"))
    by_attack = group_results(rows, attrgetter("attack"))
    worst_cases = {attacker: select_worst_case(group) for attacker, group in by_attacker.items() if attacker}
    return records.Subset(
        images=len(clean),
        found=len(select_detected(clean)),
        clean=estimate_fraction([row.clean_kappa for row in clean]),
        robust={attacker: estimate_fraction([row.kappa for row in group]) for attacker, group in worst_cases.items()},
        beaten={attacker: estimate_success_rate(group) for attacker, group in worst_cases.items()},
        attacks={attack: estimate_success_rate(group) for attack, group in by_attack.items()},
    )
