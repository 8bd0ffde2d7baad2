"""`--baseline` passes only a detector that is shown to be no worse."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from scipy import stats

import rlgc
from rlgc.attacks.pgd import PGD
from rlgc.evaluation.gates.baseline import ATTACK_TOLERANCE, TOLERANCE, ImageMetric, compare_metric

FORGERIES = toys.make_forgeries(10)
AUTHENTIC = [toys.make_authentic_image(seed) for seed in range(2)]


def compare_values(before, after, sources=None, tolerance=TOLERANCE):
    names = [str(index) for index in range(len(before))]
    metrics = (ImageMetric("kappa", dict(zip(names, values, strict=True)), tolerance) for values in (before, after))
    return compare_metric(*metrics, dict(zip(names, sources or names, strict=True)))


def list_failed_metrics(run, baseline):
    return [delta.name for delta in run.changes_since(baseline) if delta.fails]


@pytest.fixture(scope="module")
def baseline():
    return rlgc.audit(toys.build_robust_module(), FORGERIES + AUTHENTIC, attacks="jpeg-90")


def test_gate_matches_scipy_non_inferiority_test():
    rng, decisions = np.random.default_rng(0), set()
    for _ in range(200):
        before = rng.random(20)
        after = before + rng.normal(0.02, 0.1, 20)
        is_non_inferior = stats.ttest_rel(before - TOLERANCE, after, alternative="less").pvalue < 0.05
        assert compare_values(before, after).fails != is_non_inferior
        decisions.add(is_non_inferior)
    assert decisions == {True, False}


@pytest.mark.parametrize("tolerance", [TOLERANCE, ATTACK_TOLERANCE])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([0.9, 0.8, 0.7, 0.608], [0.9, 0.0, 0.012, 0.0]),
        ([0.741] * 40, [0.741] * 37 + [0.048] * 3),
        ([0.8] * 1000, [0.775] * 1000),
        ([0.8], [0.7]),
    ],
    ids=["large-noisy-drop", "three-new-false-negatives", "small-uniform-drop", "one-image"],
)
def test_drop_beyond_tolerance_fails(before, after, tolerance):
    assert compare_values(before, after, tolerance=tolerance).fails


def test_equal_means_with_high_variance_fail_for_lack_of_evidence():
    delta = compare_values([0.9, 0.1] * 6, [0.1, 0.9] * 6)
    assert delta.before == delta.after
    assert delta.fails
    assert "too little evidence" in str(delta)


def test_detector_that_is_no_worse_on_any_image_passes():
    rng = np.random.default_rng(0)
    for image_count in (1, 2, 10, 100):
        before = rng.random(image_count)
        sparse_gains = rng.random(image_count) * (np.arange(image_count) == 0)
        rounding_errors = rng.normal(0, 0.003, image_count)
        for after in (before, before + sparse_gains, before + rounding_errors):
            assert not compare_values(before, after).fails


def test_repeated_source_photos_add_no_evidence():
    before, after = np.random.default_rng(0).random((2, 10))
    repeated = compare_values(before.repeat(4), after.repeat(4), [str(photo) for photo in np.arange(10).repeat(4)])
    assert repeated.noise == pytest.approx(compare_values(before, after).noise)


def test_cli_fails_weaker_detector_and_passes_unchanged_one(cli):
    data = toys.write_dataset(Path("data"), 10)

    def run_audit(factory, out, *options):
        return cli("audit", "--detector", toys.get_spec(factory), "--data", data, "--out", out, *options)

    run_audit("build_robust_module", "robust", "--attack", "gaussian-3")
    weaker = run_audit("build_noise_sensitive_module", "weak", "--attack", "gaussian-3", "--baseline", "robust")
    assert weaker.code == 1
    assert "Robust kappa, everyday" in weaker.out.partition("Fails --baseline")[2]
    assert run_audit("build_robust_module", "again", "--attack", "gaussian-3", "--baseline", "robust").code == 0
    assert [cli("report", run, "--baseline", "robust").code for run in ("again", "weak")] == [0, 1]
    refused = run_audit("build_robust_module", "other", "--attack", "jpeg-95", "--baseline", "robust")
    assert (refused.code, "differs from this audit in suite" in refused.err) == (2, True)


def test_nondeterministic_gradients_do_not_fail_unchanged_detector():
    def audit_with_gradient_noise(seed):
        module, generator = toys.Flatness(0.1), torch.Generator().manual_seed(seed)

        def forward(images):
            images = images.clone()
            if images.requires_grad:
                images.register_hook(lambda grad: grad * (1 + 1e-3 * torch.randn(grad.shape, generator=generator)))
            return module(images)

        return rlgc.audit(toys.FunctionModule(forward), FORGERIES, attacks="pgd", steps=40, epsilon=2)

    first, second = audit_with_gradient_noise(0), audit_with_gradient_noise(1)
    assert [row.mse for row in first.results] != [row.mse for row in second.results]
    assert list_failed_metrics(second, first) == []


@pytest.mark.parametrize(
    ("forgery_count", "attack", "expected"),
    [(4, "jpeg-90", "The clean verdict"), (10, "noise", "The black-box verdict")],
)
def test_verdict_that_is_weak_in_both_runs_fails(forgery_count, attack, expected):
    run = rlgc.audit(toys.build_robust_module(), FORGERIES[:forgery_count], attacks=attack, queries=2)
    assert list_failed_metrics(run, run) == [expected]


def test_new_score_that_is_always_negative_fails(baseline):
    module = toys.build_robust_module()
    scored = toys.FunctionModule(lambda images: (module(images), 0 * images.mean((1, 2, 3))))
    run = rlgc.audit(rlgc.load_detector(scored, output=0, score_output=1), FORGERIES + AUTHENTIC, attacks="jpeg-90")
    assert list_failed_metrics(run, baseline) == ["True positive rate", "True positive rate, everyday"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"clean_flagged": True}, "True negative rate"),
        ({"clean_false_alarm_area": 0.9}, "Pixel-level true negative rate"),
        ({"flagged": True}, "True negative rate, everyday"),
    ],
)
def test_more_false_positives_on_authentic_images_fail(baseline, fields, expected):
    worse = replace(baseline, untouched=[replace(row, **fields) for row in baseline.untouched])
    assert list_failed_metrics(baseline, baseline) == []
    assert list_failed_metrics(worse, baseline) == [expected]


def test_run_with_deleted_rows_fails(baseline):
    assert "Clean kappa" in list_failed_metrics(replace(baseline, results=baseline.results[1:]), baseline)


def test_weakened_attack_of_same_name_is_refused():
    runs = [
        rlgc.audit(toys.build_robust_module(), FORGERIES[:1], attacks=attack, steps=2)
        for attack in ("pgd", PGD("pgd", widest_radius=1.0))
    ]
    with pytest.raises(rlgc.RlgcError, match="attack parameters"):
        runs[1].changes_since(runs[0])


def test_gradient_masking_and_detecting_nothing_fail():
    data, options = FORGERIES[:2], {"steps": 2, "train_queries": 0, "queries": 2}
    baseline = rlgc.audit(toys.build_robust_module(), data, **options)
    masked = rlgc.audit(toys.build_detached_module(), data, **options)
    assert "Robust kappa, white-box, epsilon 4" in list_failed_metrics(masked, baseline)
    all_negative = rlgc.audit(toys.build_all_negative_function(), data, **options)
    assert list_failed_metrics(all_negative, baseline) == ["This run"]


def test_regression_under_one_corruption_fails_although_worst_case_is_already_zero():
    module = toys.build_robust_module()

    def audit_with_min_width(min_width):
        detector = toys.FunctionModule(lambda images: module(images) * (images.shape[-1] >= min_width))
        return rlgc.audit(detector, FORGERIES, attacks=["resize-75", "resize-25", "jpeg-95"])

    before, after = audit_with_min_width(20), audit_with_min_width(60)
    assert before.record.worst_case.all.kappa.value == 0
    assert list_failed_metrics(after, before) == ["Robust kappa, resize-75"]
    assert [delta.name for delta in before.changes_since(before)] == ["Clean kappa", "Robust kappa, everyday"]


@pytest.mark.parametrize(("attack", "expected"), [("noise", ["Robust kappa, noise, epsilon 4"]), ("rlgc", [])])
def test_only_non_adaptive_attacks_are_compared_separately(attack, expected):
    run = rlgc.audit(
        toys.build_robust_module(), FORGERIES[:2], attacks=["noise", "stripes", "rlgc"], train_queries=0, queries=2
    )

    def zero_kappas(*attacks):
        return replace(run, results=[replace(row, kappa=0) if row.attack in attacks else row for row in run.results])

    failed = list_failed_metrics(zero_kappas("stripes", attack), zero_kappas("stripes"))
    assert [name for name in failed if "kappa" in name] == expected
