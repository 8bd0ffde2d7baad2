"""Threat models, attack goals, and the one definition of attack success."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from rlgc.metrics import ConfusionCounts

Attacker = Literal["everyday", "black-box", "white-box"]
ATTACKERS: tuple[Attacker, ...] = get_args(Attacker)

Outcome = Literal["missed", "survived", "degraded", "hidden", "flooded", "clear", "false-alarm", "framed", "failed"]
SUCCESS_OUTCOMES = ("hidden", "flooded")
DETECTED_OUTCOMES = (*SUCCESS_OUTCOMES, "degraded", "survived")


class Goal(Enum):
    """The condition at which an attack may stop."""

    UNTARGETED = auto()
    """Attack success, by evasion or by false positives."""
    EVASION = auto()
    """Evasion of the map and of the image-level score."""
    MIN_KAPPA = auto()
    """A negligible kappa."""
    FALSE_POSITIVE = auto()
    """An authentic image that is predicted positive."""


@dataclass(frozen=True)
class ThreatModel:
    """The limits of one attack on one image."""

    attacker: Attacker
    epsilon: int | None
    """The L-inf bound in 8-bit pixel values. None for corruptions, which have no bound."""
    budget: int
    """The number of queries, the clean image's included; for the white-box attacker, of gradients."""
    full_budget: bool = False
    """Whether the attack continues after it has reached its goal."""


@dataclass(frozen=True)
class Evaluation:
    """One prediction, compared with the true mask."""

    counts: ConfusionCounts
    score: float | None
    """The detector's image-level score, if it gives one."""
    predicted_positive: bool
    """The image-level decision."""

    @property
    def kappa(self) -> float:
        """Kappa, with a negative value counted as 0."""
        return max(self.counts.kappa, 0.0)

    @property
    def positive_by_score(self) -> bool:
        return self.predicted_positive and self.score is not None


@dataclass(frozen=True)
class Criterion:
    """The thresholds that define each outcome. The field names are keys of summary.json."""

    found: float = 0.5
    """The minimum kappa of a detected forgery."""
    beaten: float = 0.1
    """The maximum kappa of a successful attack."""
    negligible: float = 0.003
    """The kappa at which `Goal.MIN_KAPPA` is reached."""
    flagged_area: float = 0.01
    """Without a score, an image is predicted positive when a larger fraction of its pixels is."""
    score_threshold: float = 0.5
    false_positive_tolerance: float = 0.05
    """The maximum rise in the pixel false positive rate for a success to count as evasion."""

    def evaluate(self, probabilities: NDArray[np.float32], score: float | None, mask: NDArray[np.bool_]) -> Evaluation:
        return self.evaluate_counts(ConfusionCounts.from_map(probabilities, mask), score)

    def evaluate_counts(self, counts: ConfusionCounts, score: float | None) -> Evaluation:
        if score is None:
            return Evaluation(counts, None, counts.predicted_positive_fraction > self.flagged_area)
        return Evaluation(counts, score, score > self.score_threshold)

    def is_detected(self, kappa: float) -> bool:
        return kappa >= self.found

    def is_success(self, kappa: float) -> bool:
        return kappa <= self.beaten

    def _evades_map(self, clean: Evaluation, attacked: Evaluation) -> bool:
        false_positive_rise = attacked.counts.false_positive_rate - clean.counts.false_positive_rate
        return (
            self.is_success(attacked.kappa)
            and attacked.counts.predicted_positives <= clean.counts.predicted_positives
            and false_positive_rise <= self.false_positive_tolerance
        )

    def classify_outcome(self, clean: Evaluation, attacked: Evaluation) -> Outcome:
        if not clean.counts.actual_positives:
            if clean.predicted_positive:
                return "false-alarm"
            return "framed" if attacked.predicted_positive else "clear"
        if not self.is_detected(clean.kappa):
            return "missed"
        if self.is_success(attacked.kappa):
            return "hidden" if self._evades_map(clean, attacked) else "flooded"
        return "survived" if self.is_detected(attacked.kappa) else "degraded"

    def is_adverse(self, clean: Evaluation, attacked: Evaluation) -> bool:
        """Return whether `attacked` counts against the detector in any way, and so needs rescoring."""
        evades_score = clean.positive_by_score and not attacked.predicted_positive
        defeats_map = self.is_success(attacked.kappa) and not self.is_success(clean.kappa)
        return evades_score or defeats_map or self.classify_outcome(clean, attacked) == "framed"

    def reaches_goal(self, goal: Goal, clean: Evaluation, attacked: Evaluation) -> bool:
        if goal is Goal.FALSE_POSITIVE:
            return attacked.predicted_positive
        if goal is Goal.MIN_KAPPA:
            return attacked.kappa <= self.negligible
        if self._evades_map(clean, attacked):
            return not attacked.positive_by_score
        return goal is Goal.UNTARGETED and self.is_success(attacked.kappa)

    def measure_goal_distance(self, goal: Goal, clean: Evaluation, attacked: Evaluation) -> tuple[int, float]:
        """Return a sort key for the candidates of one attack. Lower is better; tier 0 has reached `goal`."""
        if goal is Goal.FALSE_POSITIVE:
            confidence = attacked.score or attacked.counts.predicted_positive_fraction
            return int(not attacked.predicted_positive), -confidence
        if self.reaches_goal(goal, clean, attacked):
            return 0, attacked.kappa
        if goal is not Goal.MIN_KAPPA and self._evades_map(clean, attacked):
            return 1, attacked.score or 0.0
        return 2, attacked.kappa
