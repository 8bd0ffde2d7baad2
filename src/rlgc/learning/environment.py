"""The environment: one agent per pixel perturbs an image, and the detector's prediction is the observation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlgc.data.sample import Mask, Pixels
from rlgc.detectors.detector import Detector
from rlgc.metrics import THRESHOLD, compute_f1, compute_kappa
from rlgc.storage.headers import PolicyGoal, QueryCost
from rlgc.tensors import images_to_tensor, maps_to_tensor, recenter_threshold

QUERY_PIXELS = 64 * 64
"""The unit of training budgets: a query of a larger image counts in proportion to its pixels."""
IMAGE_DIMS = (1, 2, 3)


@dataclass(frozen=True)
class State:
    """A batch of environment states.

    Attributes:
        original: The clean images, N×3×H×W, as floats from 0 to 255.
        image: The perturbed images, in the same format.
        mask: N×1×H×W, 1 on the pixels whose prediction the agents try to lower.
        prediction: The detector's probabilities for `image`, N×1×H×W.
        score: The image-level score, N×1×1×1, recentered so that its threshold is 0.5.
    """

    original: Tensor
    image: Tensor
    mask: Tensor
    prediction: Tensor
    score: Tensor | None = None

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Tensor | slice) -> State:
        score = None if self.score is None else self.score[rows]
        return State(self.original[rows], self.image[rows], self.mask[rows], self.prediction[rows], score)

    @property
    def observed_prediction(self) -> Tensor:
        """The prediction that the agents observe: while the score is positive, the whole mask counts as positive."""
        if self.score is None:
            return self.prediction
        return torch.maximum(self.prediction, self.mask * self.score * (self.score > THRESHOLD))

    @property
    def perturbation(self) -> Tensor:
        return self.image - self.original

    @property
    def recall(self) -> Tensor:
        true_positives, _, actual_positives = self._count_positives()
        return true_positives / actual_positives.clamp_min(1)

    @property
    def f1(self) -> Tensor:
        return compute_f1(*self._count_positives())

    @property
    def kappa(self) -> Tensor:
        return compute_kappa(*self._count_positives(), self.mask.shape[2] * self.mask.shape[3])

    def _count_positives(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the numbers of true, predicted and actual positives in each image."""
        predicted = (self.observed_prediction > THRESHOLD).float()
        return (predicted * self.mask).sum(IMAGE_DIMS), predicted.sum(IMAGE_DIMS), self.mask.sum(IMAGE_DIMS)

    def orient_for_goal(self, goal: PolicyGoal) -> State:
        """Swap the two classes for `flood`: a false-positive attack is an evasion attack on the authentic class."""
        if goal == "hide":
            return self
        score = None if self.score is None else 1 - self.score
        return replace(self, mask=1 - self.mask, prediction=1 - self.prediction, score=score)


def apply_actions(state: State, actions: Tensor, epsilon: int) -> Tensor:
    """Return `state.image` plus `actions`, projected onto the L-inf ball of radius `epsilon` and the 8-bit range."""
    perturbation = (state.perturbation + actions).clamp(-epsilon, epsilon)
    return (state.original + perturbation).clamp(0, 255)


@dataclass
class Cost:
    """The images and pixels that a training has sent to the detector."""

    images: int = 0
    pixels: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.images + other.images, self.pixels + other.pixels)

    @property
    def queries(self) -> int:
        return self.pixels // QUERY_PIXELS

    def to_record(self, seconds: float) -> QueryCost:
        megapixels = round(self.pixels / 1e6, 3)
        return QueryCost(queries=self.queries, images=self.images, megapixels=megapixels, seconds=round(seconds, 1))


class Environment:
    """The learners' only access to the detector. Every query is added to `cost`."""

    def __init__(self, detector: Detector, epsilon: int, device: torch.device, goal: PolicyGoal = "hide") -> None:
        self.detector = detector
        self.epsilon = epsilon
        self.device = device
        self.goal = goal
        self.cost = Cost()

    def reset(self, images: Pixels, masks: Mask) -> State:
        """Query the clean N×H×W×3 `images`, and return their initial state."""
        original = images_to_tensor(images, self.device).contiguous()
        state = State(original, original, maps_to_tensor(masks, self.device), *self.query_detector(original))
        return state.orient_for_goal(self.goal)

    def step(self, state: State, actions: Tensor) -> State:
        """Apply the integer-valued `actions`, query the detector, and return the next state."""
        return self.step_branches(state, [actions])[0]

    def step_branches(self, state: State, branch_actions: Sequence[Tensor]) -> list[State]:
        """Apply each of `branch_actions` to the same `state`, and query all the results as one batch."""
        images = torch.cat([apply_actions(state, actions.detach(), self.epsilon) for actions in branch_actions])
        queried = State(images, images, images.new_empty(0), *self.query_detector(images)).orient_for_goal(self.goal)
        branches = (queried[start : start + len(state)] for start in range(0, len(images), len(state)))
        return [replace(branch, original=state.original, mask=state.mask) for branch in branches]

    def query_detector(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return N×1×H×W maps and N×1×1×1 scores, both with their threshold at 0.5."""
        self.cost += Cost(len(images), len(images) * self.detector.count_query_pixels(*images.shape[2:]))
        maps, scores = self.detector.forward(images, "training")
        if scores is None:
            return maps, None
        return maps, recenter_threshold(scores, self.detector.io_config.score_threshold).view(-1, 1, 1, 1)
