import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from conftest import NETWORK, ROOT, TORCHRUN
from torch import nn

import rlgc
from rlgc.tensors import images_to_tensor, maps_to_tensor

MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]


@pytest.fixture
def batch():
    torch.manual_seed(0)
    images, masks = (np.stack(part) for part in zip(*toys.make_forgeries(8), strict=True))
    return images_to_tensor(images) / 255, maps_to_tensor(masks)


def compute_mean_error(model, images, masks):
    return (model(images) - masks).abs().mean().item()


def test_perturbation_is_integer_within_epsilon_and_stronger_than_noise(batch):
    (images, masks), model = batch, toys.flatness()
    with torch.no_grad():
        adversarial = rlgc.Adversary(model, epsilon=2)(images, masks[:, 0].bool())
    perturbation = 255 * (adversarial - images)
    assert perturbation.round().abs().max() == 2
    assert torch.allclose(perturbation, perturbation.round(), atol=1e-3)
    noisy = images + (2 * torch.randint(2, images.shape) - 1) * 2 / 255
    assert compute_mean_error(model, adversarial, masks) > 5 * compute_mean_error(model, noisy, masks)


def test_normalized_batch_gets_the_same_perturbation(batch):
    (images, masks), unnormalized_model = batch, toys.flatness()
    model = toys.FunctionModule(lambda normalized: unnormalized_model.logits(normalized * STD + MEAN))
    normalization = {"mean": MEAN.flatten().tolist(), "std": STD.flatten().tolist()}
    torch.manual_seed(1)
    expected = rlgc.Adversary(unnormalized_model)(images, masks)
    torch.manual_seed(1)
    adversarial = (
        rlgc.Adversary(model, activation="sigmoid", **normalization)((images - MEAN) / STD, masks) * STD + MEAN
    )
    assert ((adversarial - expected).abs() < 1e-4).float().mean() > 0.97
    with pytest.raises(rlgc.RlgcError, match="mean and std"):
        rlgc.Adversary(model, activation="sigmoid")((images - MEAN) / STD, masks)


def test_image_level_score_is_attacked(batch):
    (images, masks), model = batch, toys.Scored()
    adversarial = rlgc.Adversary(model, steps=4, output=0, score_output=1, score_activation="sigmoid")(images, masks)
    map_only = rlgc.Adversary(model, steps=4, output=0)(images, masks)
    assert model(adversarial)[1].median() < model(map_only)[1].median() - 3


def test_model_gradients_statistics_and_mode_are_unchanged(batch):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1), nn.Sigmoid())
    adversarial = rlgc.Adversary(model)(*batch)
    assert model.training
    assert not adversarial.requires_grad
    assert model[1].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_sigmoid_that_saturates_under_autocast_is_attacked(batch):
    layer = nn.Conv2d(3, 1, 1)
    nn.init.constant_(layer.weight, 1)
    nn.init.constant_(layer.bias, 8)
    with torch.autocast("cpu", torch.bfloat16):
        adversarial = rlgc.Adversary(nn.Sequential(layer, nn.Sigmoid()))(batch[0], torch.ones_like(batch[1]))
    assert ((adversarial - batch[0]) * 255).median().round() == -4


def test_own_loop_example_trains_under_ddp_and_autocast():
    Path("train.py").write_text(
        f"""
import json, os, runpy, sys, torch
sys.path.append({str(ROOT / "tests")!r})
import toys
torch.distributed.init_process_group("gloo")
rank, model = int(os.environ["RANK"]), toys.Flatness()
model.forward = model.logits
arrays = toys.make_forgeries(80, 80 * rank)
pairs = [(torch.tensor(image).permute(2, 0, 1) / 255, torch.tensor(mask)[None].float()) for image, mask in arrays]
train = runpy.run_path({str(ROOT / "examples" / "own_loop.py")!r})["train"]
optimizer = torch.optim.Adam(model.parameters(), 0.15, (0.5, 0.9))
train(torch.nn.parallel.DistributedDataParallel(model), torch.utils.data.DataLoader(pairs, 2), optimizer, "cpu")
open(f"{{rank}}.json", "w").write(json.dumps(model.tint.item()))
"""
    )
    subprocess.run([sys.executable, *TORCHRUN, "train.py"], check=True, env=os.environ | NETWORK, timeout=200)
    first_tint, second_tint = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert first_tint == second_tint
    assert abs(first_tint) < 1
