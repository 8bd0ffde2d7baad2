import torch
from torch import nn

from rlgc.detectors.models.architectures import build_network
from rlgc.detectors.models.texture import pad_to_stride, upsample_logits


def test_sensitive_branch_moves_the_map_only_between_the_bounds():
    network = build_network("bounded").requires_grad_(False)
    images = torch.rand(2, 3, 70, 45, generator=torch.Generator().manual_seed(0))
    lower, upper = upsample_logits(network.bounds(pad_to_stride(255 * images)), images).sigmoid().split(1, 1)
    assert (lower < upper).all()
    for bias, expected in ((-1e4, lower), (1e4, upper)):
        nn.init.constant_(network.sensitive.head.bias, bias)
        assert network(images).shape == (2, 1, 70, 45)
        assert torch.allclose(network(images), expected)
