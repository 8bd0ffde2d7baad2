"""The published baselines against independent implementations, and attacks from another library."""

import threading
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchattacks
import toys
from torch import nn

import rlgc
from rlgc.attacks import ATTACKS, apgd
from rlgc.attacks.base import AttackBatch
from rlgc.attacks.external import ExternalAttack
from rlgc.attacks.pgd import PGD
from rlgc.attacks.signed_gradient import Iterate
from rlgc.detectors.prediction import Predictions

EPSILON = 8


class Segmenter(nn.Module):
    """A small non-linear network with two-class logits. It records its inputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 1, 3, padding=1)
        self.inputs = []

    def forward(self, images):
        self.inputs.append(images.detach() * 255)
        logits = 3 * self.second((40 * self.first(images)).sin())
        return torch.cat([torch.zeros_like(logits), logits], 1)


def make_batch(steps):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (4, 3, 12, 12), generator=generator).float()
    masks = torch.rand(4, 1, 12, 12, generator=generator) < 0.3
    return AttackBatch(images, masks, EPSILON, steps, rngs=[np.random.default_rng(seed) for seed in range(4)])


def record_iterates(name, steps):
    """The references do not round to 8 bits, so rounding is disabled."""
    model = Segmenter()
    with patch.object(Iterate, "apply_to", lambda iterate, images: images + iterate.perturbations):
        ATTACKS[name].generate(
            lambda images: Predictions(model(images / 255)[:, 1:].sigmoid(), None), make_batch(steps)
        )
    return torch.stack(model.inputs)


def sample_start(name):
    return ATTACKS[name].create_iterate(make_batch(1)).perturbations


def assert_same_iterates(actual, expected):
    assert (actual[-1] != actual[0]).float().mean() > 0.5
    assert ((actual - torch.stack(expected[: len(actual)])).abs() > 0.01).float().mean() < 0.002


def test_mifgsm_matches_torchattacks():
    model, batch, steps = Segmenter(), make_batch(1), 11
    attack = torchattacks.MIFGSM(model, eps=EPSILON / 255, alpha=EPSILON / 255 / steps, steps=steps, decay=1.0)
    attack(batch.images / 255, batch.masks[:, 0].long())
    assert_same_iterates(record_iterates("mifgsm", steps), model.inputs)


def test_apgd_matches_torchattacks(monkeypatch):
    """Its APGD takes one label for each image, so it gets logits whose loss grows with the mean pixel loss."""
    model, batch, steps = Segmenter(), make_batch(1), 40
    start = sample_start("apgd")
    start.flatten(1)[range(4), batch.images.flatten(1).argmin(1)] = EPSILON  # It scales each start to this maximum.
    monkeypatch.setattr(apgd, "sample_random_start", lambda batch: Iterate(start.clone()))
    actual = record_iterates("apgd", steps)

    def classify(images):
        losses = F.cross_entropy(model(images), batch.masks[:, 0].long(), reduction="none").mean((1, 2))
        return torch.stack([torch.zeros_like(losses), losses], 1)

    attack = torchattacks.APGD(toys.FunctionModule(classify), eps=EPSILON / 255, steps=steps)
    attack.set_device("cpu")
    monkeypatch.setattr(torch, "rand", lambda shape: (start / EPSILON + 1) / 2)
    attack.attack_single_run(batch.images / 255, torch.zeros(4).long())
    assert_same_iterates(actual, model.inputs)


def weight_like_segpgd(logits, labels, progress):
    return torch.where(logits.argmax(1) == labels, 1 - progress / 2, progress / 2)


def weight_like_cospgd(logits, labels, progress):
    return F.cosine_similarity(logits.softmax(1), F.one_hot(labels, 2).permute(0, 3, 1, 2).float(), dim=1).detach()


@pytest.mark.parametrize(("name", "weight"), [("segpgd", weight_like_segpgd), ("cospgd", weight_like_cospgd)])
def test_weighted_pgd_matches_multi_class_definition(name, weight):
    model, batch, steps = Segmenter(), make_batch(1), 10
    clean, labels = batch.images, batch.masks[:, 0].long()
    images = clean + sample_start(name)
    for step in range(steps):
        logits = model(images.requires_grad_() / 255)
        loss = (weight(logits, labels, step / steps) * F.cross_entropy(logits, labels, reduction="none")).sum()
        images = images.detach() + EPSILON / 3 * torch.autograd.grad(loss, images)[0].sign()
        images = images.clamp(clean - EPSILON, clean + EPSILON).clamp(0, 255)
    assert_same_iterates(record_iterates(name, steps), model.inputs)


def test_apgd_result_is_independent_of_batch():
    flatness = toys.Flatness()
    module = toys.FunctionModule(
        lambda images: flatness(images.mean(1, True).lerp(images, 0.03 + 0.3 * (images.mean((1, 2, 3), True) > 0.52)))
    )

    def run_audit(batch_size):
        run = rlgc.audit(module, toys.make_forgeries(4), attacks="apgd", steps=20, batch_size=batch_size)
        return [row.gradients for row in run.results], [row.kappa for row in run.results]

    (gradient_counts, kappas), (_, expected) = run_audit(4), run_audit(1)
    assert len(set(gradient_counts)) > 1
    assert kappas == pytest.approx(expected, abs=0.01)


def run_torchattacks_pgd(model, images, labels, epsilon, steps):
    return torchattacks.PGD(model, eps=epsilon, alpha=epsilon / 4, steps=steps)(images, labels)


def test_external_attack_is_scored_under_its_name_and_repeats():
    thread_count, attack = threading.active_count(), ExternalAttack(run_torchattacks_pgd, "theirs")
    first, again = (rlgc.audit(toys.flatness(), toys.make_forgeries(3), attacks=attack, steps=20) for _ in range(2))
    assert first.results == again.results
    assert first.record.attacks["theirs"].beaten.value == 1
    assert all(0 < row.gradients < 20 and row.largest_change <= 4 for row in first.results)
    assert threading.active_count() == thread_count


def test_external_attack_is_stopped_at_gradient_budget():
    attack = ExternalAttack(lambda *arguments: run_torchattacks_pgd(*arguments[:4], steps=1000), "greedy")
    run = rlgc.audit(toys.build_robust_module(), toys.make_forgeries(2), attacks=attack, steps=5)
    assert [row.gradients for row in run.results] == [5, 5]
    assert run.record.detector_calls["gradients"] == 10


def test_external_attack_receives_true_gradient():
    module, gradients = toys.Flatness(0.1), []

    def compare_gradients(model, images, labels, epsilon, steps):
        images.requires_grad_()
        losses = F.cross_entropy(model(images), labels), F.binary_cross_entropy(module(images)[:, 0], labels.float())
        gradients.extend(torch.autograd.grad(loss, images)[0] for loss in losses)
        return images

    rlgc.audit(module, toys.make_forgeries(1), attacks=ExternalAttack(compare_gradients))
    actual, expected = gradients
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_external_attack_beyond_epsilon_is_an_error():
    attack = ExternalAttack(lambda model, images, labels, *_: torchattacks.FGSM(model)(images, labels), "default")
    with pytest.raises(rlgc.RlgcError, match="by 8/255, more than epsilon 4/255"):
        rlgc.audit(toys.flatness(), toys.make_forgeries(1), attacks=attack)


def test_error_in_external_attack_reaches_caller():
    with pytest.raises(ZeroDivisionError):
        rlgc.audit(toys.flatness(), toys.make_forgeries(2), attacks=ExternalAttack(lambda *_: 1 / 0, "broken"))


def test_function_named_pgd_is_not_reported_as_pgd():
    def pgd(model, images, labels, epsilon, steps):
        return images

    record = rlgc.audit(toys.flatness(), toys.make_forgeries(1), attacks=ExternalAttack(pgd), steps=2).record
    assert list(record.attacks) == ["custom-pgd"]
    assert "pgd did not run" in " ".join(record.warnings)


def test_subclass_is_not_reported_as_pgd():
    @dataclass(frozen=True)
    class Idle(PGD):
        def update_iterate(self, step_index, iterate, response):
            pass

    record = rlgc.audit(toys.flatness(), toys.make_forgeries(1), attacks=[Idle(), Idle("mine")], steps=2).record
    assert list(record.attacks) == ["Idle", "mine"]
    assert "pgd did not run" in " ".join(record.warnings)
