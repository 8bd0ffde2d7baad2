"""The state of one image under audit, and of one attack on it."""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from rlgc.data.sample import Pixels, Sample
from rlgc.detectors.prediction import Prediction
from rlgc.evaluation.engine.monitor_replay import MonitorReplay
from rlgc.evaluation.plan import AttackConfig
from rlgc.metrics import ConfusionCounts
from rlgc.storage.image_statistics import ImageStatistics
from rlgc.storage.results import Result
from rlgc.tensors import tensor_to_images
from rlgc.threat_model import Attacker, Criterion, Evaluation, Goal, Outcome

type Decision = tuple[Outcome, bool]
"""All that the verdict takes from a prediction besides its metrics: the outcome, and the image-level decision."""


@dataclass(eq=False)
class Candidate:
    """An image with its prediction. The tensors stay on their device until an array is needed."""

    image: Tensor
    """3×H×W uint8."""
    map: Tensor
    """H×W, at the size of the mask."""
    evaluation: Evaluation

    @cached_property
    def pixels(self) -> Pixels:
        pixels: Pixels = tensor_to_images(self.image[None])[0]
        return pixels

    @cached_property
    def prediction(self) -> Prediction:
        return Prediction(self.map.cpu().numpy(), self.evaluation.score)


@dataclass(eq=False)
class Subject:
    """An image under audit."""

    sample: Sample
    image_digest: str
    mask: Tensor
    """1×H×W, on the detector's device."""
    clean: Candidate
    clean_row: Result
    clean_after_post_processing: dict[str, ConfusionCounts]
    rows: dict[AttackConfig, Result | None]
    """One entry for each attack that applies. None while it is unfinished."""
    statistics: ImageStatistics
    gallery_candidates: dict[Attacker, tuple[Result, Candidate]] = field(default_factory=dict)
    rescored_corruptions: set[Decision] = field(default_factory=set)

    @property
    def finished_rows(self) -> list[Result]:
        return [row for row in self.rows.values() if row]


class Attempt:
    """One attack on one image: what it has spent, and its best candidate so far."""

    def __init__(self, subject: Subject, config: AttackConfig, criterion: Criterion) -> None:
        self.subject = subject
        self.config = config
        self.criterion = criterion
        self.goal = config.attack.goal if subject.clean.evaluation.counts.actual_positives else Goal.FALSE_POSITIVE
        self.query_count = int(config.threat_model.attacker != "white-box")
        """For a black-box attack the clean query counts, and for a corruption its only query."""
        self.gradient_count = 0
        self.best = subject.clean
        self.best_rank = self.rank_candidate(self.best.evaluation, mse=0.0, auc=subject.clean_row.auc or 0.0)
        self.is_rescored = False
        self.curve: list[tuple[int, float, float, float]] = []
        """As `Result.curve`."""
        self.monitor_replay: MonitorReplay | None = None
        self.error: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.error is not None or self.can_stop_at(self.best.evaluation)

    @property
    def spent_budget(self) -> int:
        return min(self.query_count + self.gradient_count, self.config.threat_model.budget)

    def can_stop_at(self, evaluation: Evaluation) -> bool:
        clean = self.subject.clean.evaluation
        can_shrink = self.config.attack.minimizes_distortion and evaluation is not clean
        if can_shrink or self.config.threat_model.full_budget:
            return False
        return self.criterion.reaches_goal(self.goal, clean, evaluation)

    def measure_goal_distance(self, evaluation: Evaluation) -> tuple[int, float]:
        return self.criterion.measure_goal_distance(self.goal, self.subject.clean.evaluation, evaluation)

    def rank_candidate(self, evaluation: Evaluation, mse: float, auc: float) -> tuple[float, ...]:
        """Lower is better. At full budget the AUC breaks ties, since kappa soon reaches 0."""
        tier, distance = self.measure_goal_distance(evaluation)
        if tier == 0 and self.config.attack.minimizes_distortion:
            return tier, mse
        if distance == 0 and self.config.threat_model.full_budget:
            return tier, distance, auc, mse
        return tier, distance, mse

    def set_best(self, candidate: Candidate, rank: tuple[float, ...], mse: float) -> None:
        self.best, self.best_rank, self.is_rescored = candidate, rank, False
        evaluation = candidate.evaluation
        self.curve.append((self.query_count + self.gradient_count, evaluation.kappa, evaluation.counts.f1, mse))

    def replace_best(self, candidate: Candidate) -> None:
        """Take a new prediction for the best image."""
        mse = 0.0
        if self.curve:
            spent, _, _, mse = self.curve[-1]
            self.curve[-1] = (spent, candidate.evaluation.kappa, candidate.evaluation.counts.f1, mse)
        self.best, self.is_rescored = candidate, True
        self.best_rank = self.rank_candidate(candidate.evaluation, mse, auc=1.0)
