"""The mean difference between two detectors on the same images, with its sampling error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

CONFIDENCE = 0.95
"""One-sided."""


@dataclass(frozen=True)
class MeanDifference:
    mean: float
    standard_error: float
    photo_count: int

    @property
    def margin(self) -> float:
        """The distance from the mean to its one-sided Student's t bound. It needs at least two photos."""
        return float(stdtrit(self.photo_count - 1, CONFIDENCE)) * self.standard_error


def estimate_mean_difference(first: Sequence[float], second: Sequence[float], photos: ArrayLike) -> MeanDifference:
    """Estimate the mean of `first` minus `second`, which have one value for each image.

    `photos` identifies the source photo of each image. Images of one photo are correlated, so the standard error is
    clustered by photo. For one photo it is 0.
    """
    differences = np.subtract(first, second, dtype=float)
    _, photo_indices = np.unique(np.asarray(photos), return_inverse=True)
    photo_residuals = np.bincount(photo_indices, differences - differences.mean())
    photo_count = len(photo_residuals)
    variance = photo_count / max(1, photo_count - 1) * np.square(photo_residuals).sum()
    return MeanDifference(float(differences.mean()), math.sqrt(variance) / len(differences), photo_count)
