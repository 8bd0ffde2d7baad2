import numpy as np
import pytest
import torch
from scipy import stats
from skimage import metrics as image_metrics
from sklearn import metrics as reference

from rlgc import distortion, metrics
from rlgc.data.images import read_image
from rlgc.data.masks import read_mask
from rlgc.detectors.prediction import Predictions
from rlgc.distortion import Distortion
from rlgc.evaluation.aggregation import estimates
from rlgc.evaluation.engine.batch_metrics import estimate_aucs, evaluate_batch
from rlgc.metrics import ConfusionCounts
from rlgc.threat_model import Criterion, Evaluation, Goal


@pytest.mark.parametrize("seed", range(8))
def test_localization_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((20, 30)) < rng.uniform(0.05, 0.6)
    prediction = (rng.random(mask.shape) * rng.uniform(0.3, 0.8) + 0.2 * mask).round(seed % 3 + 1).astype(np.float32)
    truth, positives, counts = mask.ravel(), prediction.ravel() > 0.5, ConfusionCounts.from_map(prediction, mask)
    assert counts.f1 == pytest.approx(reference.f1_score(truth, positives))
    assert counts.kappa == pytest.approx(reference.cohen_kappa_score(truth, positives), abs=1e-12)
    assert counts.mcc == pytest.approx(reference.matthews_corrcoef(truth, positives), abs=1e-12)
    assert counts.iou == pytest.approx(reference.jaccard_score(truth, positives))
    assert counts.precision == pytest.approx(reference.precision_score(truth, positives, zero_division=0))
    assert counts.recall == pytest.approx(reference.recall_score(truth, positives))
    assert counts.false_positive_rate == pytest.approx(positives[~truth].mean())
    assert metrics.compute_auc(prediction, mask) == pytest.approx(reference.roc_auc_score(truth, prediction.ravel()))


@pytest.mark.parametrize("box", [np.s_[:, :], np.s_[:3, :2], np.s_[20:41, 25:33], np.s_[-1:, -1:]])
def test_distortion_matches_scikit_image(box, monkeypatch):
    monkeypatch.setattr(distortion, "SSIM_TILE_SIZE", 24)
    rng = np.random.default_rng(0)
    original = rng.integers(100, 110, (60, 70, 3), np.uint8)
    perturbed, mask = original.copy(), np.zeros((60, 70), bool)
    perturbed[box] += rng.integers(1, 9, perturbed[box].shape, np.uint8)
    mask[box] = True
    measured, perturbation = Distortion.from_images(original, perturbed, mask), perturbed.astype(float) - original
    assert metrics.compute_psnr(measured.mse) == pytest.approx(
        image_metrics.peak_signal_noise_ratio(original, perturbed)
    )
    assert 1 - measured.ssim == pytest.approx(
        1 - image_metrics.structural_similarity(original, perturbed, channel_axis=2)
    )
    extreme = rng.choice(np.array([0, 255, 255, 255], np.uint8), original.shape)
    for other in (original, 255 - extreme):
        assert distortion.compute_ssim(extreme, other) == pytest.approx(
            image_metrics.structural_similarity(extreme, other, channel_axis=2), abs=1e-6
        )
    assert (measured.linf_norm, measured.rms_in_mask) == (
        perturbation.max(),
        pytest.approx(np.sqrt(np.mean(perturbation[box] ** 2))),
    )


def make_evaluation(true_positives, positives, score=None, forged=100):
    return Evaluation(
        ConfusionCounts(true_positives, positives, forged, 10_000),
        score,
        positives > 100 if score is None else score > 0.5,
    )


def test_classify_outcome_at_each_boundary():
    outcome, clean = Criterion().classify_outcome, make_evaluation(90, 100)
    assert outcome(make_evaluation(20, 30), make_evaluation(0, 0)) == "missed"
    assert outcome(clean, make_evaluation(40, 40)) == "survived"
    assert outcome(clean, make_evaluation(6, 6)) == "degraded"
    assert outcome(clean, make_evaluation(10, 100)) == "hidden"
    assert outcome(clean, make_evaluation(10, 101)) == outcome(clean, make_evaluation(100, 5000)) == "flooded"
    clear, false_positive = make_evaluation(0, 100, forged=0), make_evaluation(0, 101, forged=0)
    assert [outcome(clear, clear), outcome(clear, false_positive), outcome(false_positive, clear)] == [
        "clear",
        "framed",
        "false-alarm",
    ]


def test_reaches_goal_for_each_goal():
    clean = make_evaluation(90, 100, 0.9)
    evaluations = {
        "both": make_evaluation(0, 0, 0.1),
        "map only": make_evaluation(0, 0, 0.9),
        "flood": make_evaluation(100, 5000, 0.9),
    }
    reached = {
        goal: [name for name, prediction in evaluations.items() if Criterion().reaches_goal(goal, clean, prediction)]
        for goal in (Goal.UNTARGETED, Goal.EVASION, Goal.MIN_KAPPA)
    }
    assert reached == {Goal.UNTARGETED: ["both", "flood"], Goal.EVASION: ["both"], Goal.MIN_KAPPA: ["both", "map only"]}


def test_confidence_intervals_match_scipy():
    wilson = stats.binomtest(7, 30).proportion_ci(method="wilson")
    assert dict(estimates.estimate_rate(7, 30)) == pytest.approx(
        {"value": 7 / 30, "low": wilson.low, "high": wilson.high}
    )
    values = [3.0, 4.5, 2.0, 5.0]
    student = stats.ttest_1samp(values, 0).confidence_interval()
    assert dict(estimates.estimate_mean(values)) == pytest.approx(
        {"value": 3.625, "low": student.low, "high": student.high}
    )
    assert estimates.convert_mse_to_psnr(estimates.estimate_mean([0, 2])).value == pytest.approx(
        metrics.compute_psnr(1)
    )
    assert estimates.estimate_fraction([-0.5, 0.5]).value == 0.25


@pytest.mark.parametrize(("directory", "expected"), [("iidnet-before", 0.1321), ("iidnet-after", 0.0099)])
def test_f1_reproduces_authors_released_results(shared, directory, expected):
    root = shared / "forgeries" / "rlgc-authors"
    scores = [
        ConfusionCounts.from_map(
            read_image(path)[..., 0] / 255, read_mask(root / "samples" / f"{path.stem}_mask.png", "white").mask
        ).f1
        for path in (root / "released" / directory).iterdir()
    ]
    assert round(np.mean(scores), 4) == expected


def test_rise_in_false_positive_rate_is_not_evasion():
    """The mask is so large that 81% of the authentic pixels are fewer than the clean positives."""
    clean = make_evaluation(5900, 6300, forged=6000)
    outcomes = [
        Criterion().classify_outcome(clean, make_evaluation(100, 100 + false_positives, forged=6000))
        for false_positives in (400, 590, 610, 3240)
    ]
    assert outcomes == ["hidden", "hidden", "flooded", "flooded"]


@pytest.mark.parametrize("seed", range(4))
def test_batch_metrics_match_scikit_learn(seed):
    generator = torch.Generator().manual_seed(seed)
    masks = torch.rand(3, 1, 20, 30, generator=generator) < 0.3
    maps = (4**seed * torch.randn(3, 1, 20, 30, generator=generator) / 8 + masks).sigmoid()
    evaluations = evaluate_batch(Criterion(), Predictions(maps, None), masks)
    for evaluation, auc, values, mask in zip(evaluations, estimate_aucs(maps, masks), maps, masks, strict=True):
        assert evaluation.counts.kappa == pytest.approx(reference.cohen_kappa_score(mask.ravel(), values.ravel() > 0.5))
        assert auc == pytest.approx(reference.roc_auc_score(mask.ravel(), values.ravel()), abs=2e-3)
