"""The second stage of `rlgc`. The tests with pretrained backbones download them."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import toys
from PIL import Image
from torch import nn

import rlgc
from rlgc.attacks import surrogate_search
from rlgc.attacks.rlgc import RLGC, FloodingRLGC
from rlgc.data.synthesis.embedded import build_training_forgeries
from rlgc.devices import seed_torch
from rlgc.evaluation import attack_training, plan
from rlgc.learning.environment import Environment
from rlgc.progress import ignore_progress
from rlgc.storage.headers import PolicyLogRow, PolicyTraining, QueryCost
from rlgc.storage.summary import Capabilities
from rlgc.surrogate import selection
from rlgc.surrogate.backbones import BANK, Backbone
from rlgc.surrogate.mosaics import MosaicSampler
from rlgc.surrogate.network import SurrogateNetwork
from rlgc.surrogate.substitute import copy_substitute
from rlgc.tensors import CPU

TRAINING_DATA = toys.make_forgeries(8, 100)


class TintSurrogate(nn.Module):
    """It models only the response of `toys.Flatness` to a tint."""

    def __init__(self, tint):
        super().__init__()
        self.tint = nn.Parameter(torch.tensor(tint))

    def forward(self, images):
        return (4 - self.tint * toys.apply_blur(255 * (images[:, 2:] - images[:, 1:2]), 7)).sigmoid()


class BackboneDetector(nn.Module):
    """A random linear head on a public backbone, whose weights have noise in place of fine-tuning."""

    def __init__(self, name, input_size):
        super().__init__()
        self.backbone, self.input_size = Backbone(name), input_size
        self.head = nn.Conv2d(self.backbone.channel_counts[2], 1, 1)
        for parameter in self.backbone.parameters():
            parameter.data *= 1 + 0.05 * torch.randn_like(parameter)

    def forward(self, images):
        inputs = F.interpolate(images, self.input_size or images.shape[2:], mode="bilinear")
        logits = self.head(F.layer_norm((features := self.backbone(inputs)[2]), features.shape[1:]))
        return F.interpolate(logits, images.shape[2:], mode="bilinear").sigmoid()


def attack_with_surrogate(tint, data, **options):
    """The policy's only sub-policy tints the wrong way."""
    attack = RLGC(policy=toys.build_tint_policy(-3), surrogate=rlgc.load_detector(TintSurrogate(tint)))
    return rlgc.audit(toys.build_function(), data, attacks=attack, **options)


@pytest.fixture
def small_budgets(monkeypatch):
    monkeypatch.setattr(plan, "MIN_SURROGATE_QUERIES", 100)


def test_surrogate_takes_over_from_stalled_policy_within_mask():
    run = attack_with_surrogate(3.0, toys.make_forgeries(3), out="run")
    assert [(row.outcome, row.queries) for row in run.results] == [("hidden", 4)] * 3
    image, mask = toys.make_forgery(0)
    is_perturbed = (np.asarray(Image.open(min(Path("run/images/rlgc").iterdir()))) != image).any(2)
    assert is_perturbed[mask].any() and not is_perturbed[~mask].any()


def test_refit_corrects_surrogate_with_wrong_gradient(monkeypatch):
    assert attack_with_surrogate(-0.0005, toys.make_forgeries(1)).results[0].outcome == "hidden"
    monkeypatch.setattr(surrogate_search, "get_learning_rate", lambda surrogate: 0)
    assert attack_with_surrogate(-0.0005, toys.make_forgeries(1)).results[0].outcome != "hidden"


def test_result_is_independent_of_other_images():
    def attack_forgeries(forgeries):
        with seed_torch(0):
            surrogate = rlgc.load_detector(nn.Sequential(nn.Conv2d(3, 1, 5, padding=2), nn.Sigmoid()))
        attack = RLGC(policy=toys.build_tint_policy(-3), surrogate=surrogate)
        run = rlgc.audit(toys.build_function(), forgeries, attacks=attack, full_budget=True)
        return {row.clean_kappa: (row.kappa, row.mse, row.auc) for row in run.results}

    forgeries = toys.make_forgeries(3)
    together, alone = attack_forgeries(forgeries), attack_forgeries(forgeries[2:])
    assert len(together) == 3 and all(mse for _, mse, _ in alone.values())
    assert alone.items() <= together.items()


@pytest.mark.parametrize(("name", "input_size"), [("convnext", None), ("vit", None), ("mobilenet", 160)])
def test_backbone_and_input_size_are_identified_from_predictions(monkeypatch, name, input_size):
    for constant in ("SCREENING_PIXELS", "FINAL_PIXELS"):
        monkeypatch.setattr(selection, constant, 2 * 128**2)
    names = ["convnext", "vit", "mobilenet"]
    backbones = {name: Backbone(name).requires_grad_(False) for name in names}
    candidates = [selection.Candidate(name, size) for name in names for size in (None, 160)]
    sampler = MosaicSampler(build_training_forgeries(max_count=4), (128, 128), CPU)
    with seed_torch(0):
        environment = Environment(rlgc.load_detector(toys.to_function(BackboneDetector(name, input_size))), 4, CPU)
        rng = np.random.default_rng(0)
        best, *_ = selection.rank_candidates(candidates, backbones, environment, sampler, rng, ignore_progress)
    assert (best.backbone, best.input_size) == (name, input_size)
    assert best.match > selection.MIN_MATCH
    assert environment.cost.images == selection.count_selection_queries(len(candidates), sampler.shape)


def build_cell_detector(input_size, stride):
    def predict_maps(images):
        inputs = F.interpolate(images, input_size or images.shape[2:], mode="bilinear")
        cells = F.avg_pool2d(inputs.mean(1, keepdim=True), stride)
        return F.interpolate(8 * cells - 4, images.shape[2:], mode="bilinear").sigmoid()

    module = nn.Identity()
    module.forward = predict_maps
    return rlgc.load_detector(module)


def measure_cell_count(detector, shape):
    sampler = MosaicSampler(build_training_forgeries(max_count=4), shape, CPU)
    with seed_torch(0):
        return selection.measure_cell_count(Environment(detector, 4, CPU), sampler, np.random.default_rng(0))


@pytest.mark.parametrize("shape", [(256, 256), (200, 330)])
@pytest.mark.parametrize(("input_size", "stride"), [(160, 4), (224, 4), (288, 8), (384, 16)])
def test_input_size_is_among_the_candidates_from_the_maps_curvature(shape, input_size, stride):
    cell_count = measure_cell_count(build_cell_detector(input_size, stride), shape)
    assert cell_count == input_size // stride
    assert input_size in [each.input_size for each in selection.list_candidates(["vit"], shape, cell_count)]


@pytest.mark.parametrize(("input_size", "expected"), [(192, 48), (None, None)])
def test_resizing_is_detected_although_crops_are_predicted_consistently(input_size, expected):
    detector = build_cell_detector(input_size, stride=4)
    detector.capabilities = Capabilities(crop=64, any_size=True)
    assert measure_cell_count(detector, (256, 256)) == expected


def test_substitute_gets_a_score_with_weights_of_its_own():
    substitute = rlgc.load_detector(TintSurrogate(3.0))
    surrogate = copy_substitute(substitute, needs_score=True)
    images = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)).mul(20).requires_grad_()
    maps, scores = surrogate.forward(images, "surrogate")
    torch.testing.assert_close(maps, substitute.forward(images, "surrogate").maps)
    scores.logit(1e-9).sum().backward()
    assert [parameter.grad is not None for parameter in surrogate.network.parameters()] == [False, True]


@pytest.mark.parametrize(("skips_forgeries", "expected"), [(False, True), (True, False)])
def test_flooding_surrogate_frames_authentic_image(skips_forgeries, expected):
    policy = toys.build_tint_policy(0, goal="flood")
    surrogate = rlgc.load_detector(TintSurrogate(3.0))
    attack = FloodingRLGC(policy=policy, surrogate=surrogate, surrogate_skips_forgeries=skips_forgeries)
    flat_image = np.full((64, 64, 3), (100, 100, 103), np.uint8)
    run = rlgc.audit(toys.build_function(), [*toys.make_forgeries(1), (flat_image, None)], attacks=attack)
    assert [row.outcome for row in run.untouched] == ["framed"]
    assert (run.results[0].outcome != "survived") == expected


@pytest.mark.parametrize("name", BANK)
def test_every_backbone_predicts_maps_and_scores_at_odd_sizes(name):
    network = SurrogateNetwork(Backbone(name, pretrained=False), input_size=None, has_score=True)
    maps, scores = network(torch.rand(2, 3, 37, 70))
    assert (maps.shape, scores.shape) == ((2, 1, 37, 70), (2,))


def test_mosaic_has_more_forged_pixels_than_its_sources_and_matching_masks():
    data = rlgc.load_data(toys.make_forgeries(6, height=300, width=300))
    with seed_torch(0):
        images, masks = MosaicSampler(data, (256, 200), CPU).sample_batch(4, 1, np.random.default_rng(0))
    assert images.shape == (4, 3, 256, 200)
    assert masks.float().mean() > 10 * np.mean([sample.mask.mean() for sample in data])
    is_forged_pair = masks[..., 1:] & masks[..., :-1]
    assert (images.diff(dim=3) != 0)[is_forged_pair.expand(-1, 3, -1, -1)].float().mean() < 0.01


def test_known_backbone_is_stated_budgeted_and_reused(cli, small_budgets, data, train_data):
    arguments = ["audit", "--detector", toys.get_spec("build_robust_function"), "--data", data, "--out", "run"]
    arguments += ["--attack", "rlgc", "--queries", 4, "--train-data", train_data, "--train-queries", 400]
    assert cli(*arguments, "--backbone", "convnext").code == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert "The attacker knew the backbone, convnext." in summary["verdict"]
    assert "No gradient attack ran" in summary["verdict"]
    assert 200 < summary["training"]["rlgc-surrogate"]["cost"]["queries"] <= 400
    assert summary["detector_calls"]["training"] <= 400
    assert "as mosaics of crops, starting from convnext" in " ".join(Path("run/report.html").read_text().split())
    assert "the convnext backbone, which the attacker knows" in rlgc.write_report("run", out="table.md").read_text()

    path = Path("run/images/rlgc/0.png")
    first_image, surrogate_time = path.read_bytes(), Path("run/policies/rlgc-surrogate.safetensors").stat().st_mtime
    path.unlink()
    assert cli(*arguments, "--backbone", "convnext").code == 0
    assert path.read_bytes() == first_image
    assert Path("run/policies/rlgc-surrogate.safetensors").stat().st_mtime == surrogate_time
    assert cli(*arguments, "--backbone", "vit").code == 2


@pytest.mark.parametrize(("policy_tint", "is_trained"), [(3, False), (-3, True)])
def test_fallback_of_successful_policy_is_trained_only_for_a_surviving_image(monkeypatch, policy_tint, is_trained):
    def train_policy(trainer, attack, task):
        policy, row = toys.build_tint_policy(policy_tint), PolicyLogRow.model_construct(validation_beaten=1)
        cost = QueryCost(queries=0, images=0, megapixels=0, seconds=0)
        policy.training = PolicyTraining.model_construct(stopped="beaten", log=[row] * 3, cost=cost)
        return policy

    monkeypatch.setattr(attack_training.AttackTrainer, "_train_policy", train_policy)
    monkeypatch.setattr(attack_training, "FALLBACK_QUERIES", 80)
    monkeypatch.setattr(timm, "create_model", None)
    options = {"attacks": "rlgc", "train_data": TRAINING_DATA, "substitute": TintSurrogate(3.0)}
    first, resumed = (rlgc.audit(toys.flatness(), toys.make_forgeries(3), "run", **options) for _ in range(2))
    assert {row.outcome for row in first.results} == {"hidden"}
    for run in (first, resumed):
        assert ("rlgc-surrogate" in run.record.training) == is_trained
        assert run.record.detector_calls["training"] == 80 * is_trained


def test_easy_detector_needs_no_backbone(monkeypatch):
    monkeypatch.setattr(timm, "create_model", None)
    run = rlgc.audit(toys.flatness(), toys.make_forgeries(2), attacks="rlgc", train_data=TRAINING_DATA)
    assert list(run.record.training) == ["rlgc"]
    assert {row.outcome for row in run.results} == {"hidden"}


def test_audit_without_network_ends_with_weak_verdict(process, data, train_data, tmp_path):
    toys.build_tint_policy(0).save("policy.safetensors")
    result = process(
        *("audit", "--detector", toys.get_spec("build_robust_module"), "--data", data, "--out", "run"),
        *("--attack", "rlgc", "--train-data", train_data, "--train-queries", 16_000),
        *("--policy", "policy.safetensors"),
        *("--substitute", toys.get_spec("flatness"), "--queries", 4),
        HF_HUB_OFFLINE="1",
        HF_HUB_CACHE=str(tmp_path / "empty-cache"),
    )
    assert result.returncode == 0, result.stderr
    assert "216 MB" in " ".join((result.stdout + result.stderr).split())
    black_box = next(line for line in rlgc.load_run("run").record.lines if line.who == "black-box")
    assert any(f"{', '.join(BANK)} could not be downloaded" in warning for warning in black_box.doubts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet", "train_queries": 8000}, "--backbone resnet needs --train-queries 16000"),
        ({"substitute": "resnet"}, "Pass --backbone resnet"),
        ({"substitute": nn.Conv2d(3, 5, 1)}, "--substitute cannot be loaded as a detector"),
        ({"substitute": toys.flatness().requires_grad_(False)}, "has no weights to train"),
    ],
)
def test_unusable_surrogate_options_are_refused_before_training(options, message):
    with pytest.raises(rlgc.RlgcError, match=message):
        rlgc.audit(toys.flatness(), toys.make_forgeries(2), "run", attacks="rlgc", **options)
    assert not Path("run/policies").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet19", "is unknown"), ("swin_tiny_patch4_window7_224.ms_in1k", "gives no feature maps at every image size")],
)
def test_unusable_backbone_is_refused_before_any_query(name, message):
    module = toys.flatness()
    with pytest.raises(rlgc.RlgcError, match=f"--backbone {name} {message}"):
        rlgc.audit(module, toys.make_forgeries(1), backbone=name)
    assert module.images_seen == 0
