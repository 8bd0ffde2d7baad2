import runpy

import numpy as np
import torch
import toys

import rlgc
from rlgc.data.images import read_image
from rlgc.detectors.models import iidnet
from rlgc.detectors.models.architectures import build_network


def test_published_checkpoint_reproduces_the_authors_first_prediction_on_every_call(shared, monkeypatch):
    directory = shared / "iidnet"
    torch.save(runpy.run_path(directory / "stand_in_weights.py")["state_dict"](), "IID_weights.pth")
    detector = rlgc.load_detector("iidnet:IID_weights.pth")
    image, expected = read_image(directory / "input.png"), np.load(directory / "expected.npy")
    assert sum(parameter.numel() for parameter in detector.network.parameters() if parameter.requires_grad) == 5_781_142
    assert np.abs(detector(image) - expected).max() < 1e-4
    for _ in range(18):
        detector(image[:32, :32])
    assert np.abs(detector(image) - expected).max() < 1e-4
    monkeypatch.setattr(iidnet, "MAX_SIMILARITIES_PER_CHUNK", 10_000)
    assert np.abs(detector.predict_together([image // 8, image], "other")[1].map - expected).max() < 1e-4


def measure_bayar_kernels(network):
    """Return the 3×3×5×5 kernels that the forward pass applies, from its responses to an impulse in each channel."""
    images = torch.full((3, 3, 32, 32), 0.5)  # IID-Net maps 0.5 to 0, and 1 to 1.
    images[[0, 1, 2], [2, 1, 0], 16, 16] = 1  # Its channel order is BGR.
    features = []
    with network.conv1.register_forward_pre_hook(lambda layer, inputs: features.append(inputs[0])), torch.no_grad():
        network.eval()(images)
    return features[0][:, 3:6, 14:19, 14:19].flip(2, 3).transpose(0, 1)


def test_trained_network_applies_learned_kernels_under_the_bayar_constraint():
    rlgc.train_detector(toys.make_forgeries(3), "iid.safetensors", arch="iidnet", steps=2, crop=32, device="cpu")
    kernels = measure_bayar_kernels(rlgc.load_detector("iid.safetensors", device="cpu").network)
    torch.testing.assert_close(kernels[:, :, 2, 2], -torch.ones(3, 3))
    torch.testing.assert_close(kernels.sum((2, 3)), torch.zeros(3, 3))
    initial_kernels = measure_bayar_kernels(build_network("iidnet"))
    assert 1e-5 < (kernels - initial_kernels).abs().max() < 1e-3


def test_prediction_is_invariant_to_the_scale_and_center_of_the_stored_kernels():
    torch.manual_seed(0)
    network, images = iidnet.IIDNet().train(), torch.rand(2, 3, 32, 32)
    with torch.no_grad():
        expected = network(images)
        network.bayar_conv.weight.mul_(7)[:, :, 2, 2] = 100
        assert torch.allclose(network(images), expected, atol=1e-3)
        network.bayar_conv.weight[:, :, 0, 0] = 50
        assert not torch.allclose(network(images), expected, atol=1e-3)
