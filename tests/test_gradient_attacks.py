"""Gradient attacks against independent implementations, and on models that are hard to differentiate."""

import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from conftest import ROOT
from torch.utils.checkpoint import checkpoint

import rlgc
from rlgc.attacks.base import AttackBatch
from rlgc.attacks.fgsm import IFGSM
from rlgc.data.synthesis.embedded import build_demo_forgeries
from rlgc.detectors.checks.samples import select_crop
from rlgc.detectors.gradients import compute_gradient
from rlgc.tensors import images_to_tensor, maps_to_tensor


def test_pgd_matches_sea_at_any_logit_scale():
    sea = runpy.run_path(ROOT / "benchmarks" / "sea.py")["run_sea"]
    network = rlgc.load_detector(f"{ROOT}/benchmarks/yardsticks/robust.py:robust").network
    boxes = ((sample, select_crop(sample, 96)) for sample in build_demo_forgeries()[:2])
    crops = [(sample.image[box], sample.mask[box]) for sample, box in boxes]
    peer = np.mean([sea(network, image, mask, 2) for image, mask in crops])
    assert peer > 0.1
    for scale in (1, 0.05):
        scaled = toys.FunctionModule(lambda images, scale=scale: (scale * network.logits(images)).sigmoid())
        assert rlgc.audit(scaled, crops, attacks="pgd", epsilon=2).record.worst_case.all.kappa.value <= peer + 0.01


class CheckpointedFlatness(toys.Flatness):
    def forward(self, images):
        return checkpoint(self.logits, images, use_reentrant=True).sigmoid()


class InPlaceFlatness(toys.Flatness):
    """Writes into its input after autograd has saved it."""

    def forward(self, images):
        brightness = images.square().mean()
        images -= 0.5
        return (self.logits(images + 0.5) + 0 * brightness).sigmoid()


@pytest.mark.parametrize("module_class", [CheckpointedFlatness, InPlaceFlatness])
def test_checkpointing_and_in_place_writes_give_same_gradients(module_class):
    module, (image, _) = module_class(), toys.make_forgery(0)
    gradient, expected = (
        compute_gradient(rlgc.load_detector(model), image, lambda logits, score: logits.sum()).gradient
        for model in (module, toys.Flatness())
    )
    assert torch.cosine_similarity(gradient.flatten(), expected.flatten(), 0) > 0.95
    run = rlgc.audit(module, toys.make_forgeries(2), attacks="pgd-hide")
    assert (run.record.checks.gradients, {row.outcome for row in run.results}) == ("usable", {"hidden"})
    assert module.tint.grad is None


def test_reentrant_checkpointing_works_again_after_gradient():
    compute_gradient(
        rlgc.load_detector(CheckpointedFlatness()), toys.make_forgery(0)[0], lambda logits, _: logits.sum()
    )
    output = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert "Checkpoint" in output.grad_fn.name()


def test_ifgsm_matches_plain_reference_loop():
    module, (images, masks) = toys.Flatness(), map(np.stack, zip(*toys.make_forgeries(3), strict=True))
    images, masks = images_to_tensor(images), maps_to_tensor(masks).bool()
    expected = images.clone()
    for _ in range(5):
        logits = module.logits(expected.requires_grad_() / 255)
        loss = torch.where(masks, F.softplus(logits + 2), F.softplus(-logits)).sum()
        expected = (expected - torch.autograd.grad(loss, expected)[0].sign()).detach().clamp(images - 3, images + 3)
    detector = rlgc.load_detector(module)
    generated = IFGSM().generate(lambda inputs: detector.forward(inputs, "other"), AttackBatch(images, masks, 3, 5))
    assert (generated != expected).float().mean() < 0.02 < (generated != images).float().mean()
