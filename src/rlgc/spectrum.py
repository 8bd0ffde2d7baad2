"""The power spectrum of a perturbation, by Welch's method, at a resolution that is independent of the image size."""

import cv2
import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 32
MAX_BLOCK_COUNT = 12
"""Only this many blocks are transformed, spread evenly over those that are perturbed."""
_HANN = np.sin(np.pi * (np.arange(BLOCK_SIZE, dtype=np.float32) + 0.5) / BLOCK_SIZE) ** 2
WINDOW = np.outer(_HANN, _HANN)


def _select_blocks(original: NDArray[np.uint8], perturbed: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return N×3×`BLOCK_SIZE`×`BLOCK_SIZE` blocks of the perturbation. Those at the border are padded with zeros."""
    differences = cv2.absdiff(original, perturbed).reshape(len(original), -1)
    row_maxima = np.stack([differences[top : top + BLOCK_SIZE].max(0) for top in range(0, len(original), BLOCK_SIZE)])
    block_maxima = np.maximum.reduceat(row_maxima, range(0, row_maxima.shape[1], 3 * BLOCK_SIZE), axis=1)
    corners = BLOCK_SIZE * np.argwhere(block_maxima)
    corners = corners[np.linspace(0, len(corners) - 1, min(len(corners), MAX_BLOCK_COUNT)).astype(int)]
    blocks = np.zeros((len(corners), 3, BLOCK_SIZE, BLOCK_SIZE), np.float32)
    for block, (top, left) in zip(blocks, corners, strict=True):
        box = np.s_[top : top + BLOCK_SIZE, left : left + BLOCK_SIZE]
        values = (perturbed[box].astype(np.float32) - original[box]).transpose(2, 0, 1)
        block[:, : values.shape[1], : values.shape[2]] = values
    return blocks


def compute_spectrum(original: NDArray[np.uint8], perturbed: NDArray[np.uint8]) -> tuple[NDArray[np.float32], float]:
    """Return the power spectrum of the difference of two unequal images, and the fraction of its energy in chroma.

    The spectrum is summed over the channels, has a mean of 1, and has frequency zero at its center.
    """
    blocks = _select_blocks(original, perturbed) * WINDOW
    planes = blocks.reshape(-1, BLOCK_SIZE, BLOCK_SIZE)
    transforms = np.stack([cv2.dft(plane, flags=cv2.DFT_COMPLEX_OUTPUT) for plane in planes])  # Faster than NumPy's.
    power = np.fft.fftshift(np.square(transforms).sum(0).sum(2))
    gray_energy = 3 * np.square(blocks.mean(1)).sum()
    return power / power.mean(), float(1 - gray_energy / np.square(blocks).sum())


def compute_frequencies() -> NDArray[np.float64]:
    """Return the radial frequency of each entry of a spectrum, in cycles per pixel."""
    frequencies = np.fft.fftshift(np.fft.fftfreq(BLOCK_SIZE))
    return np.asarray(np.hypot(frequencies[:, None], frequencies))
