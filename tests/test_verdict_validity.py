"""Faults and caller states that must not produce a wrong verdict."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from torch import nn

import rlgc

DATA = toys.make_forgeries(4)
EXITING_MODELS = {
    "import": "import sys; sys.exit()",
    "factory": "import sys\ndef build(): sys.exit(0)",
    "query": "import sys\ndef build(): return lambda image: sys.exit()",
    "later query": """
import sys, toys
def build():
    detect, calls = toys.build_function(), []
    return lambda image: sys.exit() if calls.append(0) or len(calls) == 25 else detect(image)
""",
}


@pytest.mark.parametrize("stage", EXITING_MODELS)
def test_sys_exit_cannot_pass_gate(cli, data, stage):
    Path("model.py").write_text(EXITING_MODELS[stage])
    result = cli(
        "audit", "--detector", "model.py:build", "--data", data, "--out", "run", "--attack", "noise", "--fail-under", 0
    )
    assert (result.code, "sys.exit" in result.err) == (2, True)


@pytest.mark.parametrize("attack", ["noise", "jpeg-90"])
def test_swallowed_timeout_is_not_attack_success(attack):
    detect, rng = toys.build_robust_function(), random.Random(0)
    data = toys.make_forgeries(40)
    clean = {image.tobytes() for image, _ in data}

    def detect_unreliably(image):
        return detect(image) * (image.tobytes() in clean or rng.random() > 0.2)

    with pytest.raises(rlgc.DetectorError, match=f"after {attack}, differ"):
        rlgc.audit(detect_unreliably, data, "run", attacks=attack)
    assert Path("run/state/journal-0.jsonl").read_bytes() == b""


def test_swallowed_timeout_is_not_false_negative():
    detect, queried_images = toys.build_robust_function(), set()
    data = toys.make_forgeries(8)

    def detect_unreliably(image):
        is_first_query = image.tobytes() not in queried_images
        queried_images.add(image.tobytes())
        return detect(image) * (not (is_first_query and np.array_equal(image, data[1][0])))

    with pytest.raises(rlgc.DetectorError, match=r"00001\.png, differ"):
        rlgc.audit(detect_unreliably, data, attacks="noise")


def prepend_identity_convolution(module):
    convolution = nn.Conv2d(3, 3, 1, bias=False)
    convolution.weight.data.copy_(torch.eye(3)[..., None, None])
    return nn.Sequential(convolution, module)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_results_are_independent_of_callers_mode(context):
    def run_audit():
        model, train_data = prepend_identity_convolution(toys.flatness()), toys.make_forgeries(6, 50)
        return rlgc.audit(model, DATA, attacks=["rlgc", "pgd"], train_data=train_data, train_queries=60).results

    with context():
        results = run_audit()
    assert results == run_audit()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_pgd_succeeds_against_module_of_any_dtype(dtype):
    model = prepend_identity_convolution(toys.FunctionModule(lambda x: toys.flatness()(x.float()).to(dtype)))
    run = rlgc.audit(model.to(dtype), DATA, attacks="pgd-hide")
    assert {row.outcome for row in run.results} == {"hidden"}


def test_padding_counts_towards_training_cost():
    module = toys.flatness()
    detector = rlgc.load_detector(toys.FunctionModule(lambda x: module(x) * (x[:, :1] > 0)), pad=512)
    run = rlgc.audit(
        detector, DATA, attacks="rlgc", queries=2, train_data=toys.make_forgeries(6, 50), train_queries=640
    )
    cost = run.record.training["rlgc"].cost
    assert cost.queries == 64 * cost.images
    assert 0 < cost.images <= 10


def test_detector_without_detections_is_never_differentiated():
    requires_grad = []
    module = toys.FunctionModule(lambda x: requires_grad.append(x.requires_grad) or 0 * x[:, :1])
    run = rlgc.audit(module, DATA[:1], queries=2)
    assert (set(requires_grad), run.record.detector_calls["gradients"]) == ({False}, 0)


def test_audit_preserves_callers_rng_state():
    model, rng_state = toys.flatness(), torch.get_rng_state()
    rlgc.audit(model, DATA, attacks=["rlgc", "pgd"], train_data=toys.make_forgeries(6, 50), train_queries=40)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_blank_maps_of_random_detector_neither_succeed_nor_end_attack():
    detect, rng = toys.build_robust_function(), random.Random(0)
    detector = rlgc.load_detector(lambda image: detect(image) * (rng.random() > 0.08), random=True)
    run = rlgc.audit(detector, toys.make_forgeries(30), attacks=["noise", "jpeg-95"])
    assert {(row.outcome, row.queries) for row in run.results} == {("survived", 9), ("survived", 1)}
