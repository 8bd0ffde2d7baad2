"""Distortion metrics of a perturbed image against its original, both uint8 H×W×3."""

import math
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

SSIM_WINDOW = 7
SSIM_TILE_SIZE = 512


@dataclass(frozen=True)
class Distortion:
    mse: float
    linf_norm: int
    rms_in_mask: float | None
    ssim: float

    @classmethod
    def from_images(cls, original: NDArray[np.uint8], perturbed: NDArray[np.uint8], mask: NDArray[np.bool_]) -> Self:
        squared_error_in_mask = cv2.norm(original, perturbed, cv2.NORM_L2SQR, mask.astype(np.uint8))
        value_count_in_mask = 3 * np.count_nonzero(mask)
        return cls(
            mse=cv2.norm(original, perturbed, cv2.NORM_L2SQR) / original.size,
            linf_norm=int(cv2.norm(original, perturbed, cv2.NORM_INF)),
            rms_in_mask=math.sqrt(squared_error_in_mask / value_count_in_mask) if value_count_in_mask else None,
            ssim=compute_ssim(original, perturbed),
        )


def _sum_windows(values: NDArray[Any], depth: int) -> NDArray[Any]:
    return cv2.boxFilter(values, depth, (SSIM_WINDOW, SSIM_WINDOW), normalize=False)


def _multiply(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    return cv2.multiply(first, second, dtype=cv2.CV_32F)


def _square_difference(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    difference = cv2.absdiff(first, second)
    return _multiply(difference, difference)


def _sum_ssim_deficits(original: NDArray[np.uint8], perturbed: NDArray[np.uint8]) -> float:
    """Return the sum of 1 − SSIM over all whole windows, averaged over the channels.

    With sums for means, and x² + y² = 2xy + (x − y)², each factor of SSIM is 1 − error / (2 · product + error + c).
    The arithmetic is in place, since allocating these arrays takes longer than filling them.
    """
    count, radius = SSIM_WINDOW**2, SSIM_WINDOW // 2
    original_sums, perturbed_sums = _sum_windows(original, cv2.CV_16U), _sum_windows(perturbed, cv2.CV_16U)
    mean_product, mean_error = (
        _multiply(original_sums, perturbed_sums),
        _square_difference(original_sums, perturbed_sums),
    )
    covariance = _sum_windows(_multiply(original, perturbed), cv2.CV_32F)
    covariance *= count
    covariance -= mean_product
    error_variance = _sum_windows(_square_difference(original, perturbed), cv2.CV_32F)
    error_variance *= count
    error_variance -= mean_error

    luminance_constant, structure_constant = (0.01 * 255 * count) ** 2, (0.03 * 255) ** 2 * count * (count - 1)
    mean_error /= cv2.addWeighted(mean_product, 2, mean_error, 1, luminance_constant, dst=mean_product)
    error_variance /= cv2.addWeighted(covariance, 2, error_variance, 1, structure_constant, dst=covariance)
    luminance_loss, structure_loss = mean_error, error_variance
    structure_loss *= np.subtract(1, luminance_loss, out=mean_product)
    structure_loss += luminance_loss
    return sum(cv2.sumElems(structure_loss[radius:-radius, radius:-radius])) / 3


def compute_ssim(original: NDArray[np.uint8], perturbed: NDArray[np.uint8]) -> float:
    """Return SSIM with scikit-image's defaults. Unperturbed windows score 1, so they are skipped."""
    margin = SSIM_WINDOW - 1
    row_count, column_count = original.shape[0] - margin, original.shape[1] - margin
    deficit = 0.0
    for top in range(0, row_count, SSIM_TILE_SIZE):
        for left in range(0, column_count, SSIM_TILE_SIZE):
            tile = np.s_[top : top + SSIM_TILE_SIZE + margin, left : left + SSIM_TILE_SIZE + margin]
            differences = cv2.absdiff(original[tile], perturbed[tile])
            x, y, width, height = cv2.boundingRect(differences.reshape(len(differences), -1))
            if width:
                rows = slice(max(y - margin, 0), y + height + margin)
                columns = slice(max(x // 3 - margin, 0), (x + width + 2) // 3 + margin)
                deficit += _sum_ssim_deficits(original[tile][rows, columns], perturbed[tile][rows, columns])
    return float(1 - deficit / (row_count * column_count))
