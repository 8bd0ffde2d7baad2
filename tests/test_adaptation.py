"""How an audit trains its policies: sub-policy selection, early stopping, training data and goals."""

from dataclasses import replace

import numpy as np
import pytest
import toys

import rlgc
from rlgc.attacks import PGD, RLGC
from rlgc.data.sample import hash_pixels
from rlgc.evaluation import plan
from rlgc.evaluation.verdict.validity import ValidityChecker, ValidityThresholds
from rlgc.learning import job
from rlgc.learning.environment import Environment
from rlgc.learning.loop import DIGEST_LENGTH
from rlgc.learning.paired.learner import PairedLearner
from rlgc.learning.policy import Policy
from rlgc.learning.schedule import Schedule
from rlgc.learning.validation import ValidationResult
from rlgc.metrics import ConfusionCounts
from rlgc.storage.headers import AttackTraining, PolicyLogRow
from rlgc.storage.weights import hash_weights

TRAINING_DATA = toys.make_forgeries(12, first=100)


def run_attack(policy):
    """Return the distinct (outcome, queries) of `policy` on two forgeries."""
    rows = rlgc.audit(toys.flatness(), toys.make_forgeries(2), attacks=policy.attack, policy=policy).results
    return {(row.outcome, row.queries) for row in rows}


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(job, "Schedule", lambda: Schedule(round_lengths=(100, 200)))


def test_attack_switches_sub_policy_without_progress():
    assert run_attack(toys.build_tint_policy(-9)) == {("survived", 9)}
    assert run_attack(toys.build_tint_policy(9, -9)) == {("hidden", 2)}
    assert run_attack(toys.build_tint_policy(-9, 0, 9)) == {("hidden", 6)}


def test_successful_initial_policy_is_reordered_and_not_trained():
    trained = rlgc.train_policy(toys.flatness(), TRAINING_DATA, policy=toys.build_tint_policy(-9, 9, 0))
    assert (len(trained.sub_policies), trained.sub_policies[0].head.bias[-1].item()) == (3, 9)
    assert (trained.training.stopped, trained.training.log[-1].episodes) == ("beaten", 0)
    assert trained.training.cost.images < 120


def test_training_stops_on_success_and_keeps_initial_sub_policies(short_rounds):
    initial_policy = toys.build_tint_policy(0)
    trained = rlgc.train_policy(toys.flatness(), TRAINING_DATA, policy=initial_policy)
    success_rates = [row.validation_beaten for row in trained.training.log]
    assert (trained.training.stopped, success_rates[0], success_rates[-1]) == ("beaten", 0, 1)
    assert success_rates.count(1) <= 2
    assert hash_weights(trained.sub_policies[1:]) == hash_weights(initial_policy.sub_policies)
    assert {outcome for outcome, _ in run_attack(trained)} == {"hidden"}


def test_training_stops_on_plateau_without_advice_to_train_longer(short_rounds):
    def predict_robust_mask(image):
        return (toys.build_robust_function()(image) > 0.5).astype(float)

    options = {"attacks": "rlgc", "train_data": TRAINING_DATA, "epsilon": 1, "backbone": "none"}
    run = rlgc.audit(predict_robust_mask, toys.make_forgeries(10), **options)
    training = run.record.training["rlgc"]
    assert (training.stopped, len(training.log), run.record.worst_case.survived) == ("levelled", 3, 10)
    assert "--train-queries" not in repr(run)
    assert "rlgc had no surrogate model" in repr(run)


def test_reaching_maximum_query_budget_gives_validity_warning(monkeypatch):
    monkeypatch.setitem(plan.TRAIN_QUERIES, "rlgc", 400)
    detector = toys.build_robust_module()
    run = rlgc.audit(detector, toys.make_forgeries(10), attacks="rlgc", train_data=TRAINING_DATA, epsilon=1)
    assert run.record.training["rlgc"].stopped == "ceiling"
    assert 300 < run.record.training["rlgc"].cost.queries <= 400
    assert ("reached the maximum query budget" in repr(run), "--train-queries" in repr(run)) == (True, False)


@pytest.mark.parametrize(
    ("earlier_success_rates", "success_rate", "loss", "expected"),
    [
        ([], 1, 0.5, None),
        ([0.5], 1, 0.5, None),
        ([0.9], 1, 0.5, "beaten"),
        ([1], 0.9, 0.5, "beaten"),
        ([0.5, 0.9], 1, 0.5, None),
        ([0.5, 0.9, 1], 1, 0.5, "beaten"),
        ([0.9] * 3, 0.9, 0.5, None),
        ([0.9] * 4, 0.9, 0.5, "levelled"),
        ([0.9] * 9, 0.9, 0.45, None),
    ],
)
def test_early_stopping_rule(earlier_success_rates, success_rate, loss, expected):
    log = [
        PolicyLogRow.model_construct(validation_beaten=rate, validation_f1=0.03, validation_mse=1)
        for rate in earlier_success_rates
    ]
    assert Schedule().find_stop_reason(log, ValidationResult(0.1, success_rate, 1, loss), best_loss=0.5) == expected


def test_policy_that_succeeds_slowly_trains_at_full_rate_for_two_rounds():
    slow_success = PolicyLogRow.model_construct(validation_beaten=1, validation_f1=0.11, validation_mse=1)
    result, schedule = ValidationResult(0.03, 1, 1, 0.03), Schedule()
    assert not schedule.should_fine_tune([slow_success])
    assert schedule.should_fine_tune([slow_success.model_copy(update={"validation_mse": 9})])
    assert schedule.find_stop_reason([slow_success], result, best_loss=0.5) is None
    assert schedule.find_stop_reason([slow_success] * 2, result, best_loss=0.5) == "beaten"


def test_fixed_budget_is_spent_and_worse_weights_are_discarded():
    initial_policy = toys.build_tint_policy(0.7)
    harmful_learner = replace(PairedLearner(), distortion_weight=1000, learning_rate=0.05)
    trained = rlgc.train_policy(
        toys.flatness(), TRAINING_DATA, policy=initial_policy, train_queries=500, learner=harmful_learner
    )
    assert 400 < trained.training.cost.queries <= 500
    assert trained.training.log[-1].validation_beaten < trained.training.log[0].validation_beaten
    assert hash_weights(trained.sub_policies) == hash_weights(initial_policy.sub_policies)


def build_toy_only_detector():
    """Return a detector that needs the toys' noisy background, and therefore misses the embedded forgeries."""
    module = toys.flatness()

    def predict(images):
        detail = (images - toys.apply_blur(images)).abs().mean(1, keepdim=True)
        return module(images) * (toys.apply_blur(detail, 41) > 0.025)

    return toys.FunctionModule(predict)


def test_cross_fitting_never_attacks_training_photo(monkeypatch):
    samples = []
    for image, mask in toys.make_forgeries(8):
        second_image, second_mask = image.copy(), mask.copy()
        second_image[:5, :20], second_mask[:5, :20] = image[mask][0], True
        samples += [(image, mask), (second_image, second_mask)]
    false_negatives = [(toys.make_authentic_image(seed)[0], toys.make_forgery(seed)[1]) for seed in range(4)]
    samples += false_negatives
    photo_by_digest = {hash_pixels(image)[:DIGEST_LENGTH]: index // 2 for index, (image, _) in enumerate(samples)}
    attacked_and_trained = set()
    act = Policy.act

    def act_and_record(policy, state, *arguments):
        if policy.training:  # The policies under validation have no training record.
            digests = set(policy.training.trained_on) & set(photo_by_digest)
            trained_photos = frozenset(photo_by_digest[digest] for digest in digests)
            for original in state.original.permute(0, 2, 3, 1).byte().contiguous().numpy():
                attacked_and_trained.add((photo_by_digest[hash_pixels(original)[:DIGEST_LENGTH]], trained_photos))
        return act(policy, state, *arguments)

    monkeypatch.setattr(Policy, "act", act_and_record)
    policy = toys.build_tint_policy(0)
    run = rlgc.audit(build_toy_only_detector(), samples, attacks="rlgc", policy=policy, train_queries=1200)
    assert set(run.record.training) == {"rlgc-half-1", "rlgc-half-2"}
    assert sum(training.cost.queries for training in run.record.training.values()) <= 1200
    assert {attacked for attacked, _ in attacked_and_trained} >= set(range(8))
    assert all(attacked not in trained and max(trained) < 8 for attacked, trained in attacked_and_trained)
    assert run.record.worst_case.hidden == 16


def test_false_positive_attack_is_learned_and_succeeds_on_authentic_images():
    initial_policy = toys.build_tint_policy(0, goal="flood")
    policy = rlgc.train_policy(toys.flatness(), TRAINING_DATA, policy=initial_policy, train_queries=900)
    data = [*toys.make_forgeries(3), toys.make_authentic_image(0)]
    run = rlgc.audit(toys.flatness(), data, attacks="rlgc-flood", policy=policy)
    assert [row.outcome for row in (*run.results, *run.untouched)] == ["flooded"] * 3 + ["framed"]
    assert run_attack(toys.build_tint_policy(9, goal="flood")) == {("survived", 9)}


def test_false_positive_attack_trains_only_if_it_could_change_verdict():
    def list_trained_attacks(data, **options):
        detector = toys.build_noise_sensitive_module()
        run = rlgc.audit(detector, data, attacks=["rlgc", "rlgc-flood"], train_data=TRAINING_DATA, **options)
        return set(run.record.training)

    forgeries = toys.make_forgeries(2)
    assert list_trained_attacks(forgeries) == {"rlgc"}
    assert list_trained_attacks([*forgeries, toys.make_authentic_image(0)], train_queries=60) == {"rlgc", "rlgc-flood"}


def test_swapping_classes_preserves_kappa():
    image, mask = toys.make_forgery(0)
    shifted_mask = np.roll(mask, 9)
    detector = rlgc.load_detector(toys.flatness())
    state = Environment(detector, 4, detector.device, "flood").reset(image[None], shifted_mask[None])
    assert float(state.kappa) == pytest.approx(ConfusionCounts.from_map(detector(image), shifted_mask).kappa, abs=1e-4)
    assert np.array_equal(state.mask[0, 0].numpy(), ~shifted_mask)


def test_policy_learns_through_preprocessing(cli, train_data):
    command = "train-policy", "--detector", toys.get_spec("flatness"), "--data", train_data, "--out", "p.safetensors"
    toys.build_tint_policy(0).save("initial.safetensors")
    assert cli(*command, "--policy", "initial.safetensors", "--through", "jpeg-90", "--train-queries", 900).code == 0
    assert rlgc.load_policy("p.safetensors").training.settings["through"] == ["jpeg-90"]
    run = rlgc.audit(toys.flatness(), toys.make_forgeries(4), attacks="rlgc", policy="p.safetensors", through="jpeg-90")
    assert run.record.worst_case.hidden == 4


def test_plateau_where_white_box_attack_succeeds_gives_validity_warning():
    attacks, policy = ["rlgc", "pgd-hide"], toys.build_tint_policy(0)
    record = rlgc.audit(toys.flatness(), toys.make_forgeries(3), attacks=attacks, policy=policy).record
    row = PolicyLogRow.model_construct(validation_found=1, episodes=500)
    plateaued = AttackTraining.model_construct(log=[row], validation_crops=9, stopped="levelled")
    record = record.model_copy(update={"training": {"rlgc": plateaued}})
    checker = ValidityChecker(record, [RLGC(), PGD()], ValidityThresholds())
    assert "gradient attacks hide" in checker.list_warnings("black-box")[0]
