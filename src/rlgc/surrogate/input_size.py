"""Estimates, from a detector's maps alone, the size to which it resizes its input.

A decoder predicts on a grid of cells, and interpolates between them. So the curvature of its logits is periodic, with
one cycle per cell. The input size is that cell count times one of a few strides.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_CELL_COUNT = 7
NORMALIZATION_WIDTH = 17
MIN_PEAK_FRACTION = 0.7
"""Harmonics can be as strong as the fundamental, so the lowest frequency that reaches this of the maximum counts."""


def _compute_curvature_spectrum(logits: Tensor) -> Tensor:
    """Return the amplitude at each number of cycles along the last axis, independent of the maps' content."""
    curvatures = F.pad(logits.diff(n=2).abs(), (1, 1))
    local_means = F.avg_pool2d(curvatures, (1, NORMALIZATION_WIDTH), 1, (0, NORMALIZATION_WIDTH // 2))
    profile = (curvatures / (local_means + 1e-6)).mean((0, 1, 2))
    amplitudes: Tensor = torch.fft.rfft(profile - profile.mean(), norm="forward").abs()
    return amplitudes


def estimate_cell_count(logits: Tensor) -> int:
    """Return the number of decoder cells along a side of the N×1×H×W `logits`."""
    horizontal, vertical = (_compute_curvature_spectrum(maps.cpu()) for maps in (logits, logits.mT))
    frequency_count = min(len(horizontal), len(vertical))
    amplitudes = (horizontal[:frequency_count] + vertical[:frequency_count])[MIN_CELL_COUNT:]
    is_peak = amplitudes >= MIN_PEAK_FRACTION * amplitudes.max()
    return MIN_CELL_COUNT + int(is_peak.int().argmax())
