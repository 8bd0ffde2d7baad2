"""The learning rates of hardening, derived from the shapes and the scale of a network's weights."""

import math

import torch
from torch import Tensor, nn

MIN_MATRIX_SIDE = 16
"""Narrower weights, such as an output layer's, are left to AdamW."""
MATRIX_UPDATE_RMS = 0.6
"""The root mean square of a Muon update, in learning rates. AdamW's is typically about 0.2."""


def compute_weight_scale(network: nn.Module) -> float:
    """Return the median, over the trainable layers, of the root mean square of their weights."""
    parameters = [parameter.detach().float() for parameter in network.parameters() if parameter.requires_grad]
    layer_weights = [parameter for parameter in parameters if parameter.ndim > 1] or parameters
    rms_values = torch.stack([weights.square().mean().sqrt() for weights in layer_weights])
    return float(rms_values.median().clamp_min(0.01))


def compute_muon_rate_factors(network: nn.Module) -> dict[Tensor, float]:
    """Return the `rate_factors` of `MuonOptimizer`, for every weight matrix and kernel except the depthwise ones."""
    factors: dict[Tensor, float] = {}
    for weights in network.parameters():
        if weights.ndim > 1 and weights.shape[1] > 1:
            shorter_side, longer_side = sorted((weights.shape[0], math.prod(weights.shape[1:])))
            if shorter_side >= MIN_MATRIX_SIDE:
                factors[weights] = MATRIX_UPDATE_RMS * math.sqrt(longer_side)
    return factors
