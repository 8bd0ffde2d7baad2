"""From each forgery's histograms and spectra to the diagnosis, whose size is independent of the data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from rlgc.evaluation.aggregation.estimates import estimate_fraction
from rlgc.evaluation.aggregation.worst_case import group_by_image, group_results, select_strongest
from rlgc.metrics import compute_kappa
from rlgc.storage.image_statistics import CLEAN, THRESHOLD_LOGITS, ImageStatistics
from rlgc.storage.result_log import is_complete
from rlgc.storage.results import MIN_OVER_SEGMENTATION_RECALL, Result
from rlgc.storage.summary import Condition, Diagnosis, ErrorAnalysis, Settings, Spectrum
from rlgc.threat_model import ATTACKERS, Criterion


def _compute_kappas(histograms: NDArray[Any]) -> NDArray[Any]:
    """Return kappa at each threshold, for N×2×bins `histograms`. A negative kappa counts as 0."""
    counts_above = histograms[..., ::-1].cumsum(2, dtype=float)[..., ::-1]
    false_positives, true_positives = counts_above[:, 0, 1:], counts_above[:, 1, 1:]
    actual_positives, total = counts_above[:, 1, :1], int(histograms[0].sum())
    return compute_kappa(true_positives, true_positives + false_positives, actual_positives, total).clip(0)


def _round_significant(values: NDArray[Any], digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]


@dataclass
class _ErrorAccumulator:
    """The running sums of one condition."""

    criterion: Criterion
    histogram_sum: Any = 0
    kappa_sum: Any = 0
    error_counts: Counter[str] = field(default_factory=Counter)
    precisions: list[float | None] = field(default_factory=list)
    recalls: list[float | None] = field(default_factory=list)

    def add_image(self, row: Result, histogram: NDArray[Any], kappas: NDArray[Any], prefix: str = "") -> None:
        """The metrics are those fields of `row` that start with `prefix`."""
        names = "kappa", "precision", "recall", "flagged_area"
        kappa, precision, recall, predicted_area = (getattr(row, prefix + name) for name in names)
        if self.criterion.is_detected(kappa):
            self.error_counts["detected"] += 1
        elif predicted_area <= row.mask_area:
            self.error_counts["missed"] += 1
        else:
            self.error_counts["over_segmented" if recall >= MIN_OVER_SEGMENTATION_RECALL else "mislocalized"] += 1
        self.precisions.append(precision if predicted_area else None)
        self.recalls.append(recall)
        self.histogram_sum += histogram / histogram.sum()
        self.kappa_sum += kappas

    def build_record(self) -> ErrorAnalysis:
        image_count = len(self.recalls)
        authentic_histogram, forged_histogram = self.histogram_sum / image_count
        return ErrorAnalysis(
            images=image_count,
            **self.error_counts,
            precision=estimate_fraction(self.precisions),
            recall=estimate_fraction(self.recalls),
            authentic_histogram=_round_significant(authentic_histogram, 6),
            forged_histogram=_round_significant(forged_histogram, 6),
            kappas=_round_significant(self.kappa_sum / image_count, 6),
        )


@dataclass
class _SpectrumAccumulator:
    image_count: int = 0
    power_sum: Any = 0
    chroma_sum: float = 0

    def add_image(self, power: NDArray[Any], chroma_fraction: float) -> None:
        self.image_count += 1
        self.power_sum += power.astype(float)
        self.chroma_sum += chroma_fraction

    def build_record(self) -> Spectrum:
        power = [_round_significant(row, 3) for row in self.power_sum / self.image_count]
        return Spectrum(images=self.image_count, power=power, chroma_fraction=self.chroma_sum / self.image_count)


def compute_diagnosis(
    forgeries: Sequence[Result], read_statistics: Callable[[str], ImageStatistics], settings: Settings
) -> Diagnosis | None:
    """Read one image's statistics at a time. Images on which any attack failed are left out."""
    errors: dict[Condition, _ErrorAccumulator] = defaultdict(lambda: _ErrorAccumulator(settings.criterion))
    spectra: dict[str, _SpectrumAccumulator] = defaultdict(_SpectrumAccumulator)
    for rows in filter(is_complete, group_by_image(forgeries)):
        statistics = read_statistics(rows[0].image)
        histograms = statistics.histograms
        kappas = dict(zip(histograms, _compute_kappas(np.stack(list(histograms.values()))), strict=True))
        errors["clean"].add_image(rows[0], histograms[CLEAN], kappas[CLEAN], prefix="clean_")
        headline_rows = (row for row in rows if row.attacker and row.epsilon in (None, settings.epsilon))
        for attacker, attacked_rows in group_results(headline_rows, attrgetter("attacker")).items():
            strongest = select_strongest(attacked_rows)
            min_kappas = np.minimum.reduce([kappas[row.attack] for row in attacked_rows])
            errors[attacker].add_image(strongest, histograms[strongest.attack], min_kappas)
        for attack, power in statistics.spectra.items():
            spectra[attack].add_image(power, float(statistics.chroma_fractions[attack]))
    if not errors:
        return None
    conditions: tuple[Condition, ...] = ("clean", *ATTACKERS)
    return Diagnosis(
        thresholds=expit(THRESHOLD_LOGITS + logit(settings.threshold)).tolist(),
        errors={condition: errors[condition].build_record() for condition in conditions if condition in errors},
        spectra={attack: spectra[attack].build_record() for attack in settings.attacks if attack in spectra},
    )
