"""Policy training with both learners: learning, budgets, batching, resuming and A3C."""

import csv
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import toys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlgc
from rlgc.learning import validation
from rlgc.learning.environment import Environment
from rlgc.learning.paired.learner import PairedLearner
from rlgc.learning.paired.reward import Reward
from rlgc.learning.paper.learner import PaperLearner
from rlgc.learning.policy import PAIRED, Policy, build_sub_policy
from rlgc.storage.weights import hash_weights

TRAINING_DATA = toys.make_forgeries(12, first=100)
UNTRAINED_POLICY = Policy.untrained(PAIRED)


def measure_success_rate(policy, detector=None):
    attack = rlgc.load_policy(policy).attack
    data = toys.make_forgeries(6)
    run = rlgc.audit(detector or toys.flatness(), data, policy=policy, queries=4, epsilon=2, attacks=attack)
    return run.summary["worst_case"]["beaten"]["value"]


def train_paired_policy(detector, output_path=None, **options):
    return rlgc.train_policy(detector, TRAINING_DATA, output_path, policy=UNTRAINED_POLICY, **options)


def record_training_batches(monkeypatch, module):
    """Return a list that receives the shape of each batch that the environment sends to `module`."""
    shapes = []
    query_detector = Environment.query_detector

    def query_and_record(environment, images):
        with module.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
            return query_detector(environment, images)

    monkeypatch.setattr(Environment, "query_detector", query_and_record)
    return shapes


def test_paired_learner_learns_within_budget(monkeypatch):
    detector = toys.flatness()
    batch_shapes = record_training_batches(monkeypatch, detector)
    policy = train_paired_policy(detector, "p.safetensors", train_queries=600)
    assert 500 < policy.training.cost.images == sum(shape[0] for shape in batch_shapes) <= 600
    assert measure_success_rate(policy) == measure_success_rate("p.safetensors") == 1


def test_paired_learner_fails_with_negated_reward(monkeypatch):
    compute_reward = Reward.__call__
    monkeypatch.setattr(Reward, "__call__", lambda *arguments: -compute_reward(*arguments))
    assert measure_success_rate(train_paired_policy(toys.flatness(), train_queries=600)) == 0


def test_paired_learner_learns_from_binary_masks():
    def predict_binary_mask(image):
        return toys.build_function()(image) > 0.5

    policy = train_paired_policy(predict_binary_mask, train_queries=800)
    assert measure_success_rate(policy, predict_binary_mask) == 1


@pytest.mark.parametrize(("budget", "crop_size"), [(1, 64), (40, 64), (100, 64), (173, 64), (100, 128), (400, 128)])
def test_training_never_exceeds_small_budget(monkeypatch, budget, crop_size):
    detector = toys.build_robust_module()
    batch_shapes = record_training_batches(monkeypatch, detector)
    data = toys.make_forgeries(6, height=crop_size, width=crop_size)
    training = rlgc.train_policy(detector, data, train_queries=budget, crop=crop_size).training
    queries = sum(count * height * width for count, _, height, width in batch_shapes) // 64**2
    assert training.cost.queries == queries <= budget
    assert (training.log[-1].episodes > 0) == (budget >= 100)


def test_training_fills_detector_batches_up_to_batch_size(monkeypatch):
    detector = toys.build_robust_module()
    batch_shapes = record_training_batches(monkeypatch, detector)
    rlgc.train_policy(detector, toys.make_forgeries(40), train_queries=2000, batch_size=32, epsilon=1)
    batch_sizes = [shape[0] for shape in batch_shapes]
    assert max(batch_sizes) == 32
    assert np.mean(batch_sizes) >= 12


def test_trained_policy_does_not_depend_on_batch_size():
    def predict_separately(images):
        return torch.cat([module(image[None].contiguous()) for image in images])

    module = toys.flatness()
    policies = [
        train_paired_policy(toys.FunctionModule(predict_separately), train_queries=300, batch_size=batch_size)
        for batch_size in (3, 64)
    ]
    assert [len(policy.sub_policies) for policy in policies] == [2, 2]
    assert hash_weights(policies[0].sub_policies) == hash_weights(policies[1].sub_policies)


@pytest.mark.parametrize(
    ("crop_cost", "round_queries", "expected_batch", "expected_pairs"),
    [(1, 40, 2, 2), (1, 600, 4, 2), (1, 8000, 16, 2), (4, 8000, 4, 2), (16, 8000, 1, 2), (3000, 10**6, 1, 1)],
)
def test_batch_scales_with_round_length_and_crop_area(crop_cost, round_queries, expected_batch, expected_pairs):
    learner = PairedLearner().scale_batch(crop_cost, round_queries)
    assert (learner.batch, learner.pairs_per_crop) == (expected_batch, expected_pairs)


def test_batched_validation_matches_separate_validation(monkeypatch):
    policy = rlgc.load_policy()
    detector = rlgc.load_detector(toys.build_noise_sensitive_module())
    data = rlgc.load_data([*toys.make_forgeries(3), *toys.make_forgeries(3, first=3, width=80)])

    def build_validator():
        environment = Environment(detector, 4, detector.device)
        return validation.Validator(environment, data, None, 6, validation.ValidationConfig())

    validator = build_validator()
    batched_results = validator.evaluate_sub_policies(policy)
    assert (len(validator.states), validator.detected_count) == (2, 6)
    assert len({result.loss for result in batched_results}) == len(policy.sub_policies)

    monkeypatch.setattr(validation, "MAX_BATCH_PIXELS", 1)
    for sub_policy, batched_result in zip(policy.sub_policies, batched_results, strict=True):
        (result,) = build_validator().evaluate_sub_policies(policy.with_sub_policies([sub_policy]))
        assert vars(batched_result) == pytest.approx(vars(result), abs=1e-2)


def test_paper_learner_learns():
    learner = PaperLearner(batch=4, steps=3, learning_rate=3e-3)
    options = {"method": "paper", "network": "compact", "crop": 32, "learner": learner}
    assert measure_success_rate(rlgc.train_policy(toys.flatness(), TRAINING_DATA, train_queries=4, **options)) == 0
    assert measure_success_rate(rlgc.train_policy(toys.flatness(), TRAINING_DATA, train_queries=500, **options)) == 1


class ColumnParity(toys.Flatness):
    """It is evaded by a period of two columns in blue against green, and not by a uniform tint."""

    def logits(self, images):
        signs = 1 - 2 * (torch.arange(images.shape[3]) % 2)
        alternation = toys.apply_blur(255 * signs * (images[:, 2:] - images[:, 1:2]), 15)
        return super().logits(images.mean(1, keepdim=True).expand_as(images)) - 6 * alternation


def test_repaired_rule_learns_a_periodic_pattern(cli, train_data):
    Path("model.py").write_text("from test_learning import ColumnParity\n")
    arguments = ("--detector", "model.py:ColumnParity", "--data", train_data, "--network", "compact", "--crop", 32)
    for queries, expected_rate in ((4, 0), (500, 1)):
        options = ("--method", "paper-repaired", "--train-queries", queries, "--out", f"{queries}.safetensors")
        assert cli("train-policy", *arguments, *options).code == 0
        assert measure_success_rate(f"{queries}.safetensors", ColumnParity()) == expected_rate
    with pytest.raises(rlgc.RlgcError, match=r"sets the method \(paper-repaired\)"):
        rlgc.train_policy(ColumnParity(), TRAINING_DATA, method="paper", policy="500.safetensors")


@pytest.mark.parametrize("network", ["compact", "efficientnet"])
def test_repaired_policy_repeats_its_tile_in_phase_and_only_in_the_mask(network):
    options = {"method": "paper-repaired", "network": network, "pretrained": False, "crop": 34}
    policy = rlgc.train_policy(toys.flatness(), TRAINING_DATA, train_queries=1, **options)
    signs = np.random.default_rng(0).choice([-1, 1], (4, 4, 3))
    policy.sub_policies[0].tile.data = torch.tensor(signs).permute(2, 0, 1).float()
    queried_images = []

    def predict_and_record(image):
        queried_images.append(image.copy())
        return toys.build_function()(image)

    image, mask = toys.make_forgery(0, 200, 220)
    rlgc.audit(predict_and_record, [(image, mask)], attacks="rlgc-paper", policy=policy, queries=2)
    expected = image + np.tile(signs, (50, 55, 1)) * mask[..., None]
    assert any(np.array_equal(queried, expected) for queried in queried_images)


def test_paper_networks_train_and_reload():
    options = {"method": "paper", "pretrained": False, "crop": 64, "learner": PaperLearner(batch=2, steps=1)}
    policy = rlgc.train_policy(toys.flatness(), TRAINING_DATA, "p.safetensors", train_queries=8, **options)
    assert round(sum(parameter.numel() for parameter in policy.sub_policies.parameters()) / 1e6, 1) == 26.7
    trained, untrained = policy.sub_policies[0], build_sub_policy(policy.config)
    for name in ("encoder.conv_stem", "actor.last", "critic.last"):
        assert not torch.equal(trained.get_submodule(name).weight, untrained.get_submodule(name).weight)
    assert hash_weights(rlgc.load_policy("p.safetensors").sub_policies) == hash_weights(policy.sub_policies)


def test_paper_networks_act_on_tiles_of_training_crop_size(monkeypatch):
    options = {"method": "paper", "pretrained": False, "crop": 32, "learner": PaperLearner(batch=2, steps=1)}
    policy = rlgc.train_policy(toys.flatness(), TRAINING_DATA, train_queries=1, **options)
    tile_shapes, queried_images = set(), []

    def brighten_dark_pixels(policy, state, *arguments):
        tile_shapes.add(state.image.shape[1:])
        return (state.image < 128).float()

    def predict_and_record(image):
        queried_images.append(image.copy())
        return toys.build_function()(image)

    monkeypatch.setattr(Policy, "act", brighten_dark_pixels)
    image, mask = toys.make_forgery(0, 70, 90)
    rlgc.audit(predict_and_record, [(image, mask)], attacks="rlgc-paper", policy=policy, queries=2)
    assert tile_shapes == {(3, 32, 32)}
    assert any(np.array_equal(queried, image + (image < 128)) for queried in queried_images)


def test_missing_imagenet_weights_raise_error(monkeypatch):
    def create_model_offline(name, pretrained, **options):
        assert pretrained
        raise ConnectionError("offline")

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    with pytest.raises(rlgc.RlgcError, match="--no-pretrained"):
        rlgc.train_policy(toys.flatness(), TRAINING_DATA, method="paper")


def build_command(train_data, output_path, *extra_arguments):
    UNTRAINED_POLICY.save("untrained.safetensors")
    detector = toys.get_spec("build_signalling_module")
    inputs = ["--policy", "untrained.safetensors", "--detector", detector, "--data", train_data]
    return ["train-policy", *inputs, "--out", output_path, "--train-queries", 1800, *extra_arguments]


def test_killed_training_resumes_to_identical_policy(cli, process, train_data):
    assert cli(*build_command(train_data, "complete.safetensors", "--tensorboard", "board")).code == 0
    command = build_command(train_data, "resumed.safetensors")
    assert process(*command, SIGNAL_AFTER_IMAGES="1400").returncode == -9
    assert not rlgc.load_policy("resumed.safetensors").training.finished
    assert "other seed" in cli(*command, "--seed", 1).err
    assert process(*command, SIGNAL_AFTER_IMAGES="1400").returncode == 0
    complete, resumed = (rlgc.load_policy(f"{name}.safetensors") for name in ("complete", "resumed"))
    assert hash_weights(complete.sub_policies) == hash_weights(resumed.sub_policies)
    assert complete.training.cost.images == resumed.training.cost.images
    assert "exists" in cli(*command, "--seed", 1).err

    log = list(csv.DictReader(Path("complete.log.csv").read_text().splitlines()))
    assert float(log[0]["validation_f1"]) > 0.5 > float(log[-1]["validation_f1"])
    assert len(EventAccumulator("board").Reload().Scalars("validation_f1")) == len(log)


def test_a3c_reports_dead_worker_and_resumes(process, train_data):
    command = build_command(train_data, "p.safetensors", "--workers", 2)
    failed = process(*command, SIGNAL_AFTER_IMAGES="500")
    assert (failed.returncode, "A worker died" in failed.stderr, "Traceback" in failed.stderr) == (2, True, False)
    assert Path("p.checkpoint").exists()
    assert process(*command).returncode == 0
    assert rlgc.load_policy("p.safetensors").training.cost.images <= 1800
    assert measure_success_rate("p.safetensors") == 1
