"""`--fail-under`, and the validity warnings that make a verdict fail it."""

import pytest
import toys

import rlgc
from rlgc.attacks.rlgc import RLGC, FloodingRLGC
from rlgc.evaluation.gates.threshold import Gate
from rlgc.evaluation.verdict.validity import ValidityChecker, ValidityThresholds
from rlgc.storage.headers import AttackTraining, PolicyLogRow, QueryCost

FORGERIES = toys.make_forgeries(10)
AUTHENTIC = [toys.make_authentic_image(seed) for seed in range(2)]
LEARNED_ATTACKS = [RLGC(), FloodingRLGC()]
STANDARD_CORRUPTIONS = [
    *("jpeg-95", "jpeg-90", "jpeg-75", "jpeg-50", "resize-75", "resize-50"),
    *("blur-3", "blur-7", "gaussian-3", "gaussian-23"),
]


def list_failures(run, gate):
    return Gate.parse(gate).list_failures(run.record)


def test_valid_verdict_passes_below_its_kappa_and_fails_above():
    run = rlgc.audit(
        toys.build_robust_module(),
        FORGERIES,
        attacks=[*STANDARD_CORRUPTIONS, "rlgc", "rlgc-flood", "noise", "stripes", "pgd"],
        train_data=toys.make_forgeries(20, 100),
        train_queries=3500,
        steps=40,
        epsilon=2,
    )
    assert run.record.warnings == []
    kappas = {attacker: group.worst_case.all.kappa.value for attacker, group in run.record.headline.items()}
    for target, kappa in (kappas | {"clean": run.record.clean.kappa.value}).items():
        assert run.passes(max(kappa - 1e-6, 0), target)
        assert not run.passes(f"{target}={kappa + 1e-6}")
    assert kappas["white-box"] < kappas["black-box"] - 0.01
    assert run.passes(kappas["white-box"] - 1e-6)
    assert not run.passes(kappas["white-box"] + 1e-6)


@pytest.mark.parametrize("build", [toys.build_robust_function, toys.build_detached_module, toys.build_rounding_module])
def test_bare_gate_fails_when_white_box_could_not_run(build, monkeypatch):
    monkeypatch.setattr(ValidityChecker, "_check_black_box", lambda *args: iter(()))
    run = rlgc.audit(build(), FORGERIES, train_queries=0, queries=2)
    (reason,) = list_failures(run, 0.1)
    assert "write black-box=0.1" in reason
    assert run.passes(0.1, "black-box")
    assert not run.passes(0, "white-box")


@pytest.mark.parametrize(
    ("options", "attacker", "expected"),
    [
        ({"attacks": "noise"}, "black-box", "rlgc did not run"),
        ({"attacks": "rlgc", "train_queries": 0}, "black-box", "not adapted"),
        ({"attacks": "rlgc", "train_queries": 0}, "black-box", "rlgc-flood did not run"),
        ({"attacks": "fgsm"}, "white-box", "pgd did not run"),
        ({"attacks": "pgd", "steps": 3}, "white-box", "too few"),
    ],
)
def test_weak_verdict_fails_gate(options, attacker, expected):
    run = rlgc.audit(toys.build_robust_module(), FORGERIES, queries=3, **options)
    assert run.record.headline[attacker].worst_case.all.kappa.value > 0.5
    assert expected in repr(run)
    assert not run.passes(0.1, attacker)
    assert run.passes(0.1, "clean")


def test_weak_attack_fails_gate_when_undetected_forgeries_hold_up_robust_kappa():
    record = rlgc.audit(toys.flatness(), FORGERIES[:1], attacks="fgsm").record
    (group,) = record.attackers
    assert group.worst_case.beaten.value == 1
    assert ValidityChecker(record, [], ValidityThresholds()).list_warnings("white-box") == []
    means = group.worst_case.all.model_copy(update={"kappa": record.clean.kappa.model_copy(update={"value": 0.4})})
    group = group.model_copy(update={"worst_case": group.worst_case.model_copy(update={"all": means})})
    checker = ValidityChecker(record.model_copy(update={"attackers": [group]}), [], ValidityThresholds())
    assert "pgd did not run" in checker.list_warnings("white-box")[0]


def test_everyday_gate_requires_standard_corruptions():
    run = rlgc.audit(toys.build_robust_module(), FORGERIES, attacks="jpeg-95")
    (reason,) = list_failures(run, "everyday=0.5")
    assert [name for name in STANDARD_CORRUPTIONS if name not in reason] == ["jpeg-95"]


@pytest.mark.parametrize(
    ("compute_score", "passes"),
    [
        (lambda maps: 0 * maps.mean((1, 2, 3)), False),
        (lambda maps: 1 + 0 * maps.mean((1, 2, 3)), False),
        (lambda maps: toys.apply_blur(maps, 9).amax((1, 2, 3)), True),
    ],
    ids=["always-negative", "always-positive", "informative"],
)
def test_clean_gate_applies_to_image_level_score(compute_score, passes):
    module = toys.build_robust_module()
    scored = toys.FunctionModule(lambda images: (maps := module(images), compute_score(maps)))
    run = rlgc.audit(rlgc.load_detector(scored, output=0, score_output=1), FORGERIES + AUTHENTIC, attacks="jpeg-95")
    assert run.record.clean.kappa.value > 0.8
    assert run.passes("clean=0.3") == passes


def test_attacker_gate_applies_to_image_level_score():
    robust, sensitive = toys.build_robust_module(), toys.build_noise_sensitive_module()
    scored = toys.FunctionModule(lambda images: (robust(images), sensitive(images).amax((1, 2, 3))))
    run = rlgc.audit(rlgc.load_detector(scored, output=0, score_output=1), FORGERIES, attacks="gaussian-3")
    assert run.passes("clean=0.5")
    assert run.record.worst_case.all.kappa.value > 0.5
    assert "everyday robust kappa of the image-level score is 0.000" in list_failures(run, "everyday=0.5")[0]


def test_white_box_verdict_is_weak_if_score_was_not_attacked():
    robust, scored = toys.build_robust_module(), toys.Scored()
    module = toys.FunctionModule(lambda images: (robust(images), scored(images)[1]))
    detector = rlgc.load_detector(module, output=0, score_output=1, score_activation="sigmoid")
    run = rlgc.audit(detector, FORGERIES[:1], attacks="pgd", steps=2, epsilon=1)
    assert "pgd-hide did not run" in repr(run)


def test_gradient_masking_makes_white_box_verdict_weak():
    sensitive, robust = toys.build_noise_sensitive_module(), toys.build_robust_module()
    masked = toys.FunctionModule(lambda x: sensitive(x.detach()) * 0.99 + 0.01 * robust(x) * x.mean(1, keepdim=True))
    run = rlgc.audit(masked, FORGERIES[:2], attacks=["stripes", "fgsm"], epsilon=1)
    assert "indicates gradient masking" in repr(run)


def test_cli_exits_1_for_failed_gate(cli, tmp_path):
    dataset = toys.write_dataset(tmp_path / "data", 10)

    def run_audit(out, *gates, factory="build_robust_module", data=dataset):
        options = [word for gate in gates for word in ("--fail-under", gate)]
        return cli(
            "audit", "--detector", toys.get_spec(factory), "--data", data, "--attack", "jpeg-90", "--out", out, *options
        )

    passed = run_audit("a", "clean=0.8", "clean=0.5")
    assert (passed.code, passed.out.count("Passes")) == (0, 2)
    failed = run_audit("a", "clean=0.999", "0.1")
    assert failed.code == 1
    assert "clean kappa is 0.9" in failed.out
    assert "Fails --fail-under 0.1: Black-box: not evaluated" in failed.out
    no_verdict = run_audit("b", 0, factory="build_all_positive_function")
    assert (no_verdict.code, "there is no verdict" in no_verdict.out) == (1, True)
    one_image = run_audit("c", "clean=0", data=dataset / "0.png")
    assert (one_image.code, "only 1 detected" in one_image.out) == (1, True)


def test_gate_applies_at_every_epsilon():
    run = rlgc.audit(toys.Flatness(0.6), FORGERIES, attacks="pgd", epsilon=[1, 4], steps=40)
    small, large = (group.worst_case.all.kappa.value for group in run.record.get_attacker_scores("white-box"))
    assert small > 0.5 > large
    for min_kappa, expected_count in ((0.5, 1), (large, 0)):
        reasons = list_failures(run, f"white-box={min_kappa}")
        assert sum("robust kappa is" in reason for reason in reasons) == expected_count


@pytest.fixture(scope="module")
def untrained_record():
    detector = toys.build_robust_function()
    return rlgc.audit(detector, FORGERIES[:1], attacks=LEARNED_ATTACKS, train_queries=0, queries=2).record


@pytest.mark.parametrize(
    ("validation_f1", "detection_rate", "queries", "expected"),
    [
        ((0.9, 0.4, 0.4, 0.3), 1, 10_000, "still improving"),
        ((0.9, 0.3, 0.3, 0.3), 0.1, 10_000, "little reward signal"),
        ((0.9, 0.9, 0.9, 0.9), 1, 10_000, "missed a vulnerability"),
        ((0.9, 0.9, 0.9, 0.9), 1, 40_000, None),
        ((0.9, 0.3, 0.3, 0.3), 1, 10_000, None),
    ],
)
def test_training_log_determines_validity_warning(untrained_record, validation_f1, detection_rate, queries, expected):
    constants = dict.fromkeys(("queries", "seconds", "style", "training_recall", "validation_mse", "kept"), 0)
    log = [
        PolicyLogRow(episodes=500, validation_f1=f1, validation_found=detection_rate, **constants)
        for f1 in validation_f1
    ]
    cost = QueryCost(queries=queries, images=queries, megapixels=0, seconds=0)
    training = AttackTraining(cost=cost, validation_crops=9, log=log)
    record = untrained_record.model_copy(update={"training": {"rlgc": training}})
    warnings = ValidityChecker(record, LEARNED_ATTACKS, ValidityThresholds()).list_warnings("black-box")
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


def test_black_box_gate_requires_standard_attacks(monkeypatch):
    monkeypatch.setattr(ValidityChecker, "_check_black_box", lambda *args: iter(()))
    run = rlgc.audit(toys.build_robust_module(), FORGERIES, attacks=LEARNED_ATTACKS, train_queries=0, queries=2)
    (reason,) = list_failures(run, "black-box=0.1")
    assert "requires noise, stripes. Run the standard suite." in reason


def test_white_box_gate_requires_rlgc_to_rule_out_gradient_masking():
    robust, tinted = toys.build_robust_module(), toys.Flatness()
    partly_detached = toys.FunctionModule(lambda x: (robust.logits(x) + tinted.logits(x.detach())).sigmoid())
    run = rlgc.audit(partly_detached, FORGERIES, attacks="pgd", steps=40, epsilon=1)
    (reason,) = list_failures(run, "white-box=0.1")
    assert "requires rlgc to rule out gradient masking. Run the standard suite." in reason
