"""Runs a gradient attack from another library, such as torchattacks, within rlgc's budget and scoring.

Such an attack calls a model and backpropagates through it, whereas the engine drives a generator. So the attack runs
in a thread, on a proxy model whose forward and backward passes become queries. The two threads never run at once.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rlgc.attacks.base import AttackBatch, BatchLoss, BatchQueries, BatchQuery, BatchResponse, GradientAttack
from rlgc.detectors.gradients import compute_unclamped_logits
from rlgc.devices import seed_global_generators
from rlgc.errors import RlgcError
from rlgc.tensors import IMAGE_DIMS
from rlgc.threat_model import Goal

type AttackFunction = Callable[[nn.Module, Tensor, Tensor, float, int], Tensor]
"""From the model, the images, the labels, epsilon and the number of steps to the adversarial images."""


class _Cancelled(BaseException):
    """Unwinds the attack's thread when the engine stops the attack."""


def _quantize(images: Tensor, device: torch.device) -> Tensor:
    return (images.detach() * 255).round().clamp(0, 255).to(device, torch.uint8)


class _ProxyModel(nn.Module):
    """From 1×3×H×W images in [0, 1] to 1×2×H×W logits, with the forged class second.

    Its tensors are on the CPU: on a GPU, a backward pass that waits would block the autograd thread of the detector.
    """

    def __init__(self, detector_device: torch.device) -> None:
        super().__init__()
        self.device_marker = nn.Parameter(torch.zeros(()), requires_grad=False)  # Libraries read a parameter's device.
        self.detector_device = detector_device
        self.queries: SimpleQueue[BatchQuery | Future[Tensor]] = SimpleQueue()
        self.responses: SimpleQueue[BatchResponse | None] = SimpleQueue()

    def send_query(self, images: Tensor, loss: BatchLoss | None = None) -> BatchResponse:
        self.queries.put(BatchQuery(_quantize(images, self.detector_device), loss))
        if (response := self.responses.get()) is None:
            self.responses.put(None)
            raise _Cancelled
        return response

    def forward(self, images: Tensor) -> Tensor:
        logits = _QueryFunction.apply(images, self)
        return torch.cat([torch.zeros_like(logits), logits], 1)


class _QueryFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, model: _ProxyModel) -> Tensor:
        context.images, context.model = images.detach().clone(), model
        return compute_unclamped_logits(model.send_query(images).predictions.maps).cpu()

    @staticmethod
    def backward(context: Any, logit_gradients: Tensor) -> tuple[Tensor, None]:
        weights = logit_gradients.to(context.model.detector_device)
        response = context.model.send_query(context.images, lambda _, logits: (logits.maps * weights).sum(IMAGE_DIMS))
        # The engine's gradient is in 8-bit values, and is divided by the largest weight.
        return response.gradients.cpu() * 255 * logit_gradients.abs().max(), None


@dataclass(frozen=True, init=False)
class ExternalAttack(GradientAttack):
    """Every image that `function` sends to the model is a candidate, and every backward pass costs one gradient."""

    function: AttackFunction = field(repr=False, kw_only=True)
    goal: ClassVar[Goal] = Goal.MIN_KAPPA
    single_image = True

    def __init__(self, function: AttackFunction, name: str | None = None) -> None:
        object.__setattr__(self, "function", function)
        object.__setattr__(self, "name", name or getattr(function, "__name__", "attack"))

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        model, (rng,) = _ProxyModel(batch.images.device), batch.rngs
        arguments = model, batch.images.cpu() / 255, batch.masks[:, 0].long().cpu(), batch.epsilon / 255, batch.budget

        def resume_attack(wake: Callable[[], object]) -> BatchQuery | Future[Tensor]:
            # Attacks on several images take turns, and libraries draw from the global generators.
            with seed_global_generators(int(rng.integers(2**32))):
                wake()
                return model.queries.get()

        with ThreadPoolExecutor(1) as pool:
            try:
                message = resume_attack(
                    lambda: pool.submit(self.function, *arguments).add_done_callback(model.queries.put)
                )
                while isinstance(message, BatchQuery):
                    response = yield message
                    message = resume_attack(partial(model.responses.put, response))
            finally:
                model.responses.put(None)
        adversarial = _quantize(message.result(), batch.images.device)
        if (linf_norm := int((adversarial.short() - batch.images).abs().max())) > batch.epsilon:
            raise RlgcError(
                f"{self.name} perturbed a value by {linf_norm}/255, more than epsilon {batch.epsilon}/255. "
                "Pass the function's epsilon argument on to the attack."
            )
        yield BatchQuery(adversarial)
