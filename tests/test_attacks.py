from dataclasses import replace

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from toys import build_noise_sensitive_module

import rlgc
from rlgc.attacks import ATTACKS, Entry, policy_step
from rlgc.attacks.base import AttackBatch, InvalidQueryError
from rlgc.attacks.interface import Step, WhiteBoxAttack
from rlgc.attacks.rlgc import RLGC
from rlgc.detectors.prediction import Predictions
from rlgc.distortion import compute_ssim
from rlgc.learning.environment import State, apply_actions
from rlgc.learning.policy import COMPACT_PAPER, Policy
from rlgc.tensors import images_to_tensor, maps_to_tensor, tensor_to_images


def run_attack(detector, name, **options):
    policy = Policy.untrained(COMPACT_PAPER) if name == "rlgc-paper" else None
    return rlgc.audit(detector, toys.make_forgeries(2), attacks=name, policy=policy, **{"train_queries": 0} | options)


@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_respects_threat_model_and_is_deterministic(name):
    first, again = (
        run_attack(toys.build_robust_module(), name, queries=12, steps=7, epsilon=2).results for _ in range(2)
    )
    assert first == again
    assert all(row.outcome == "survived" and row.largest_change <= 2 for row in first)
    for row in first:
        if ATTACKS[name].attacker == "black-box":
            assert (1 < row.queries <= 12, row.gradients) == (True, 0)
        else:
            assert (0 < row.gradients <= 7, row.queries) == (True, 0)


@pytest.mark.parametrize(
    "name", [name for name in ATTACKS if name != "rlgc-flood"]
)  # Noise causes no false positive here.
def test_every_attack_succeeds_on_weak_detector(name):
    # A perfectly flat region has no gradient towards noise, so one step needs a detector with another vulnerability.
    detector = toys.flatness() if name == "fgsm" else build_noise_sensitive_module()
    assert {row.outcome for row in run_attack(detector, name).results} <= {"hidden", "flooded"}


@pytest.mark.parametrize("name", ["square", "stripes"])
def test_random_search_improves_with_larger_budget(name):
    small_budget, large_budget = (
        run_attack(toys.Flatness(0.7), name, queries=n).record.worst_case.all.f1.value for n in (9, 400)
    )
    assert large_budget < small_budget - 0.15


def test_learned_noise_lowers_distortion_and_resamples_one_square():
    (image, mask), inputs = toys.make_forgery(0), []
    detector = rlgc.load_detector(lambda query: inputs.append(query) or mask.astype(np.float32))
    run = rlgc.audit(detector, [(image, mask)], attacks="learned-noise", queries=601, monitors=False)
    sent = [query for query in inputs if not np.array_equal(query, image)][-run.results[0].queries + 1 :]
    perturbations = [query.astype(int) - image for query in sent]
    assert set(np.unique(perturbations)) == {-4, 0, 4}
    assert np.array_equal(perturbations[0][::2, ::2, 0], perturbations[0][1::2, 1::2, 2])
    assert 0 < (perturbations[1] != perturbations[0]).any(2).mean() <= 0.01
    # The prediction is constant, so only the distortion can fall.
    assert compute_ssim(image, sent[-1]) > compute_ssim(image, sent[0]) + 0.005


def test_transfer_learns_vulnerability_from_predictions():
    options = {"substitute": toys.Flatness(tint=-0.02), "train_data": toys.make_forgeries(8, 100)}
    assert {row.outcome for row in run_attack(toys.build_function(), "transfer", **options).results} == {"survived"}
    trained = run_attack(toys.build_function(), "transfer", train_queries=800, **options)
    assert {row.outcome for row in trained.results} <= {"hidden", "flooded"}
    assert (trained.record.detector_calls["training"], options["substitute"].tint) == (800, -0.02)


def test_surfree_shrinks_perturbation():
    small_budget, large_budget = (
        run_attack(build_noise_sensitive_module(), "surfree", queries=n).results[0] for n in (2, 200)
    )
    assert large_budget.outcome == "hidden"
    assert large_budget.mse < small_budget.mse / 4


def test_ifgsm_succeeds_where_noise_fails():
    assert {row.outcome for row in run_attack(toys.flatness(), "ifgsm").results} <= {"hidden", "flooded"}
    assert {row.outcome for row in run_attack(toys.flatness(), "noise", epsilon=2).results} == {"survived"}


def test_invalid_single_image_query_raises(monkeypatch):
    monkeypatch.setitem(ATTACKS, "invalid", Entry(lambda target: (target.image // 2 for _ in range(9))))
    with pytest.raises(InvalidQueryError, match="epsilon"):
        run_attack(toys.build_robust_module(), "invalid")
    for wrong in (lambda target: target.image.astype(np.float32), lambda target: target.image[1:]):
        with pytest.raises(InvalidQueryError, match="uint8"):
            run_attack(
                toys.build_robust_module(),
                Entry(lambda target, wrong=wrong: (wrong(target) for _ in range(9)), "wrong"),
            )


def test_white_box_iterate_beyond_epsilon_is_no_candidate():
    class Greedy(WhiteBoxAttack):
        def run(self, target):
            while True:
                yield Step(target.image + np.array([0, 0, 5], np.uint8), lambda logits, score: logits.sum())

    assert {
        (row.outcome, row.mse, row.gradients) for row in run_attack(toys.flatness(), Greedy("g"), steps=3).results
    } == {("survived", 0, 3)}
    assert {row.outcome for row in run_attack(toys.flatness(), Greedy("g"), epsilon=5).results} == {"hidden"}


def test_attack_parameters_are_recorded():
    slow = replace(ATTACKS["pgd"], name="slow", momentum=0.1)
    record = run_attack(toys.flatness(), [slow, "pgd"]).record
    assert [record.settings.parameters[name]["momentum"] for name in ("slow", "pgd")] == [0.1, ATTACKS["pgd"].momentum]


def test_registered_attack_is_reported_by_another_process(process, monkeypatch):
    monkeypatch.setitem(
        ATTACKS, "mine $x$", Entry(lambda target: (target.changed_by(target.signs(3)) for _ in range(3)))
    )
    monkeypatch.setitem(ATTACKS, "mine", ATTACKS["mine $x$"])
    run_attack(toys.flatness(), "mine", out="run")
    assert process("report", "run").returncode == 0
    with pytest.raises(rlgc.RlgcError, match="valid directory name"):
        run_attack(toys.flatness(), "mine $x$")


def test_policy_perturbs_only_inside_mask():
    run_attack(toys.build_robust_module(), "rlgc", out="run")
    image, mask = toys.make_forgery(0)
    assert np.array_equal(np.array(Image.open("run/images/rlgc/00000.png"))[~mask], image[~mask])


def test_tiled_policy_step_equals_whole_image_step(monkeypatch):
    monkeypatch.setattr(policy_step, "TILE_SIZE", 128)
    image, mask = (np.random.default_rng(0).integers(120, 124, (400, 400, 3), np.uint8), np.zeros((400, 400), bool))
    mask[91:180, 103:130] = mask[350:371, 340:377] = True
    policy, images, masks = rlgc.load_policy(), images_to_tensor(image[None]), maps_to_tensor(mask[None])
    batch = AttackBatch(images.byte(), masks.bool(), epsilon=4, budget=8, clean=Predictions(masks, None))
    tiled = tensor_to_images(next(RLGC(policy=policy).run_batch(batch)).images)[0]
    state = State(images, images, masks, masks)
    whole = tensor_to_images(apply_actions(state, policy.act(state, torch.Generator()), 4))[0]
    assert (tiled != image).sum() > 1000
    assert (tiled != whole).sum() <= 2
    assert sum(mask[tile.box].size for tile in policy_step.cover_region(mask, 16)) < mask.size / 2
