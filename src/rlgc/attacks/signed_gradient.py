"""The one signed-gradient loop, for white-box attacks, transfer attacks and adversarial training."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchQueries, BatchQuery, BatchResponse, GradientAttack
from rlgc.detectors.gradients import Logits, backpropagate_loss
from rlgc.detectors.prediction import Predictions
from rlgc.tensors import IMAGE_DIMS, Rows

MIN_DIVISOR = 1e-30


@dataclass
class Iterate:
    """The state of the loop. All tensors are N×3×H×W floats in 8-bit pixel values, except `region`."""

    perturbations: Tensor
    velocity: Tensor | None = None
    region: Tensor | None = None
    """N×1×H×W. While it is set, gradients outside it are ignored."""

    def select(self, rows: Rows) -> Iterate:
        return replace(self, **{name: tensor[rows] for name, tensor in vars(self).items() if tensor is not None})

    def clip_to_pixel_range(self, images: Tensor) -> None:
        """Keep `images` plus the perturbations between 0 and 255."""
        self.perturbations.add_(images).clamp_(0, 255).sub_(images)

    def apply_to(self, images: Tensor) -> Tensor:
        """Return `images` plus the rounded perturbations, clipped to 8 bits."""
        return self.perturbations.round().add_(images).clamp_(0, 255).to(images.dtype)

    def accumulate_gradients(self, gradients: Tensor, momentum: float) -> None:
        """Add `gradients`, normalized by each image's mean absolute value, to the decayed velocity."""
        if self.region is not None:
            gradients = gradients * self.region
        if not momentum:
            self.velocity = gradients
            return
        if self.velocity is None:
            self.velocity = torch.zeros_like(gradients)
        scales = gradients.abs().mean(IMAGE_DIMS, keepdim=True).clamp_min_(MIN_DIVISOR)
        self.velocity.mul_(momentum).addcdiv_(gradients, scales)

    def take_step(self, size: float | Tensor, radius: float | Tensor, soft_fractions: Tensor | None = None) -> None:
        """Step against the sign of the velocity, and project onto the L-inf ball of `radius`.

        Where the velocity is below `soft_fractions` of an image's maximum, the step is proportionally shorter.
        Tensor arguments are N×1×1×1.
        """
        assert self.velocity is not None
        if soft_fractions is None:
            direction = self.velocity.sign()
        else:
            saturation_points = soft_fractions * self.velocity.abs().amax(IMAGE_DIMS, keepdim=True)
            direction = (self.velocity / saturation_points.clamp_min_(MIN_DIVISOR)).clamp_(-1, 1)
        self.perturbations.sub_(direction.mul_(size)).clamp_(-radius, radius)  # type: ignore[arg-type]


@dataclass(frozen=True)
class SignedGradientAttack(GradientAttack):
    """A subclass defines the loss and the step, and may define the starting point."""

    def create_iterate(self, batch: AttackBatch) -> Iterate:
        return Iterate(torch.zeros_like(batch.images, dtype=torch.float32))

    def count_steps(self, batch: AttackBatch) -> int:
        return batch.budget

    def count_gradients(self, batch: AttackBatch) -> int:
        """Return how many of the first steps get a new gradient."""
        return batch.budget

    @abstractmethod
    def compute_loss(self, step_index: int, batch: AttackBatch, logits: Logits) -> Tensor:
        """Return each image's loss at the iterate that `step_index` steps have produced. It is minimized."""

    @abstractmethod
    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        """Take step number `step_index`, counted from 0, with `Iterate.accumulate_gradients` and `take_step`."""

    def run_batch(self, batch: AttackBatch, iterate: Iterate | None = None) -> BatchQueries:
        iterate = iterate or self.create_iterate(batch)
        for step_index in range(self.count_steps(batch)):
            loss = partial(self.compute_loss, step_index) if step_index < self.count_gradients(batch) else None
            response = yield BatchQuery(iterate.apply_to(batch.images), loss)
            batch, iterate = response.batch, iterate.select(response.kept_rows)
            self.update_iterate(step_index, iterate, response)
            del response  # Frees the gradients before the next ones are computed.
        yield BatchQuery(iterate.apply_to(batch.images))

    @torch.enable_grad()
    def generate(
        self, forward: Callable[[Tensor], Predictions], batch: AttackBatch, iterate: Iterate | None = None
    ) -> Tensor:
        """Run every step against the differentiable `forward`, outside an audit, and return the last iterate's images.

        No parameter's gradient is computed or modified.
        """
        queries = self.run_batch(batch, iterate)
        query = next(queries)
        with suppress(StopIteration):
            while True:
                if query.loss:
                    inputs = query.images.detach().float().requires_grad_()
                    predictions = forward(inputs)
                    loss = partial(query.loss, batch)
                    gradients = backpropagate_loss(inputs, predictions, loss, batch.criterion.score_threshold)
                    response = BatchResponse(batch, slice(None), predictions.detach(), gradients)
                else:
                    response = replace(response, gradients=None)
                query = queries.send(response)
        return query.images
