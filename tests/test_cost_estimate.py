import re
import time
from pathlib import Path

import numpy as np
import pytest
import toys

import rlgc
from rlgc.cli import display


@pytest.mark.parametrize("build", [toys.build_robust_module, toys.flatness, toys.build_function])
@pytest.mark.parametrize("full_budget", [False, True])
def test_detector_calls_lie_within_estimate(build, full_budget):
    data = [*toys.make_forgeries(3), toys.make_authentic_image(0)]
    options = {"epsilon": [2, 4], "steps": 5, "train_queries": 0, "full_budget": full_budget}
    forecast = rlgc.dry_run(build(), data, "run", **options)
    assert not Path("run").exists()
    calls = rlgc.audit(build(), data, "run", **options).record.detector_calls
    assert 0.9 * forecast.least.calls <= calls["total"] - calls["checks"] <= forecast.most.calls
    assert not full_budget or forecast.most.calls < 1.5 * forecast.least.calls
    assert rlgc.dry_run(build(), data, "run", **options).most.calls == 0


def test_estimate_includes_training():
    options = {"attacks": "rlgc", "train_queries": 200}
    forecast = rlgc.dry_run(toys.flatness(), toys.make_forgeries(2), **options)
    trained = rlgc.audit(toys.flatness(), toys.make_forgeries(2), **options).record.detector_calls["training"]
    assert 0.7 * forecast.most.training_calls < trained <= forecast.most.training_calls


def test_dry_run_prints_same_estimate_and_writes_nothing(cli, data):
    command = "audit", "--detector", toys.get_spec("flatness"), "--data", data, "--out", "run", "--attack", "noise"
    dry = cli(*command, "--dry-run")
    assert (dry.code, Path("run").exists()) == (0, False)
    assert re.search(r"needs .* detector calls: about", dry.out)[0] in cli(*command).out
    assert cli(*command, "--dry-run", "--detector", toys.get_spec("build_all_negative_function")).code == 2


def test_progress_is_printed_during_detector_call(capsys, monkeypatch):
    monkeypatch.setattr(display, "LOG_INTERVAL_SECONDS", 0.01)
    seen = []

    def wait_for_progress(image):
        deadline = time.monotonic() + 30
        while "1 detector calls" not in "".join(seen) and time.monotonic() < deadline:
            seen.append(capsys.readouterr().err)
            time.sleep(0.01)
        return image[..., 0] / 255

    with display.show_progress() as progress:
        progress("Attacking", 3, 9)
        rlgc.load_detector(wait_for_progress)(toys.make_forgery(0)[0])
    assert re.search(r"Attacking: 3 of 9, .* since the start, 1 detector calls", "".join(seen))


def test_disk_usage_lies_within_estimate():
    rng = np.random.default_rng(0)
    data = [
        (np.where(mask[..., None], image, rng.integers(256, size=image.shape, dtype=np.uint8)), mask)
        for image, mask in toys.make_forgeries(12, height=256, width=256)
    ]
    options = {"attacks": ["noise", "gaussian-23", "resize-150", "rlgc"], "queries": 2, "train_queries": 50}
    estimate = rlgc.dry_run(toys.flatness(), data, "run", **options).disk_bytes
    rlgc.audit(toys.flatness(), data, "run", **options)
    usage = sum(512 * path.stat().st_blocks for path in Path("run").rglob("*"))
    assert estimate / 3 < usage <= estimate
