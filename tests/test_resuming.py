import errno
from pathlib import Path

import pytest
import torch
import toys

import rlgc
from rlgc.storage import run_directory

QUICK_OPTIONS = {"attacks": ["noise", "stripes"]}


def build_command(data, out, detector="build_signalling_module"):
    return (
        "audit",
        "--detector",
        toys.get_spec(detector),
        "--data",
        data,
        "--out",
        out,
        "--attack",
        "noise",
        "--attack",
        "rlgc",
    )


def have_same_results(*runs):
    return len({Path(run, "results.csv").read_bytes() for run in runs}) == 1


@pytest.mark.parametrize(("signal", "code"), [("SIGKILL", -9), ("SIGTERM", -15), ("SIGINT", 130)])
def test_interrupted_run_resumes_to_same_results(cli, process, tmp_path, train_data, signal, code):
    data, training = (
        toys.write_dataset(tmp_path / "data", 24),
        ("--train-data", train_data, "--train-queries", 60, "--batch-size", 4),
    )
    cli(*build_command(data, "uninterrupted"), *training)
    total = rlgc.load_run("uninterrupted").record.detector_calls["total"]
    stopped = process(
        *build_command(data, "resumed"), *training, SIGNAL_AFTER_IMAGES=str(total - 30), SIGNAL_NAME=signal
    )
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (code, False)
    with Path("resumed/state/journal-0.jsonl").open("a") as log:
        log.write('\n{"rows": [["truncated')
    detector = toys.build_signalling_module()
    rlgc.audit(
        detector, data, "resumed", attacks=["noise", "rlgc"], train_data=train_data, train_queries=60, batch_size=4
    )
    assert have_same_results("uninterrupted", "resumed")
    assert detector.images_seen < total * 0.6


def test_full_disk_exits_2_and_run_resumes(cli, data, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    cli(*build_command(data, "uninterrupted"), "--train-queries", 0)
    with monkeypatch.context() as patch:
        patch.setattr(run_directory, "write_png", raise_disk_full)
        result = cli(*build_command(data, "resumed"), "--train-queries", 0)
    assert (result.code, "No space left" in result.err) == (2, True)
    assert cli(*build_command(data, "resumed"), "--train-queries", 0).code == 0
    assert have_same_results("uninterrupted", "resumed")


def test_detector_crash_fails_one_image_and_is_retried(data):
    module, crash_marker = toys.build_robust_module(), Path("crash")
    crashing_image = torch.tensor(toys.make_forgery(2)[0]).permute(2, 0, 1) / 255
    crash_marker.touch()

    def predict(images):
        if crash_marker.exists() and ((images - crashing_image).abs().amax((1, 2, 3)) < 0.02).any():
            raise MemoryError("too large")
        return module(images)

    run = rlgc.audit(toys.FunctionModule(predict), data, "resumed", **QUICK_OPTIONS)
    assert {(row.image, row.f1) for row in run.results if row.outcome == "failed"} == {("2.png", None)}
    assert (run.summary["worst_case"]["found"], run.passes(0.1, "clean"), "failed on 1 image" in repr(run)) == (
        4,
        False,
        True,
    )
    crash_marker.unlink()
    for out in ("resumed", "uninterrupted"):
        assert rlgc.audit(toys.FunctionModule(predict), data, out, **QUICK_OPTIONS).record.clean.found == 5
    assert have_same_results("uninterrupted", "resumed")


def test_slow_drift_raises_and_discards_results(data):
    """The automatic batch size takes a varying number of calls, after which the two runs would have drifted apart."""
    for _ in range(2):
        with pytest.raises(rlgc.DetectorError, match="drifts"):
            rlgc.audit(toys.build_drifting_module(3e-5), data, "run", batch_size=4, **QUICK_OPTIONS)
        assert Path("run/state/journal-0.jsonl").read_bytes() == b""


def test_different_run_never_replaces_existing_one(data, train_data):
    rlgc.audit(toys.to_function(toys.flatness()), data, "run", **QUICK_OPTIONS)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    other_weights = toys.Flatness()
    other_weights.logits = lambda images: toys.Flatness().logits(images) + 0.1
    others = {
        "seed": (toys.build_function(), data, {"seed": 1}),
        "data": (toys.build_function(), train_data, {}),
        "detector": (toys.to_function(other_weights), data, {}),
    }
    for cause, (detector, images, options) in others.items():
        with pytest.raises(rlgc.RlgcError, match=f"differs in: {cause}"):
            rlgc.audit(detector, images, "run", **QUICK_OPTIONS, **options)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with pytest.raises(rlgc.RlgcError, match="not empty"):
        rlgc.audit(toys.build_function(), data, train_data, **QUICK_OPTIONS)


@pytest.mark.parametrize("pattern", ["images/noise/3.png", "gallery/02-black-box.png"])
def test_deleted_file_is_written_again_on_resume(data, pattern):
    first = rlgc.audit(toys.flatness(), data, "run", **QUICK_OPTIONS)
    content = Path("run", pattern).read_bytes()
    Path("run", pattern).unlink()
    resumed = rlgc.audit(toys.flatness(), data, "run", **QUICK_OPTIONS)
    assert (resumed.record.reused, resumed.results) == (4, first.results)
    assert Path("run", pattern).read_bytes() == content
