"""Prevents two kinds of gradient masking, which would make a detector look robust to white-box attacks.

A float32 sigmoid is exactly 1 for logits above 17, so its gradient is 0. A score that is the maximum over an image has
a gradient at one pixel only, however many others are close to the maximum.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlgc.tensors import apply_straight_through

MAX_LOGIT = 12.0
"""Clamping logits to this magnitude changes no probability by more than 6e-6."""
MAX_CLASSES = 4
"""A softmax over more entries, such as attention, is left unchanged."""
MIN_POOLED_VALUES = 16

# Operators are matched by name, which covers their functional, method, `torch.special` and ATen variants.
ELEMENTWISE_BOUNDS = {"sigmoid": MAX_LOGIT, "expit": MAX_LOGIT, "log_sigmoid": MAX_LOGIT, "tanh": MAX_LOGIT / 2}
SOFTMAX_NAMES = {"softmax", "safe_softmax", "log_softmax"}
IN_PLACE_OPERATORS = {"sigmoid_": torch.sigmoid, "tanh_": torch.tanh}
MAX_OPERATORS = {
    *(torch.amax, Tensor.amax, torch.ops.aten.amax.default),
    *(torch.max, Tensor.max, F.adaptive_max_pool2d, F.max_pool2d),
}


def _get_operator_name(operator: Callable[..., Any]) -> str:
    """Return `softmax` for `torch.softmax`, `torch.special.softmax` and `aten._softmax.default` alike."""
    name: str = getattr(operator, "__name__", "")
    return name.partition(".")[0].removeprefix("special_").removeprefix("_")


def _clamp_logits(logits: Tensor, bound: float, softmax_dim: int | None = None) -> Tensor:
    """Clamp `logits`, or their distance from the maximum along `softmax_dim`, with a straight-through gradient."""
    # In 16 bits, a sigmoid already saturates at logits of 6.
    dtype = torch.float32 if torch.is_autocast_enabled(logits.device.type) else logits.dtype
    clamped = logits.to(dtype, copy=True)
    # Autograd does not see edits to the detached view. It saves no tensor, which activation checkpointing requires.
    values = clamped.detach()
    if softmax_dim is not None:
        values -= values.amax(softmax_dim, keepdim=True)
    values.clamp_(-bound, bound)
    return clamped


def _distribute_gradient(maxima: Tensor, values: Tensor) -> Tensor:
    """Return `maxima`, with each image's gradient shared by its values above the midpoint of mean and maximum."""
    values = values.float().reshape(maxima.numel(), -1)
    midpoints = (values.mean(1, keepdim=True) + values.amax(1, keepdim=True)).detach() / 2
    weights = (values.detach() - midpoints).relu() + 1e-12
    weighted_means = (weights * values).sum(1) / weights.sum(1)
    return apply_straight_through(maxima, weighted_means.view(maxima.shape)).to(maxima)


class GradientGuard(TorchFunctionMode):
    """Clamps the inputs of saturating activations and, if `pools_score`, distributes the gradient of a global maximum.

    It never synchronizes with the device, and treats each of the `batch_size` images independently.
    """

    def __init__(self, pools_score: bool, batch_size: int) -> None:
        super().__init__()
        self.pools_score, self.batch_size = pools_score, batch_size

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, keywords = _get_operator_name(func), dict(kwargs or {})
        if not args and "input" in keywords and (name in ELEMENTWISE_BOUNDS or name in SOFTMAX_NAMES):
            args = (keywords.pop("input"),)
        if not (args and isinstance(args[0], Tensor)):
            return func(*args, **keywords)
        values, *other_args = args

        if name in IN_PLACE_OPERATORS:
            clamped = _clamp_logits(values, ELEMENTWISE_BOUNDS[name.removesuffix("_")])
            return values.copy_(IN_PLACE_OPERATORS[name](clamped))
        if name in ELEMENTWISE_BOUNDS and values.is_floating_point():
            return func(_clamp_logits(values, ELEMENTWISE_BOUNDS[name]), *other_args, **keywords)
        if name in SOFTMAX_NAMES and values.is_floating_point():
            dim = other_args[0] if other_args else keywords.get("dim", keywords.get("axis"))
            if dim is not None and values.shape[dim] <= MAX_CLASSES:
                return func(_clamp_logits(values, MAX_LOGIT, dim), *other_args, **keywords)

        result = func(*args, **keywords)
        if self.pools_score and func in MAX_OPERATORS and values.requires_grad:
            maxima = result if isinstance(result, Tensor) else result[0]
            if self._is_global_pooling(values, maxima):
                maxima = _distribute_gradient(maxima, values)
                return maxima if isinstance(result, Tensor) else type(result)((maxima, result[1]))
        return result

    def _is_global_pooling(self, values: Tensor, maxima: Tensor) -> bool:
        if maxima.numel() != self.batch_size or values.numel() < MIN_POOLED_VALUES * self.batch_size:
            return False
        return self.batch_size == 1 or len(values) == self.batch_size
