"""Rates and means with their 95% confidence intervals."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from rlgc import metrics
from rlgc.storage.summary import Estimate

Z = 1.959963984540054
"""The 97.5% quantile of the standard normal distribution."""


def estimate_rate(count: int, total: int) -> Estimate:
    """Return `count / total` with its Wilson score interval."""
    if not total:
        return Estimate()
    center = (count + Z**2 / 2) / (total + Z**2)
    half_width = Z * math.sqrt(count * (total - count) / total + Z**2 / 4) / (total + Z**2)
    return Estimate(value=count / total, low=max(0, center - half_width), high=min(1, center + half_width))


def estimate_mean(values: ArrayLike | list[float | None], minimum: float = 0, maximum: float = math.inf) -> Estimate:
    """Return the mean with its Student's t interval, skipping None and NaN.

    The values and the interval are clipped to [`minimum`, `maximum`], so a negative kappa counts as 0.
    """
    samples = np.asarray(values, float)
    samples = samples[~np.isnan(samples)].clip(minimum, maximum)
    if len(samples) < 2:
        return Estimate(value=float(samples[0]) if len(samples) else None)
    mean = float(samples.mean())
    standard_error = samples.std(ddof=1) / math.sqrt(len(samples))
    half_width = float(stdtrit(len(samples) - 1, 0.975) * standard_error)
    return Estimate(value=mean, low=max(minimum, mean - half_width), high=min(maximum, mean + half_width))


def estimate_fraction(values: ArrayLike | list[float | None]) -> Estimate:
    """Return the mean of a metric whose range is [0, 1]."""
    return estimate_mean(values, maximum=1)


def convert_mse_to_psnr(mse: Estimate) -> Estimate:
    value, low, high = (metrics.compute_psnr(bound) if bound else None for bound in (mse.value, mse.high, mse.low))
    return Estimate(value=value, low=low, high=high)
