"""The sanity checks: faults, capabilities and suggested settings."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from conftest import ROOT
from PIL import Image
from toys import Flatness, FunctionModule

import rlgc

PLAIN = Flatness()
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def build_recording_module(shapes, function=PLAIN):
    return FunctionModule(lambda images: shapes.append(tuple(images.shape)) or function(images))


def predict_with_stride_32(images):
    """Like a U-Net, it raises where the upsampled features do not fit the skip connection."""
    upsampled = F.interpolate(F.avg_pool2d(images, 32), scale_factor=32)
    return PLAIN(images + 0 * upsampled)


def undo_imagenet_normalization(images):
    return images * torch.tensor(IMAGENET_STD)[:, None, None] + torch.tensor(IMAGENET_MEAN)[:, None, None]


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        ("build_drifting_module", "drifts"),
        ("build_nan_function", "NaN"),
        ("build_logit_module", 'activation = "sigmoid"'),
        ("build_wrong_shape_function", "wrong shape"),
    ],
)
def test_faulty_detector_stops_audit_with_cause(cli, data, factory, cause):
    result = cli("audit", "--detector", toys.get_spec(factory), "--data", data, "--out", "run")
    assert result.code == 2
    assert cause in result.err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: PLAIN(x).mean(0, keepdim=True).expand(len(x), -1, -1, -1),
        lambda x: PLAIN(x[:1]).expand(len(x), -1, -1, -1),
        lambda x: PLAIN(x) * x.max(),
    ],
)
@pytest.mark.parametrize("size", [64, 512])
def test_dependence_on_other_images_in_batch_raises(function, size):
    module, data = FunctionModule(function), toys.make_forgeries(1, height=size, width=size)
    with pytest.raises(rlgc.DetectorError, match="other images in its batch"):
        rlgc.check(module, data)
    assert not rlgc.check(rlgc.load_detector(module, batch=False), data).capabilities.batches
    assert not rlgc.check(module, data, timeout=1, batch_size=1).capabilities.batches


@pytest.mark.parametrize(("size", "io_config"), [(512, {}), (1024, {}), (1100, {}), (64, {"pad": 1024})])
def test_batch_support_is_detected_for_large_inputs_despite_rounding(size, io_config):
    module = FunctionModule(lambda x: 0.5 * x[:, :1] + 1e-6 * len(x))
    data = toys.make_forgeries(1, height=size, width=size)
    assert rlgc.check(rlgc.load_detector(module, **io_config), data).capabilities.batches


def test_half_precision_difference_between_batch_sizes_is_not_drift():
    module = FunctionModule(lambda x: PLAIN(x) * (0.995 if len(x) > 1 else 1))
    undetected = toys.make_authentic_image(0)[0], toys.make_forgery(0)[1]
    checks = rlgc.check(module, [undetected, *toys.make_forgeries(3)])
    assert np.array_equal(checks.samples[0].prediction.map, rlgc.load_detector(module)(checks.samples[0].image))


def test_checks_query_in_batches(monkeypatch):
    monkeypatch.setattr("rlgc.detectors.detector.CPU_BATCH_PIXELS", 2**19)  # By default, a batch holds two such images.
    shapes = []
    rlgc.check(build_recording_module(shapes), toys.make_forgeries(40, height=160, width=160))
    assert len(shapes) <= 10
    assert max(shape[0] for shape in shapes) >= 4


def test_check_detects_crop_size_and_gradients():
    data = toys.make_forgeries(3, height=192, width=192)

    def predict_resized(images):
        resized = F.interpolate(images, 192, mode="bilinear").mean(1, True).expand(-1, 3, -1, -1)
        return F.interpolate(PLAIN(resized), images.shape[2:])

    def predict_with_global_context(images):
        return PLAIN(images) * (PLAIN(images).mean((1, 2, 3), keepdim=True) < 0.05)

    capabilities = rlgc.check(PLAIN, data).capabilities
    assert (capabilities.crop, capabilities.gradients, capabilities.any_size) == (64, "usable", True)
    assert rlgc.check(FunctionModule(predict_resized), data).capabilities.crop != 64
    assert rlgc.check(FunctionModule(predict_with_global_context), data).capabilities.crop is None
    assert rlgc.check(toys.build_rounding_module(), data).capabilities.gradients == "vanishing"
    assert rlgc.check(toys.build_function(), data).capabilities.gradients == "none"


def test_check_and_audit_agree_on_crops():
    """The detector fails on crops of the odd-numbered images only, so the result depends on which are sampled."""
    data = toys.make_forgeries(8, height=160, width=160)
    for image, _ in data[1::2]:
        image[..., 0] += 20

    def predict_map(images):
        is_red = (images[:, :1] - images[:, 1:2]).mean((2, 3), keepdim=True) > 0.05
        return PLAIN(images) * ~(is_red & (images.shape[2] < 160))

    module = FunctionModule(predict_map)
    assert rlgc.check(module, data).capabilities.crop == rlgc.audit(module, data, attacks="blur-3").record.checks.crop


class MissingBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images):
        return images.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise NotImplementedError("no backward kernel")


@pytest.mark.parametrize(
    ("function", "status", "cause"),
    [
        (lambda x: PLAIN(x.detach()), "cut", None),
        (torch.no_grad(PLAIN.forward), "cut", None),
        (lambda x: PLAIN(MissingBackward.apply(x)), "failed", "no backward kernel"),
        (lambda x: PLAIN(torch.from_numpy(x.numpy())), "failed", "numpy"),
    ],
)
def test_missing_gradients_are_reported_with_true_cause(function, status, cause):
    run = rlgc.audit(FunctionModule(function), toys.make_forgeries(2), attacks="noise")
    assert run.record.checks.gradients == status
    assert [cause in remark for remark in run.record.checks.remarks] == ([True] if cause else [])


@pytest.mark.parametrize("is_authentic", [False, True])
@pytest.mark.parametrize(("height", "width"), [(72, 64), (64, 90), (80, 80)])
def test_check_suggests_pad_multiple_for_one_failing_size(is_authentic, height, width):
    image, mask = toys.make_forgery(50, height, width)
    data = [*toys.make_forgeries(20), (image, None if is_authentic else mask)]
    module = FunctionModule(predict_with_stride_32)
    with pytest.raises(rlgc.DetectorError, match=rf"(?s)00020.png, which is {width}×{height}.*pad_multiple = 32"):
        rlgc.check(module, data)
    assert rlgc.check(rlgc.load_detector(module, pad_multiple=32), data).detects_any


def test_audit_suggests_pad_multiple(caplog):
    module, odd_forgery = FunctionModule(predict_with_stride_32), toys.make_forgery(50, 72, 64)
    with pytest.raises(rlgc.DetectorError, match="pad_multiple = 32"):
        rlgc.audit(module, [odd_forgery], attacks="blur-3")
    run = rlgc.audit(module, [*toys.make_forgeries(8), odd_forgery], attacks="blur-3")
    assert (run.record.failures, run.record.clean.found) == (1, 8)
    assert "pad_multiple = 32" in caplog.text
    assert "pad_multiple = 32" in repr(run)


def test_size_check_is_bounded_and_tries_the_largest_size():
    shapes = []
    rlgc.check(build_recording_module(shapes), [toys.make_forgery(0, 64, width) for width in range(64, 164)])
    assert len(shapes) < 40
    assert (1, 3, 64, 163) in shapes


def test_check_suggests_polarity_and_channel_order(data):
    assert not rlgc.check(PLAIN, data).hints
    assert "invert = true" in rlgc.check(FunctionModule(lambda x: 1 - PLAIN(x)), data).hints[0]
    reddish = [(image + np.array([5, 0, 0], np.uint8), mask) for image, mask in toys.make_forgeries(3)]
    assert 'channels = "bgr"' in rlgc.check(FunctionModule(lambda x: PLAIN(x.flip(1))), reddish).hints[0]


@pytest.mark.parametrize(
    ("undo_scaling", "io_config", "suggestion"),
    [
        (undo_imagenet_normalization, {}, "mean = [0.485, 0.456, 0.406] and std = [0.229, 0.224, 0.225]"),
        (lambda x: x / 255, {}, "range = [0, 255]"),
        (lambda x: x, {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}, "removing mean and std"),
    ],
)
def test_check_suggests_input_scaling(data, undo_scaling, io_config, suggestion):
    detector = rlgc.load_detector(FunctionModule(lambda x: PLAIN(undo_scaling(x))), **io_config)
    (hint,) = rlgc.check(detector, data).hints
    assert suggestion in hint


def test_check_suggests_no_other_range_for_detector_that_over_segments(shared):
    detector = f"{ROOT}/benchmarks/yardsticks/robust.py:robust"
    assert not rlgc.check(detector, shared / "forgeries" / "bench").hints


@pytest.mark.parametrize("is_normalized", [False, True])
def test_check_finds_small_consistent_loss_from_missing_normalization(is_normalized):
    def predict_map(images):
        """It is invariant to the input's scale, except for a small false positive without negative inputs."""
        minima, maxima = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
        maps = PLAIN((images - minima) / (maxima - minima) / 3).clone()
        maps[..., :4, :4] = (minima.amin(1, keepdim=True) >= 0).float()
        return maps

    module = FunctionModule(predict_map)
    module.backbone = torch.nn.Linear(1000, 1000)
    io_config = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD} if is_normalized else {}
    hints = rlgc.check(rlgc.load_detector(module, **io_config), toys.make_forgeries(20)).hints
    assert ["ImageNet normalization" in hint for hint in hints] == ([] if is_normalized else [True])


@pytest.mark.parametrize(
    ("expression", "finding"),
    [
        ("0.01 * p", "under the threshold"),
        ("0.99 + 0.01 * p", "over the threshold"),
        ("1 - p", "inverted"),
        ("0.3 - 0.2 * p", "inverted"),
    ],
)
@pytest.mark.parametrize("threshold", [0.5, 0.6])
def test_suggested_threshold_and_polarity_pass_check(data, expression, finding, threshold):
    Path("model.py").write_text(
        f"import toys\nbuild = lambda: lambda x: (lambda p: {expression})(toys.build_function()(x))"
    )
    Path("detector.toml").write_text(f'detector = "model.py:build"\nthreshold = {threshold}')
    checks = rlgc.check("detector.toml", data)
    assert not checks.detects_any
    assert f"but {finding}" in checks.hints[0]
    assert checks.pixel_auc == pytest.approx(float(finding != "inverted"), abs=0.02)
    settings = "\n".join(re.findall(r"(?:invert|threshold) = [\w.-]+", checks.hints[0]))
    Path("detector.toml").write_text(f'detector = "model.py:build"\n{settings}')
    checks = rlgc.check("detector.toml", data)
    assert (checks.detects_any, checks.hints) == (True, [])


def test_check_command_saves_visualization(cli, data):
    assert cli("check", "--detector", toys.get_spec("flatness"), "--data", data).code == 0
    assert np.asarray(Image.open("rlgc-check.png")).std() > 20


def test_check_command_fails_without_detections(cli, data):
    result = cli("check", "--detector", toys.get_spec("build_all_negative_function"), "--data", data)
    assert result.code == 2
    assert "pixel AUC" in result.err
    assert "rlgc check" not in result.err


def test_check_accepts_tile_and_random():
    shapes = []
    module = build_recording_module(shapes, lambda x: PLAIN(x) * (1 - 0.1 * torch.rand(())))
    assert rlgc.check(module, toys.make_forgeries(1, width=400), tile=256, random=True).detects_any
    assert max(shape[3] for shape in shapes) <= 256


def build_unreliable_module(function, seed):
    rng = np.random.default_rng(seed)
    return FunctionModule(lambda x: function(x) * torch.from_numpy(rng.random((len(x), 1, 1, 1)) > 0.3))


@pytest.mark.parametrize("seed", range(8))
def test_blank_maps_of_random_detector_cause_no_config_hint(seed):
    module = build_unreliable_module(toys.build_robust_module(), seed)
    assert rlgc.check(module, toys.make_forgeries(8), random=True).hints == []


def test_random_detector_with_inverted_output_gets_config_hint():
    module = build_unreliable_module(lambda images: 1 - PLAIN(images), seed=0)
    (hint,) = rlgc.check(module, toys.make_forgeries(4), random=True).hints
    assert "invert = true" in hint
