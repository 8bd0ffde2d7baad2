"""What an attack is: an object with parameters, whose generator yields batches of images and receives predictions.

An attack never holds the detector under audit. The engine validates and counts every image, evaluates its prediction,
keeps the best candidate, and removes an image from the batch when it reaches its goal or exhausts its budget.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from rlgc.data.corruptions import Corruption
from rlgc.detectors.gradients import Logits
from rlgc.detectors.prediction import Predictions
from rlgc.storage.base import Parameters, to_parameters
from rlgc.tensors import Rows, select_rows
from rlgc.threat_model import Attacker, Criterion, Evaluation, Goal


class InvalidQueryError(Exception):
    """An attack violated its threat model. This is a fault in the attack, not in the user's input."""


@dataclass(frozen=True)
class AttackBatch:
    """What an attack knows about images of one size. As a forger does, it knows the true masks."""

    images: Tensor
    """N×3×H×W 8-bit values, on the detector's device. In an audit the dtype is uint8."""
    masks: Tensor
    """N×1×H×W, true where forged."""
    epsilon: int
    budget: int
    """The number of queries or gradients that each image may still use."""
    clean: Predictions | None = None
    """The predictions for `images`. Every audit provides them."""
    rngs: list[np.random.Generator] = field(default_factory=list)
    """In an audit, one for each image, seeded by its content."""
    criterion: Criterion = field(default_factory=Criterion)
    authentic: bool = False
    """Whether the images are authentic. An audit never mixes them with forgeries."""

    def __len__(self) -> int:
        return len(self.images)

    def select(self, rows: Rows) -> AttackBatch:
        clean = self.clean and self.clean.select(rows)
        rngs = self.rngs and select_rows(self.rngs, rows)
        return replace(self, images=self.images[rows], masks=self.masks[rows], clean=clean, rngs=rngs)

    def apply_perturbations(self, perturbations: Tensor) -> Tensor:
        """Return the images plus integer `perturbations`, clipped to epsilon and to 8 bits."""
        bounded = perturbations.clamp(-self.epsilon, self.epsilon)
        return (self.images + bounded).clamp_(0, 255).to(self.images.dtype)


type BatchLoss = Callable[[AttackBatch, Logits], Tensor]
"""From some images of a batch and their logits to the loss of each, which is minimized."""


class BatchQuery(NamedTuple):
    images: Tensor
    """One for each image that is still in the batch. Each is a candidate result if it lies within epsilon."""
    loss: BatchLoss | None = None
    """Requests gradients, which only a white-box attack may do."""


@dataclass(frozen=True)
class BatchResponse:
    """The detector's response to a query, for the images that are still in the batch."""

    batch: AttackBatch
    kept_rows: Rows
    """Their indices in the query. The attack indexes its own state with them."""
    predictions: Predictions
    gradients: Tensor | None = None
    """N×3×H×W. Only each image's direction is meaningful."""
    evaluations: list[Evaluation] = field(default_factory=list)
    """In an audit, one for each prediction."""


type BatchQueries = Generator[BatchQuery, BatchResponse]


@dataclass(frozen=True)
class Attack:
    name: str
    attacker: ClassVar[Attacker]
    goal: ClassVar[Goal] = Goal.UNTARGETED
    attacks_authentic: ClassVar[bool] = False
    """Whether it runs on authentic images too."""
    minimizes_distortion: ClassVar[bool] = False
    """Whether it continues after reaching its goal, to shrink the perturbation."""

    @property
    def parameters(self) -> Parameters:
        """The fields that a run records. A network or a function is a field without `repr`, and is omitted."""
        names = [parameter.name for parameter in fields(self) if parameter.repr and parameter.name != "name"]
        return to_parameters({name: getattr(self, name) for name in names})


@dataclass(frozen=True)
class CorruptionAttack(Attack):
    corruption: Corruption = field(repr=False)
    attacker = "everyday"
    attacks_authentic = True


@dataclass(frozen=True)
class PerturbationAttack(Attack, ABC):
    """An attack within an L-inf bound."""

    attacker: ClassVar[Attacker] = "black-box"
    single_image: ClassVar[bool] = False
    """Whether each batch must hold one image. The queries of several such batches still share a detector call."""

    @abstractmethod
    def run_batch(self, batch: AttackBatch) -> BatchQueries: ...


@dataclass(frozen=True)
class GradientAttack(PerturbationAttack):
    draws: int = 4
    """For a random detector, the number of EOT samples that each gradient averages."""
    attacker = "white-box"
