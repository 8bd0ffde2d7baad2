"""SurFree (Maho, Furon and Le Merrer, CVPR 2021), a decision-based attack: it uses only whether a query succeeds."""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn, idctn

from rlgc.attacks.interface import BlackBoxAttack, BlackBoxQueries, Target
from rlgc.attacks.stripes import get_stripe_shape
from rlgc.data.sample import Pixels
from rlgc.detectors.prediction import Prediction
from rlgc.threat_model import Goal

type Vector = NDArray[Any]
BLOCK_SIZE = 8
MAX_HISTORY_VALUES = 20_000_000


def _query_success(target: Target, perturbation: Vector) -> Generator[Pixels, Prediction, bool]:
    prediction = yield target.changed_by(np.rint(perturbation))
    clean = target.evaluate(Prediction(target.clean, target.clean_score))
    return target.criterion.reaches_goal(Goal.UNTARGETED, clean, target.evaluate(prediction))


def _compute_frequency_weights(image: Pixels) -> Vector:
    """Weight each low frequency of each 8×8 block by its amplitude in `image`."""
    padded = np.pad(image, [(0, -length % BLOCK_SIZE) for length in image.shape[:2]] + [(0, 0)], "edge")
    blocks = padded.reshape(len(padded) // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE, 3).astype(np.float32)
    low_frequencies = np.add.outer(range(BLOCK_SIZE), range(BLOCK_SIZE)) < BLOCK_SIZE
    amplitudes = np.abs(dctn(blocks, axes=(1, 3), norm="ortho"))
    return np.asarray(np.tanh(amplitudes) * low_frequencies[:, None, :, None])


def _normalize_vector(vector: Vector) -> Vector:
    return np.asarray(vector / max(np.linalg.norm(vector), 1e-12))


def _sample_direction(target: Target, frequency_weights: Vector, basis: list[Vector]) -> Vector:
    """Return a random unit vector that is orthogonal to `basis`."""
    coefficients = frequency_weights * target.rng.integers(-1, 2, frequency_weights.shape, np.int8)
    blocks = idctn(coefficients, axes=(1, 3), norm="ortho")
    height, width = target.mask.shape
    direction = blocks.reshape(len(blocks) * BLOCK_SIZE, -1, 3)[:height, :width]
    for vector in basis:
        direction = direction - np.vdot(direction, vector) * vector
    return _normalize_vector(direction)


def _build_circle(perturbation: Vector, direction: Vector) -> Callable[[float], Vector]:
    """Return the circle through 0 and `perturbation`, by angle. Each of its points has a smaller norm."""
    norm = np.linalg.norm(perturbation)
    return lambda angle: np.cos(angle) * (np.cos(angle) * perturbation + np.sin(angle) * norm * direction)


@dataclass(frozen=True)
class SurFree(BlackBoxAttack):
    name: str = "surfree"
    angles: tuple[float, ...] = (1.0, -1.0, 2 / 3, -2 / 3, 1 / 3, -1 / 3)
    """Tried in turn along each direction, as fractions of the maximum angle."""
    first_widest: float = np.pi / 6
    """The initial maximum angle."""
    narrowing: float = 0.98
    """The maximum angle's factor after a direction that fails, and its divisor after one that succeeds."""
    bisections: int = 3
    remembered_directions: int = 10
    minimizes_distortion = True

    def _bisect_path(
        self, target: Target, path: Callable[[float], Vector], success: float, failure: float
    ) -> Generator[Pixels, Prediction, Vector]:
        """Return the successful point of `path` that is nearest to the parameter `failure`."""
        for _ in range(self.bisections):
            middle = (success + failure) / 2
            if (yield from _query_success(target, path(middle))):
                success = middle
            else:
                failure = middle
        return path(success)

    def run(self, target: Target) -> BlackBoxQueries:
        height, width = target.mask.shape
        for restart_index in count():
            shape = get_stripe_shape(height, width, restart_index) if restart_index % 3 else target.image.shape
            signs = target.signs(*shape)
            if (yield from _query_success(target, signs)):
                break
        initial = np.broadcast_to(signs, target.image.shape).astype(np.float32)
        perturbation = yield from self._bisect_path(target, lambda scale: initial * scale, 1, 0)

        frequency_weights, max_angle = _compute_frequency_weights(target.image), self.first_widest
        history: deque[Vector] = deque(maxlen=min(self.remembered_directions, MAX_HISTORY_VALUES // initial.size))
        while True:
            direction = _sample_direction(target, frequency_weights, [_normalize_vector(perturbation), *history])
            history.append(direction)
            circle = _build_circle(perturbation, direction)
            for fraction in self.angles:
                if (yield from _query_success(target, circle(fraction * max_angle))):
                    wider_angle = (fraction + np.sign(fraction) / 3) * max_angle
                    perturbation = yield from self._bisect_path(target, circle, fraction * max_angle, wider_angle)
                    max_angle = min(max_angle / self.narrowing, 2 * self.first_widest)
                    break
            else:
                max_angle *= self.narrowing
