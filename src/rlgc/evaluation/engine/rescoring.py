"""Querying the detector again wherever one prediction could mislead the verdict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rlgc.data.sample import Sample
from rlgc.detectors.adapter import resize_maps
from rlgc.detectors.checks.runner import DEFAULT_CHECK_SETTINGS, require_same_prediction
from rlgc.detectors.checks.samples import compute_max_difference
from rlgc.detectors.detector import CallPurpose, Detector
from rlgc.detectors.prediction import Predictions
from rlgc.errors import DetectorCrash
from rlgc.evaluation.engine.attempt import Attempt, Candidate, Decision
from rlgc.evaluation.engine.batch_metrics import evaluate_batch
from rlgc.evaluation.engine.scheduler import Reply, Request, Task
from rlgc.metrics import THRESHOLD, ConfusionCounts
from rlgc.threat_model import Criterion, Evaluation

BORDERLINE_MARGIN = 1e-3
"""A probability this close to its threshold could lie on the other side in another batch."""
DISPUTED_DRAW_COUNT = 20
"""The further draws from a random detector whose first draws disagree."""

type Decide = Callable[[Evaluation], Decision]


def build_candidates(criterion: Criterion, images: Tensor, predictions: Predictions, masks: Tensor) -> list[Candidate]:
    """Evaluate `predictions`, whose maps are first brought to the size of `masks`."""
    maps = resize_maps(predictions.maps, masks.shape[2:])
    evaluations = evaluate_batch(criterion, Predictions(maps, predictions.scores), masks)
    return list(map(Candidate, images, maps[:, 0], evaluations, strict=True))


def predict_candidates(
    criterion: Criterion, image: Tensor, mask: Tensor, purpose: CallPurpose, count: int = 1
) -> Task[list[Candidate]]:
    """Request `count` predictions of one image. A crash of the detector is raised."""
    images = image.expand(count, -1, -1, -1)
    reply: Reply = yield Request(images, purpose)
    for error in reply.errors.values():
        raise DetectorCrash(error)
    return build_candidates(criterion, images, reply.predictions, mask.expand(count, -1, -1, -1))


def _bound_evaluation(criterion: Criterion, candidate: Candidate) -> Iterator[Evaluation]:
    """Yield the extreme evaluations, in which every borderline pixel is a true or a false positive more, or fewer."""
    (probabilities, score), counts = candidate.prediction, candidate.evaluation.counts
    is_borderline = (probabilities > THRESHOLD - BORDERLINE_MARGIN) & (probabilities < THRESHOLD + BORDERLINE_MARGIN)
    borderline_count = int(np.count_nonzero(is_borderline))
    for sign in (-1, 1):
        predicted_positives = counts.predicted_positives + sign * borderline_count
        for true_positives in {counts.true_positives, counts.true_positives + sign * borderline_count}:
            shifted = ConfusionCounts(true_positives, predicted_positives, counts.actual_positives, counts.total)
            yield criterion.evaluate_counts(shifted, score and score + sign * BORDERLINE_MARGIN)


@dataclass(frozen=True)
class Rescorer:
    detector: Detector
    enabled: bool
    """False where there will be no verdict. A white-box result is rescored all the same."""

    def _decide(self, clean: Evaluation | None, evaluation: Evaluation) -> Decision:
        return self.detector.criterion.classify_outcome(clean or evaluation, evaluation), evaluation.predicted_positive

    def _predict_again(self, candidate: Candidate, mask: Tensor, count: int = 1) -> Task[list[Candidate]]:
        return predict_candidates(self.detector.criterion, candidate.image, mask, "rescoring", count)

    def rescore_clean(self, sample: Sample, mask: Tensor, clean: Candidate) -> Task[Candidate]:
        """A false negative must repeat, or it could be a swallowed timeout."""
        if not self.enabled:
            return clean
        decide = partial(self._decide, None)
        outcome, _ = decide(clean.evaluation)
        if self.detector.io_config.random:
            if outcome == "missed":
                return (yield from self._select_median(clean, mask, decide, lambda evaluation: evaluation.kappa))
            return clean
        if outcome == "missed":
            yield from self._require_repeatable(sample.name, clean, mask, decide)
        return self._resolve_borderline(clean, mask, decide)

    def rescore_best(self, attempt: Attempt) -> Task[None]:
        """Replace the best candidate's prediction by the one that the result will report."""
        subject, best, attacker = attempt.subject, attempt.best, attempt.config.threat_model.attacker
        if best is subject.clean or attempt.is_rescored:
            return
        decide = partial(self._decide, subject.clean.evaluation)
        is_adverse = partial(self.detector.criterion.is_adverse, subject.clean.evaluation)
        random = self.detector.io_config.random
        # A forward pass with gradients differs from an ordinary one, and a random detector's best draw is biased.
        if attacker == "white-box" or (random and attacker == "black-box" and not is_adverse(best.evaluation)):
            (best,) = yield from self._predict_again(best, subject.mask)
        if self.enabled and random and is_adverse(best.evaluation):
            best = yield from self._select_median(best, subject.mask, decide, attempt.measure_goal_distance)
        elif self.enabled and not random:
            if is_adverse(best.evaluation) and not self._is_corroborated(attempt, best, decide):
                name = f"{subject.sample.name} after {attempt.config.attack.name}"
                yield from self._require_repeatable(name, best, subject.mask, decide)
            best = self._resolve_borderline(best, subject.mask, decide)
        attempt.replace_best(best)

    def _is_corroborated(self, attempt: Attempt, candidate: Candidate, decide: Decide) -> bool:
        """Return whether another prediction already supports this adverse one."""
        attacker, decision = attempt.config.threat_model.attacker, decide(candidate.evaluation)
        if attacker == "white-box":
            return decision == decide(attempt.best.evaluation)
        # A module's first successful corruption is repeated for each image. A constant map may be an error's fallback.
        if attacker == "everyday" and self.detector.network is not None:
            is_first = decision not in attempt.subject.rescored_corruptions
            attempt.subject.rescored_corruptions.add(decision)
            return not is_first and bool(np.ptp(candidate.prediction.map))
        return False

    def _uses_batches(self, candidate: Candidate) -> bool:
        return self.detector.get_batch_size(candidate.image.shape[1], candidate.image.shape[2]) > 1

    def _require_repeatable(self, name: str, candidate: Candidate, mask: Tensor, decide: Decide) -> Task[None]:
        """Raise `DetectorError` if a second prediction differs by more than another batch explains."""
        (repeated,) = yield from self._predict_again(candidate, mask)
        if self._uses_batches(candidate):
            difference = compute_max_difference(candidate.prediction, repeated.prediction)
            same_decision = decide(repeated.evaluation) == decide(candidate.evaluation)
            if same_decision or difference <= DEFAULT_CHECK_SETTINGS.batch_tolerance:
                return
        require_same_prediction(name, candidate.prediction, repeated.prediction)

    def _resolve_borderline(self, candidate: Candidate, mask: Tensor, decide: Decide) -> Candidate:
        """A batch affects the last bits of its predictions. Where that could matter, the image is predicted alone."""
        criterion, decision = self.detector.criterion, decide(candidate.evaluation)
        if not self._uses_batches(candidate):
            return candidate
        if all(decide(evaluation) == decision for evaluation in _bound_evaluation(criterion, candidate)):
            return candidate
        images = candidate.image[None]
        return build_candidates(criterion, images, self.detector.call_model(images, ["rescoring"]), mask[None])[0]

    def _select_median(
        self, candidate: Candidate, mask: Tensor, decide: Decide, key: Callable[[Evaluation], Any]
    ) -> Task[Candidate]:
        """Judge a random detector by its median draw, so that neither a lucky nor a blank one decides."""
        draws = yield from self._predict_again(candidate, mask, DEFAULT_CHECK_SETTINGS.random_draws)
        if len({decide(draw.evaluation) for draw in draws}) > 1:
            draws += yield from self._predict_again(candidate, mask, DISPUTED_DRAW_COUNT)
        draws.sort(key=lambda draw: key(draw.evaluation))
        return draws[len(draws) // 2]
