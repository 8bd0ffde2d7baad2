"""The diagnosis, on detectors whose weakness is known."""

import html
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from conftest import ROOT
from scipy.signal import welch
from sklearn.metrics import cohen_kappa_score, precision_recall_curve, precision_score, recall_score, roc_curve

import rlgc
from rlgc.data.images import read_image
from rlgc.report.curves import compute_precision_recall_curve, compute_roc_curve
from rlgc.report.diagnosis import build_diagnosis_section
from rlgc.spectrum import BLOCK_SIZE, compute_spectrum


def make_forgery(seed, mask_size, is_flat=True):
    image, _ = toys.make_authentic_image(seed)
    mask = np.zeros((64, 64), bool)
    mask[8 : 8 + mask_size, 8 : 8 + mask_size] = True
    if is_flat:
        image[mask] = 120
    return image, mask


@pytest.mark.parametrize(("condition", "threshold"), [("clean", 0.5), ("black-box", 0.5), ("clean", 0.8)])
def test_curves_match_scikit_learn(condition, threshold):
    forgeries = [*toys.make_forgeries(2), toys.make_forgery(5, 96, 80)]
    module, images = toys.Flatness(0.7), [image for image, _ in forgeries]
    run = rlgc.audit(rlgc.load_detector(module, threshold=threshold), forgeries, "run", attacks="stripes", queries=3)
    if condition != "clean":
        images = [read_image(path) for path in sorted(Path("run/images/stripes").iterdir())]
    maps, masks = [toys.to_function(module)(image).ravel() for image in images], [m.ravel() for _, m in forgeries]
    weights = np.concatenate([np.full(mask.size, 1 / mask.size) for mask in masks])
    diagnosis = run.record.diagnosis
    errors, pairs = diagnosis.errors[condition], list(zip(masks, maps, strict=True))
    assert diagnosis.thresholds[diagnosis.operating_index] == pytest.approx(threshold)

    labels, bins = np.concatenate(masks), np.digitize(np.concatenate(maps), diagnosis.thresholds, right=True)
    false_rates, true_rates, _ = roc_curve(labels, bins, sample_weight=weights, drop_intermediate=False)
    precisions, recalls, _ = precision_recall_curve(labels, bins, sample_weight=weights)
    for actual, expected in (
        (compute_roc_curve(errors), np.c_[false_rates, true_rates]),
        (compute_precision_recall_curve(errors), np.c_[recalls, precisions][:-1]),
    ):
        assert len(expected) > 10
        assert np.abs(expected[:, None] - actual).max(2).min(1).max() < 2e-3
    for index in (12, 32, 45):
        kappas = [max(cohen_kappa_score(mask, values > diagnosis.thresholds[index]), 0) for mask, values in pairs]
        assert errors.kappas[index] == pytest.approx(np.mean(kappas), abs=1e-3)
    for estimate, metric in ((errors.precision, precision_score), (errors.recall, recall_score)):
        assert estimate.value == pytest.approx(np.mean([metric(mask, values > threshold) for mask, values in pairs]))

    roc_chart, precision_chart, _ = build_diagnosis_section(run.record).curves
    predicted, index = np.concatenate(maps) > threshold, list(diagnosis.errors).index(condition)
    expected = [metric(labels, predicted, sample_weight=weights) for metric in (recall_score, precision_score)]
    assert [roc_chart.markers[index].y, precision_chart.markers[index].y] == pytest.approx(expected, abs=1e-4)


def test_kappa_curve_passes_through_robust_kappa_at_largest_epsilon():
    attacks = ["jpeg-50", "blur-3", "noise", "stripes", "fgsm"]
    record = rlgc.audit(toys.Flatness(0.7), toys.make_forgeries(4), attacks=attacks, epsilon=[1, 4]).record
    for attacker, group in record.headline.items():
        kappa = record.diagnosis.errors[attacker].kappas[record.diagnosis.operating_index]
        assert kappa == pytest.approx(group.worst_case.all.kappa.value, abs=1e-5)


def test_misses_and_over_segmentation_are_counted_apart():
    forgeries = [make_forgery(seed, 16) for seed in range(10)]
    mask = forgeries[0][1]
    maps = [mask] * 4 + [np.zeros_like(mask)] * 3 + [np.ones_like(mask)] * 2 + [~mask]
    by_image = {image.tobytes(): values for (image, _), values in zip(forgeries, maps, strict=True)}
    run = rlgc.audit(lambda image: by_image.get(image.tobytes(), mask).astype(float), forgeries, attacks="jpeg-95")
    errors = run.record.diagnosis.errors["clean"]
    assert (errors.detected, errors.missed, errors.over_segmented, errors.mislocalized) == (4, 3, 2, 1)
    assert errors.precision.value == pytest.approx((4 + 2 / 16) / 7)
    assert "6 of 10 forgeries are not detected: 3 missed, 2 over-segmented, 1 mislocalized" in run.record.explanation[0]


def test_small_masks_are_named_as_weakness():
    module = toys.build_robust_module()
    eroding = toys.FunctionModule(lambda images: -F.max_pool2d(-module(images), 7, 1, 3))
    forgeries = [make_forgery(seed, 8 if seed < 5 else 40) for seed in range(10)]
    record = rlgc.audit(eroding, forgeries, attacks="jpeg-95").record
    assert [(name, group.found) for name, group in record.mask_sizes.items()] == [("under 2%", 0), ("32% or more", 5)]
    assert "By mask size, clean kappa is only 0.00 for under 2%" in " ".join(record.explanation)


def test_inpainter_in_file_names_is_named_as_weakness(cli):
    for seed in range(10):
        image, mask = make_forgery(seed, 26, is_flat=seed < 5)
        toys.save_image(Path(f"data/{seed}_{'telea' if seed < 5 else 'LaMa'}.png"), image)
        toys.save_image(Path(f"data/{seed}_{'telea' if seed < 5 else 'LaMa'}_mask.png"), mask)
    options = "--detector", toys.get_spec("flatness"), "--data", "data", "--attack", "jpeg-95"
    assert "Why: By inpainter, clean kappa is only 0.00 for lama" in cli("audit", *options, "--out", "run").out
    page = html.unescape(Path("run/report.html").read_text())
    assert page.index('class="card') < page.index("0.00 for lama") < page.index("ASR by inpainter") < page.index("<det")
    for suffix in ("", "_mask"):
        Path(f"data/0_telea{suffix}.png").rename(f"data/0{suffix}.png")
    assert rlgc.audit(toys.flatness(), "data", attacks="jpeg-95").record.inpainters == {}


def test_equal_groups_and_good_threshold_give_no_finding():
    forgeries = [rlgc.Sample(f"{i}.png", *toys.make_forgery(i), inpainter=f"method {i % 2}") for i in range(12)]
    record = rlgc.audit(toys.build_robust_module(), forgeries, attacks="jpeg-95").record
    assert (len(record.inpainters), record.explanation) == (2, [])


def test_suggested_threshold_gives_stated_kappa():
    module = toys.build_robust_module()
    shifted = toys.FunctionModule(lambda images: (module.logits(images) - 5).sigmoid())
    explanation = rlgc.audit(shifted, toys.make_forgeries(3), attacks="jpeg-95").record.explanation
    words = explanation[1].split()
    run = rlgc.audit(rlgc.load_detector(shifted, threshold=float(words[3])), toys.make_forgeries(3), attacks="jpeg-95")
    assert run.record.clean.kappa.value == pytest.approx(float(words[words.index("to") + 1]), abs=0.02)
    assert run.record.clean.kappa.value > 0.9


def test_spectrum_matches_welch_on_stripes_of_any_size():
    column_values = np.random.default_rng(0).integers(-4, 5, BLOCK_SIZE)
    original = np.full((3 * BLOCK_SIZE + 5, 9 * BLOCK_SIZE + 1, 3), 100, np.uint8)
    perturbed = original.copy()
    perturbed[BLOCK_SIZE : 3 * BLOCK_SIZE, : 9 * BLOCK_SIZE] = 100 + np.tile(column_values, 9)[:, None]
    power, chroma_fraction = compute_spectrum(original, perturbed)
    window = np.hanning(2 * BLOCK_SIZE + 1)[1::2]
    _, expected = welch(column_values.astype(float), window=window, detrend=False, return_onesided=False)
    assert power.mean(0) == pytest.approx(np.fft.fftshift(expected / expected.mean()), abs=1e-3)
    assert chroma_fraction == pytest.approx(0, abs=1e-5)


def build_grating_sensitive_module():
    """A gray grating with a period of 6 pixels evades it."""
    module, offsets = toys.build_robust_module(), torch.arange(-6.0, 7)
    kernel = (2 * torch.pi * offsets / 6).cos().expand(1, 1, 13, 13) * torch.outer(*[torch.hann_window(13, False)] * 2)
    kernel = (kernel - kernel.mean()) / kernel.abs().sum()

    def predict(images):
        response = F.conv2d(255 * images.mean(1, keepdim=True) - 120, kernel, padding=6)
        return (module.logits(images) - 3 * toys.apply_blur(response.abs(), 7)).sigmoid()

    return toys.FunctionModule(predict)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (toys.flatness, ["low frequencies", "color rather than brightness"]),
        (build_grating_sensitive_module, ["middle frequencies, with periods of 4 to", "brightness rather than color"]),
    ],
)
def test_spectrum_names_frequencies_that_evade_detector(build, expected):
    record = rlgc.audit(build(), toys.make_forgeries(6), attacks="pgd-hide", steps=10).record
    assert record.diagnosis.spectra["pgd-hide"].images == 6
    assert all(phrase in record.explanation[-1] for phrase in expected), record.explanation


def test_random_search_and_failed_attack_give_no_spectrum_finding():
    record = rlgc.audit(toys.build_noise_sensitive_module(), toys.make_forgeries(6), attacks="stripes").record
    assert record.diagnosis.spectra["stripes"].images == 6
    assert "sensitive to" not in " ".join(record.explanation)
    assert not rlgc.audit(toys.build_robust_module(), toys.make_forgeries(2), attacks="fgsm").record.diagnosis.spectra


def test_resumed_run_has_same_diagnosis():
    def run_audit():
        return rlgc.audit(toys.flatness(), toys.make_forgeries(4), "run", attacks="fgsm", batch_size=1).record

    expected = run_audit().diagnosis
    next(Path("run/state/statistics").iterdir()).unlink()
    resumed = run_audit()
    assert (resumed.reused, resumed.diagnosis) == (3, expected)


def test_stored_diagnosis_does_not_grow_with_data():
    def count_values(image_count):
        run = rlgc.audit(toys.flatness(), toys.make_forgeries(image_count), attacks="fgsm")
        return json.dumps(run.summary["diagnosis"]).count(",")

    assert count_values(2) == count_values(9)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_earlier_format_has_page_without_diagnosis(version):
    page = rlgc.write_report(ROOT / f"tests/stored/{version}/run", out="page.html").read_text()
    assert ("Diagnosis" in page, "<details open>" in page) == (False, True)
