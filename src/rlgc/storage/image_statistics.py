"""The histograms and spectra of one forgery. They wait on disk for the summary, so that memory does not grow."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

THRESHOLD_LOGITS = 0.05 / 0.14 * np.sinh(0.14 * np.arange(-32, 33))
"""Steps of 0.05 around the detector's threshold, and wider ones up to ±15.7, where float32 saturates."""
THRESHOLDS = (1 / (1 + np.exp(-THRESHOLD_LOGITS))).astype(np.float32)
"""The bin edges of every histogram of a map."""
CLEAN = ""
"""The key of the clean histogram, which no attack can have as its name."""


@dataclass(frozen=True)
class ImageStatistics:
    """Each mapping is by attack name, at the largest epsilon."""

    histograms: dict[str, NDArray[Any]] = field(default_factory=dict)
    """As `SortedScores.compute_histograms` returns them."""
    spectra: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Of the successful epsilon-bounded attacks."""
    chroma_fractions: dict[str, NDArray[Any]] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        return save({f"{kind}/{name}": array for kind, arrays in vars(self).items() for name, array in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> ImageStatistics:
        arrays_by_kind: dict[str, dict[str, NDArray[Any]]] = {kind.name: {} for kind in fields(cls)}
        for key, array in load(content).items():
            kind, _, name = key.partition("/")
            arrays_by_kind[kind][name] = array
        return cls(**arrays_by_kind)
