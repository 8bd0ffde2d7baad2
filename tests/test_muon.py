import copy

import pytest
import torch
from torch import nn

from rlgc.optimization.muon import MuonOptimizer, orthogonalize_update
from rlgc.optimization.optimizer import Optimizer
from rlgc.training.hardening_rates import compute_muon_rate_factors


@pytest.mark.parametrize("shape", [(16, 40), (40, 16), (24, 8, 3, 3)])
def test_update_is_near_the_polar_factor(shape):
    update = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(update.flatten(1), full_matrices=False)
    in_singular_basis = left.T @ orthogonalize_update(1e-4 * update).flatten(1) @ right.T
    assert torch.allclose(in_singular_basis, torch.eye(len(right)), atol=0.33)


def test_large_matrix_is_orthogonalized_in_blocks():
    update = torch.randn(256, 300, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([orthogonalize_update(block) for block in update.split(128)])
    assert torch.allclose(orthogonalize_update(update), expected, atol=1e-5)
    assert torch.allclose(orthogonalize_update(update.T), expected.T, atol=1e-5)


def test_matrices_follow_pytorch_muon_and_other_parameters_follow_adamw():
    torch.manual_seed(0)
    layer = nn.Linear(48, 16)
    reference, adam_layer, initial_weights = copy.deepcopy(layer), copy.deepcopy(layer), layer.weight.detach().clone()
    optimizer, adam = MuonOptimizer(layer, {layer.weight: 2}, matrix_decay=0.5), Optimizer(adam_layer, (0.9, 0.99))
    muon = torch.optim.Muon([reference.weight], lr=0.02, weight_decay=0.5, momentum=0.9)
    for _ in range(6):
        gradients = [0.01 * torch.randn_like(parameter) for parameter in layer.parameters()]
        for module in (layer, reference, adam_layer):
            module.weight.grad, module.bias.grad = (gradient.clone() for gradient in gradients)
        optimizer.apply_gradients(0.01)
        adam.apply_gradients(0.01)
        muon.step()
    expected_change = reference.weight - initial_weights
    assert (layer.weight - reference.weight).norm() < 0.25 * expected_change.norm()
    assert torch.equal(layer.bias, adam_layer.bias)


def test_hardening_leaves_narrow_and_depthwise_weights_to_adamw():
    layers = [nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 7, groups=32), nn.Linear(32, 64), nn.Conv2d(64, 1, 3)]
    factors = compute_muon_rate_factors(nn.Sequential(*layers))
    assert [layer.weight in factors for layer in layers] == [True, False, True, False]
    assert len(factors) == 2
