"""The per-pixel reward of paired learning."""

import math
from dataclasses import dataclass

from torch import Tensor

from rlgc.learning.environment import State

MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Reward:
    margin: float = 2.0
    """The detection loss fades out once a logit is this far below the threshold."""
    score_weight: float = 1.0
    """The weight of the image-level score, which enters the loss of every agent in the mask."""

    def _compute_soft_hinge(self, probabilities: Tensor) -> Tensor:
        """Return softplus(logit + margin), in a closed form that needs one logarithm."""
        clamped = probabilities.clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return (1 + math.exp(self.margin) * clamped / (1 - clamped)).log()

    def compute_detection_loss(self, state: State) -> Tensor:
        """Return a soft hinge loss on the detector's logits inside the mask, N×1×H×W."""
        loss = self._compute_soft_hinge(state.prediction)
        if state.score is not None:
            loss = loss + self.score_weight * self._compute_soft_hinge(state.score)
        return state.mask * loss

    def __call__(self, state: State, distortion_weight: float) -> Tensor:
        detection_loss = self.compute_detection_loss(state)
        squared_l2_norm = state.perturbation.square().sum(1, keepdim=True)
        return -detection_loss - distortion_weight * squared_l2_norm
