"""ART's Square Attack as a baseline, with the query budget and the stopping rule of rlgc's attacks."""

import random
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from art.attacks.evasion import SquareAttack
from art.estimators.classification import BlackBoxClassifierNeuralNetwork
from common import load_bench, load_detector, load_or_compute

from rlgc.data.sample import Sample
from rlgc.detectors.detector import Detector
from rlgc.distortion import Distortion
from rlgc.metrics import compute_psnr
from rlgc.threat_model import DETECTED_OUTCOMES, SUCCESS_OUTCOMES, Criterion, Evaluation

CRITERION = Criterion()
QUERY_BUDGET = 9
EPSILON = 4


class StopAttack(Exception):
    """Ends ART's loop from inside a query."""


class AttackResult(NamedTuple):
    outcome: str
    query_count: int
    mse: float
    rms_in_mask: float


def attack_sample(detector: Detector, sample: Sample) -> AttackResult:
    """Attack one forgery. In ART's favor, a repeated image does not count as a query."""
    queries: dict[bytes, tuple[Evaluation, np.ndarray]] = {}

    def classify_image(batch: np.ndarray) -> np.ndarray:
        """Return two class scores, of which the second is larger until the attack succeeds."""
        image = np.rint(batch[0]).astype(np.uint8)
        key = image.tobytes()
        if key not in queries:
            evaluation = CRITERION.evaluate(detector(image), None, sample.mask)
            queries[key] = evaluation, image
            is_false_negative = len(queries) == 1 and not CRITERION.is_detected(evaluation.kappa)
            if is_false_negative or CRITERION.is_success(evaluation.kappa) or len(queries) == QUERY_BUDGET:
                raise StopAttack
        return np.array([[CRITERION.beaten, queries[key][0].kappa]])

    classifier = BlackBoxClassifierNeuralNetwork(
        classify_image, sample.image.shape, nb_classes=2, channels_first=False, clip_values=(0, 255)
    )
    with suppress(StopAttack):
        attack = SquareAttack(classifier, eps=EPSILON, max_iter=QUERY_BUDGET, nb_restarts=9, verbose=False)
        attack.generate(sample.image[None].astype(np.float32), np.array([[0, 1]]))

    clean, _ = next(iter(queries.values()))
    best, best_image = min(queries.values(), key=lambda query: query[0].kappa)
    distortion = Distortion.from_images(sample.image, best_image, sample.mask)
    outcome = CRITERION.classify_outcome(clean, best)
    return AttackResult(outcome, len(queries), distortion.mse, distortion.rms_in_mask or 0)


def attack_bench(name: str) -> list[AttackResult]:
    detector = load_detector(name)
    np.random.seed(0)
    random.seed(0)
    return [attack_sample(detector, sample) for sample in load_bench()]


def format_art_cells(name: str) -> list[str]:
    """Return the cells for `COST_COLUMNS` against the detector `name`."""
    all_results = map(AttackResult._make, load_or_compute(f"art-{name}", lambda: attack_bench(name)))
    results = [result for result in all_results if result.outcome in DETECTED_OUTCOMES]
    outcomes, query_counts, mses, rms_values = zip(*results, strict=True)
    return [
        f"{np.isin(outcomes, SUCCESS_OUTCOMES).mean():.0%}",
        f"{outcomes.count('hidden') / len(outcomes):.0%}",
        f"{np.mean(query_counts):.1f}",
        f"{compute_psnr(np.mean(mses)):.1f}",
        f"{np.mean(rms_values):.1f}",
    ]
