"""The easy way to write an attack: a generator for one image, in NumPy. One adapter runs it on the batched engine."""

from abc import abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlgc.attacks.base import (
    AttackBatch,
    BatchLoss,
    BatchQueries,
    BatchQuery,
    GradientAttack,
    InvalidQueryError,
    PerturbationAttack,
)
from rlgc.data.sample import Map, Mask, Pixels
from rlgc.detectors.detector import stack_images
from rlgc.detectors.gradients import GradientResponse, Loss, apply_single_image_loss
from rlgc.detectors.prediction import Prediction
from rlgc.tensors import tensor_to_images
from rlgc.threat_model import Criterion, Evaluation


def sample_signs(rng: np.random.Generator, shape: tuple[int, ...], epsilon: int) -> NDArray[np.int16]:
    """Return random values of ±`epsilon`."""
    return (rng.integers(2, size=shape, dtype=np.int16) * 2 - 1) * np.int16(epsilon)


@dataclass(frozen=True)
class Target:
    """What an attack knows about one image. As a forger does, it knows the true mask."""

    image: Pixels
    mask: Mask
    clean: Map
    """The detector's map of the clean image."""
    budget: int
    """The number of queries or gradients that the attack may use."""
    epsilon: int
    rng: np.random.Generator
    clean_score: float | None = None
    criterion: Criterion = field(default_factory=Criterion)

    def changed_by(self, change: NDArray[Any]) -> Pixels:
        """Return the image plus an integer perturbation, clipped to epsilon and to 8 bits."""
        perturbed = self.image + np.clip(change, -self.epsilon, self.epsilon).astype(np.int16)
        return np.asarray(np.clip(perturbed, 0, 255, out=perturbed), np.uint8)

    def signs(self, *shape: int) -> NDArray[np.int16]:
        """Return random values of ±epsilon."""
        return sample_signs(self.rng, shape, self.epsilon)

    def evaluate(self, prediction: Prediction) -> Evaluation:
        return self.criterion.evaluate(prediction.map, prediction.score, self.mask)


class Step(NamedTuple):
    """A white-box attack requests the gradient of `loss` at `image`, which is a candidate if it is within epsilon."""

    image: Pixels
    loss: Loss | None
    """None requests only the prediction, which costs no gradient."""


Queries = Generator[Pixels, Map]
BlackBoxQueries = Generator[Pixels, Prediction]
WhiteBoxSteps = Generator[Step, GradientResponse]


def _make_read_only[Array: NDArray[Any]](array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _create_target(batch: AttackBatch) -> Target:
    assert batch.clean
    (clean,) = batch.clean.to_list()
    return Target(
        image=_make_read_only(tensor_to_images(batch.images)[0]),
        mask=_make_read_only(batch.masks[0, 0].cpu().numpy()),
        clean=_make_read_only(clean.map),
        budget=batch.budget,
        epsilon=batch.epsilon,
        rng=batch.rngs[0],
        clean_score=clean.score,
        criterion=batch.criterion,
    )


def _to_batch_loss(loss: Loss) -> BatchLoss:
    return lambda batch, logits: apply_single_image_loss(loss, logits)


def adapt_generator(attack: BlackBoxAttack | WhiteBoxAttack, batch: AttackBatch) -> BatchQueries:
    """Run `attack.run` on a batch of one image."""
    target = _create_target(batch)
    generator: Generator[Any, Any] = attack.run(target)
    white_box = isinstance(attack, WhiteBoxAttack)
    gradient = batch.images.new_zeros(()).float()
    with closing(generator), suppress(StopIteration):
        yielded = next(generator)
        while True:
            image, loss = yielded if white_box else (yielded, None)
            image = np.asarray(image)
            if image.dtype != np.uint8 or image.shape != target.image.shape:
                raise InvalidQueryError(
                    f"{attack.name} must yield a uint8 image of shape {target.image.shape}, "
                    f"not {image.dtype} {image.shape}."
                )
            response = yield BatchQuery(stack_images([image], batch.images.device), loss and _to_batch_loss(loss))
            (prediction,) = response.predictions.to_list()
            if response.gradients is not None:
                gradient = response.gradients[0].permute(1, 2, 0)
            yielded = generator.send(GradientResponse(prediction, gradient) if white_box else prediction)


@dataclass(frozen=True)
class BlackBoxAttack(PerturbationAttack):
    single_image = True

    @abstractmethod
    def run(self, target: Target) -> BlackBoxQueries:
        """Yield images, and receive the `Prediction` for each."""

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        return adapt_generator(self, batch)


@dataclass(frozen=True)
class WhiteBoxAttack(GradientAttack):
    single_image = True

    @abstractmethod
    def run(self, target: Target) -> WhiteBoxSteps:
        """Yield steps, and receive the prediction and the gradient for each."""

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        return adapt_generator(self, batch)


@dataclass(frozen=True, init=False)
class Entry(BlackBoxAttack):
    """A black-box attack from a plain generator function, which receives maps alone."""

    function: Callable[[Target], Queries] = field(repr=False)

    def __init__(self, function: Callable[[Target], Queries], name: str | None = None) -> None:
        object.__setattr__(self, "function", function)
        object.__setattr__(self, "name", name or getattr(function, "__name__", "attack"))

    def run(self, target: Target) -> BlackBoxQueries:
        queries = self.function(target)
        with suppress(StopIteration):
            image = next(queries)
            while True:
                prediction = yield image
                image = queries.send(prediction.map)
