"""ROC and precision-recall curves from the stored histograms of a map's values."""

from itertools import accumulate, pairwise

from rlgc.storage.summary import ErrorAnalysis

type Point = tuple[float, float]
MAX_RECALL_STEP = 0.02


def _count_positives(errors: ErrorAnalysis) -> list[Point]:
    """Return the false and true positives, as fractions of all pixels, for thresholds from above 1 to below 0."""
    histograms = errors.authentic_histogram, errors.forged_histogram
    false_positives, true_positives = (accumulate(reversed(histogram), initial=0.0) for histogram in histograms)
    return list(zip(false_positives, true_positives, strict=True))


def compute_roc_curve(errors: ErrorAnalysis) -> list[Point]:
    """Return (false positive rate, true positive rate) by decreasing threshold."""
    counts = _count_positives(errors)
    negatives, positives = counts[-1]
    return [(false / negatives if negatives else 0, true / positives) for false, true in counts]


def compute_precision_recall_curve(errors: ErrorAnalysis) -> list[Point]:
    """Return (recall, precision) by decreasing threshold.

    Between distant thresholds the counts are interpolated, since a straight line would overstate precision.
    """
    counts = _count_positives(errors)
    _, positives = counts[-1]
    points = []
    for (start_false, start_true), (end_false, end_true) in pairwise(counts):
        step_count = 1 + int((end_true - start_true) / positives / MAX_RECALL_STEP)
        for step in range(1, step_count + 1):
            false = start_false + (end_false - start_false) * step / step_count
            true = start_true + (end_true - start_true) * step / step_count
            if true + false:
                points.append((true / positives, true / (true + false)))
    return points
