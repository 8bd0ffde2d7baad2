"""From candidates to rows of results. These functions run in worker threads."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlgc.data.corruptions import resize_image
from rlgc.data.sample import Sample
from rlgc.distortion import Distortion
from rlgc.evaluation.engine.attempt import Attempt, Candidate
from rlgc.evaluation.plan import AttackConfig
from rlgc.metrics import SortedScores, compute_psnr
from rlgc.storage.image_statistics import CLEAN, THRESHOLDS
from rlgc.storage.results import NO_ATTACK, PostProcessedScores, Result
from rlgc.threat_model import Criterion

type Histograms = NDArray[np.int32] | None
"""Of the map's values on authentic and on forged pixels. None for an authentic image."""


def _describe_attack(config: AttackConfig) -> dict[str, Any]:
    threat_model = config.threat_model
    return {"attack": config.attack.name, "attacker": threat_model.attacker, "epsilon": threat_model.epsilon}


def _compute_metrics(sample: Sample, candidate: Candidate) -> tuple[dict[str, Any], Histograms]:
    evaluation, counts = candidate.evaluation, candidate.evaluation.counts
    metrics: dict[str, Any] = {
        "score": evaluation.score,
        "flagged": evaluation.predicted_positive,
        "flagged_area": counts.predicted_positive_fraction,
        "false_alarm_area": counts.false_positive_rate,
    }
    if not counts.actual_positives:
        return metrics, None
    scores = SortedScores(candidate.prediction.map, sample.mask)
    metrics.update(kappa=counts.kappa, f1=counts.f1, iou=counts.iou, mcc=counts.mcc)
    metrics.update(precision=counts.precision, recall=counts.recall, auc=scores.compute_auc())
    return metrics, scores.compute_histograms(THRESHOLDS)


def _describe_sample(sample: Sample) -> dict[str, Any]:
    mask_area = np.count_nonzero(sample.mask) / sample.mask.size
    return {"inpainter": sample.inpainter, "source": sample.source, "mask_area": float(mask_area)}


def build_failure_row(sample: Sample, config: AttackConfig | None, error: str) -> Result:
    row = Result(sample.name, NO_ATTACK, "failed", error=error, **_describe_sample(sample))
    return replace(row, **_describe_attack(config)) if config else row


def build_clean_row(sample: Sample, clean: Candidate, criterion: Criterion) -> tuple[Result, Histograms]:
    """Return the row without an attack. All of an image's rows share its `clean_` columns."""
    metrics, histograms = _compute_metrics(sample, clean)
    clean_metrics = {f"clean_{name}": value for name, value in metrics.items()}
    outcome = criterion.classify_outcome(clean.evaluation, clean.evaluation)
    row = Result(sample.name, NO_ATTACK, outcome, queries=1, **_describe_sample(sample), **metrics, **clean_metrics)
    return row, histograms


def build_attack_row(attempt: Attempt, post_processed: dict[str, PostProcessedScores]) -> tuple[Result, Histograms]:
    subject, best = attempt.subject, attempt.best
    sample = subject.sample
    distortion = Distortion.from_images(sample.image, resize_image(best.pixels, *sample.mask.shape), sample.mask)
    replay = attempt.monitor_replay
    monitor_alert, blacklight_alert = replay.find_first_alerts() if replay else (None, None)
    metrics, histograms = (
        ({}, subject.statistics.histograms.get(CLEAN)) if best is subject.clean else _compute_metrics(sample, best)
    )
    row = replace(
        subject.clean_row,
        **_describe_attack(attempt.config),
        **metrics,
        outcome=attempt.criterion.classify_outcome(subject.clean.evaluation, best.evaluation),
        queries=attempt.query_count,
        gradients=attempt.gradient_count,
        psnr=compute_psnr(distortion.mse),
        mse=distortion.mse,
        ssim=distortion.ssim,
        largest_change=distortion.linf_norm,
        rms_in_mask=distortion.rms_in_mask,
        monitor_flags_at=monitor_alert,
        blacklight_flags_at=blacklight_alert,
        survival=post_processed or None,
        curve=tuple(attempt.curve),
    )
    return row, histograms
