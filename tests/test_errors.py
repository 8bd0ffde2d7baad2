"""Errors overwrite no file, print no traceback, and exit with status 2."""

import errno
import json
from pathlib import Path

import pytest
import torch
import toys

import rlgc
from rlgc.evaluation import audit
from rlgc.storage.base import FORMAT_VERSION


def build_audit_arguments(data, detector="flatness"):
    return "audit", "--detector", toys.get_spec(detector), "--data", data, "--out", "run", "--attack", "noise"


@pytest.mark.parametrize("existing_file", ["data/0.png", "weights.safetensors"])
def test_check_overwrites_only_its_own_visualization(cli, data, existing_file):
    Path("weights.safetensors").write_bytes(b"weights")
    before, arguments = (
        Path(existing_file).read_bytes(),
        ("check", "--detector", toys.get_spec("flatness"), "--data", data),
    )
    assert (cli(*arguments, "--out", existing_file).code, Path(existing_file).read_bytes()) == (2, before)
    assert [cli(*arguments).code for _ in range(2)] == [0, 0]


def test_report_and_training_log_do_not_overwrite_other_files(cli, data):
    cli(*build_audit_arguments(data))
    for name in ("thesis.html", "p.log.csv"):
        Path(name).write_text("mine")
    assert cli("report", "run", "--out", "thesis.html").code == 2
    assert (
        cli("train-policy", "--detector", toys.get_spec("flatness"), "--data", data, "--out", "p.safetensors").code == 2
    )
    assert Path("thesis.html").read_text() == Path("p.log.csv").read_text() == "mine"


def test_concurrent_audit_in_same_directory_is_refused(process, data):
    second = []

    def start_second_audit(stage, done, total):
        if stage == "Attacking" and not second:
            second.append(process(*build_audit_arguments(data)))

    rlgc.audit(toys.flatness(), data, "run", attacks="noise", progress=start_second_audit)
    assert (second[0].returncode, "Another rlgc job" in second[0].stderr) == (2, True)


def test_output_inside_data_directory_is_refused(cli, data):
    result = cli(*build_audit_arguments(data), "--out", data / "run")
    assert (result.code, "inside" in result.err, (data / "run").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ZeroDivisionError("x"), "RLGC_TRACEBACK"),
        (EOFError(), "RLGC_TRACEBACK"),
        (SystemExit(1), "sys.exit"),
        (OSError(errno.EPIPE, "Broken pipe"), "same command"),
        (MemoryError(), "--tile"),
        (torch.OutOfMemoryError("CUDA out of memory"), "--tile"),
    ],
)
def test_any_exception_exits_2_with_advice(cli, data, monkeypatch, error, expected):
    def raise_error(*args):
        raise error

    monkeypatch.setattr(audit, "build_plan", raise_error)
    result = cli(*build_audit_arguments(data))
    assert (result.code, expected in result.err, "Traceback" in result.err) == (2, True, False)


def test_detector_out_of_memory_suggests_tiling(data):
    with pytest.raises(rlgc.DetectorError, match="--tile"):
        rlgc.check(toys.FunctionModule(lambda images: torch.empty(2**60, dtype=torch.uint8)), data)


@pytest.mark.parametrize("content", ["", "[" * 100_000, "{}", "null"], ids=["empty", "deep", "object", "null"])
def test_corrupt_json_error_names_file(cli, data, content):
    cli(*build_audit_arguments(data))
    for name in ("run/state/identity.json", "run/summary.json", "list.json"):
        Path(name).write_text(content)
    for arguments, file_name in (
        (build_audit_arguments(data), "identity.json"),
        (("report", "run"), "summary.json"),
        (build_audit_arguments("list.json"), "list.json"),
    ):
        result = cli(*arguments)
        assert (result.code, file_name in result.err, "Unexpected" in result.err) == (2, True, False)


def test_newer_format_is_refused(cli, data):
    cli(*build_audit_arguments(data))
    Path("run/summary.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    assert "Upgrade rlgc" in cli("report", "run").err


def test_file_name_of_maximum_length_is_supported(cli):
    image, mask = toys.make_forgery(0)
    toys.save_image(Path("set/images", "n" * 251 + ".png"), image)
    toys.save_image(Path("set/masks", "n" * 251 + ".png"), mask)
    assert cli(*build_audit_arguments("set")).code == 0
    assert Path("run/images/noise/images", "n" * 251 + ".png").exists()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda data: rlgc.audit("reference", data, epsilon=0.03), "For 4/255, give 4"),
        (lambda data: rlgc.train_policy("reference", data, epsilon=2.5), "integer"),
        (lambda data: rlgc.train_policy("reference", data, network="compact"), "need --method paper"),
        (lambda data: rlgc.train_policy("reference", data, method="paper", network="compact", encoder="x"), "Omit"),
        (lambda data: rlgc.harden("reference", data, "h.safetensors", epsilon=0.5), "integer"),
        (lambda data: rlgc.audit("reference", data, queries=2.5), "integer"),
        (lambda data: rlgc.audit("reference", data, epsilom=4), "Did you mean epsilon"),
        (lambda data: rlgc.harden("reference", data, "h.safetensors", step=4), "Did you mean steps"),
        (lambda data: rlgc.load_detector("reference", treshold=0.4), "Did you mean threshold"),
        (lambda data: rlgc.load_data(data, mask="m"), "Did you mean masks"),
    ],
)
def test_invalid_argument_error_suggests_fix(data, call, expected):
    with pytest.raises(rlgc.RlgcError, match=expected):
        call(data)


def test_ascii_stdout_accepts_non_ascii_paths(process, tmp_path):
    data = toys.write_dataset(tmp_path / "数据", 2)
    result = process(*build_audit_arguments(data), PYTHONIOENCODING="ascii")
    assert (result.returncode, "Black-box" in result.stdout) == (0, True)
