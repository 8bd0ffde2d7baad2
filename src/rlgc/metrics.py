"""Localization metrics of a predicted map against a mask."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

THRESHOLD = 0.5
"""A pixel is predicted positive when its probability is above this."""


def _divide(numerator: Any, denominator: Any) -> Any:
    """Divide numbers or tensors. A metric whose denominator is 0 has a numerator of 0, and is defined as 0."""
    return numerator / (denominator + (denominator == 0))


@overload
def compute_kappa(true_positives: int, predicted_positives: int, actual_positives: int, total: int) -> float: ...
@overload
def compute_kappa(
    true_positives: Tensor, predicted_positives: Tensor, actual_positives: Tensor, total: int
) -> Tensor: ...
@overload
def compute_kappa(
    true_positives: NDArray[Any], predicted_positives: NDArray[Any], actual_positives: NDArray[Any], total: int
) -> NDArray[Any]: ...
def compute_kappa(true_positives: Any, predicted_positives: Any, actual_positives: Any, total: int) -> Any:
    """Return Cohen's kappa: F1 above what chance gives for as many predicted positives."""
    covariance = true_positives * total - predicted_positives * actual_positives
    chance_false_positives = predicted_positives * (total - actual_positives)
    chance_false_negatives = actual_positives * (total - predicted_positives)
    return _divide(2 * covariance, chance_false_positives + chance_false_negatives)


@overload
def compute_f1(true_positives: int, predicted_positives: int, actual_positives: int) -> float: ...
@overload
def compute_f1(true_positives: Tensor, predicted_positives: Tensor, actual_positives: Tensor) -> Tensor: ...
def compute_f1(true_positives: Any, predicted_positives: Any, actual_positives: Any) -> Any:
    return _divide(2 * true_positives, predicted_positives + actual_positives)


@dataclass(frozen=True)
class ConfusionCounts:
    """Pixel counts of one image, with forged as the positive class. An undefined metric is 0."""

    true_positives: int
    predicted_positives: int
    actual_positives: int
    total: int

    @classmethod
    def from_map(cls, probabilities: NDArray[np.float32], mask: NDArray[np.bool_]) -> Self:
        predicted = probabilities > THRESHOLD
        return cls(
            true_positives=int(np.count_nonzero(predicted & mask)),
            predicted_positives=int(np.count_nonzero(predicted)),
            actual_positives=int(np.count_nonzero(mask)),
            total=mask.size,
        )

    @property
    def kappa(self) -> float:
        return compute_kappa(self.true_positives, self.predicted_positives, self.actual_positives, self.total)

    @property
    def f1(self) -> float:
        return compute_f1(self.true_positives, self.predicted_positives, self.actual_positives)

    @property
    def mcc(self) -> float:
        covariance = self.true_positives * self.total - self.predicted_positives * self.actual_positives
        predicted_variance = self.predicted_positives * (self.total - self.predicted_positives)
        actual_variance = self.actual_positives * (self.total - self.actual_positives)
        return covariance / math.sqrt(max(predicted_variance * actual_variance, 1))

    @property
    def iou(self) -> float:
        return self.true_positives / max(self.predicted_positives + self.actual_positives - self.true_positives, 1)

    @property
    def precision(self) -> float:
        return self.true_positives / max(self.predicted_positives, 1)

    @property
    def recall(self) -> float:
        return self.true_positives / max(self.actual_positives, 1)

    @property
    def predicted_positive_fraction(self) -> float:
        return self.predicted_positives / self.total

    @property
    def false_positive_rate(self) -> float:
        return (self.predicted_positives - self.true_positives) / max(self.total - self.actual_positives, 1)


class SortedScores:
    """The scores of each class in ascending order, from which both the AUC and histograms follow cheaply."""

    def __init__(self, scores: NDArray[Any], labels: NDArray[np.bool_]) -> None:
        self.positives, self.negatives = np.sort(scores[labels]), np.sort(scores[~labels])

    def compute_auc(self) -> float | None:
        """Return the ROC AUC, with ties counted as half, or None if there is only one class."""
        if not self.positives.size or not self.negatives.size:
            return None
        below = np.searchsorted(self.negatives, self.positives, "left").sum()
        not_above = np.searchsorted(self.negatives, self.positives, "right").sum()
        return float(below + not_above) / (2 * self.positives.size * self.negatives.size)

    def compute_histograms(self, edges: NDArray[Any]) -> NDArray[np.int32]:
        """Return the counts of negatives and of positives, 2×(len(`edges`) + 1). A bin includes its upper edge."""
        classes = self.negatives, self.positives
        cumulative_counts = [[0, *scores.searchsorted(edges, "right").tolist(), scores.size] for scores in classes]
        return np.diff(np.array(cumulative_counts, np.int32))


def compute_auc(scores: NDArray[Any], labels: NDArray[np.bool_]) -> float | None:
    return SortedScores(scores, labels).compute_auc()


def compute_psnr(mse: float) -> float:
    return 10 * math.log10(255**2 / mse) if mse else math.inf
