"""Muon (Jordan et al., 2024). PyTorch's own accepts no convolution kernels, and computes in bfloat16."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rlgc.optimization.optimizer import Optimizer

MOMENTUM = 0.9
MAX_BLOCK_SIZE = 128
"""Larger matrices are orthogonalized in blocks of rows, so that the cost is linear in the number of weights."""


def orthogonalize_rows(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1, with Newton-Schulz iterations on the Gram matrix of the rows."""
    gram = matrix @ matrix.T
    scale, identity = gram.norm() + 1e-30, torch.eye(len(gram), device=gram.device)
    gram, product = gram / scale, identity
    for _ in range(4):
        factor = 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram
        product, gram = factor @ product, factor @ gram @ factor
    return torch.mm(product / scale.sqrt(), matrix)


def orthogonalize_update(update: Tensor) -> Tensor:
    """Orthogonalize `update` as a matrix with one row for each output channel."""
    matrix = update.flatten(1).float()
    is_tall = matrix.shape[0] > matrix.shape[1]
    rows = matrix.T if is_tall else matrix
    blocks = rows.tensor_split(math.ceil(len(rows) / MAX_BLOCK_SIZE))
    rows = torch.cat([orthogonalize_rows(block) for block in blocks])
    return (rows.T if is_tall else rows).reshape(update.shape)


class MuonOptimizer(Optimizer):
    """Updates the parameters in `rate_factors` with Muon, and the others with AdamW.

    Args:
        rate_factors: For each weight matrix or kernel, the spectral norm of its update divided by the learning rate.
        matrix_decay: The decoupled weight decay of those parameters.
    """

    def __init__(self, network: nn.Module, rate_factors: Mapping[Tensor, float], matrix_decay: float = 0) -> None:
        super().__init__(network, betas=(MOMENTUM, 0.99))
        self.rate_factors = rate_factors
        self.matrix_decay = matrix_decay

    def update_parameters(self, learning_rate: float) -> None:
        for parameter, state in zip(self.parameters, self.states, strict=True):
            if parameter in self.rate_factors and parameter.grad is not None:
                momentum = state["exp_avg"].lerp_(parameter.grad, 1 - MOMENTUM)
                direction = orthogonalize_update(parameter.grad.lerp_(momentum, MOMENTUM))
                step_size = learning_rate * self.rate_factors[parameter]
                parameter.mul_(1 - step_size * self.matrix_decay).sub_(direction, alpha=step_size)
                parameter.grad = None  # AdamW skips a parameter without a gradient.
        super().update_parameters(learning_rate)
