"""`command:` detectors."""

import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import toys
from conftest import ROOT

import rlgc

EXAMPLE = ROOT / "examples" / "worker.py"
SCRIPT = """
import os, runpy, subprocess, sys, time
import numpy as np
from PIL import Image
model = runpy.run_path({example!r})["load_model"]()
open("pids", "a").write(f"{{os.getpid()}}\\n")
print("done loading")
print("Done")
print("done")
print("10%", end="", file=sys.stderr)
for line in sys.stdin:
    path, out = line.rstrip("\\n").split("\\t")
    image = np.asarray(Image.open(path))
    prediction, reply = model(image), "done"
    if os.path.exists("fault") and image.shape[0] == 72:
        exec(open("fault").read())
    if prediction is not None:
        np.save(out, prediction)
    print({reply})
"""


def write_worker(reply="reply"):
    Path("my worker.py").write_text(SCRIPT.format(example=str(EXAMPLE), reply=reply))
    return f"command:{shlex.join([sys.executable, 'my worker.py'])}"


def read_worker_pids():
    return [int(line) for line in Path("pids").read_text().split()]


def is_alive(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return status.strip()[:1] not in ("", "Z")


def test_worker_starts_once_matches_function_and_stops_with_run():
    data, options = toys.make_forgeries(3), {"attacks": ["noise", "blur-3"]}
    run = rlgc.audit(write_worker(), data, "run", **options)
    assert run.results == rlgc.audit(runpy.run_path(EXAMPLE)["load_model"](), data, **options).results
    assert run.record.clean.found == 3
    assert [is_alive(pid) for pid in read_worker_pids()] == [False]
    assert "done loading" in Path("run/worker-0.log").read_text()


def test_worker_runs_in_directory_of_toml_file(cli, data):
    Path("model").mkdir()
    Path("model/w.py").write_text(EXAMPLE.read_text())
    Path("model/d.toml").write_text(f"detector = 'command:{shlex.quote(sys.executable)} w.py'")
    assert cli("check", "--detector", "model/d.toml", "--data", data).code == 0


def test_reply_carries_score():
    checks = rlgc.check(write_worker('"done", prediction.mean()'), toys.make_forgeries(1))
    assert checks.samples[0].prediction.score == pytest.approx(checks.samples[0].prediction.map.mean())


def test_log_lines_are_not_taken_for_replies():
    Path("fault").write_text("print('Done'); print('done'); time.sleep(0.2); np.save(out, prediction); print('DONE 3')")
    checks = rlgc.check(write_worker('"done", 0.75'), toys.make_forgeries(1, height=72))
    assert (checks.detects_any, checks.samples[0].prediction.score) == (True, 0.75)


@pytest.mark.parametrize("name", ["with\ttab", "with\nnewline", "with\rreturn", "with space é"])
def test_temporary_directory_may_have_any_name(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    assert rlgc.check(write_worker(), toys.make_forgeries(1), timeout=20).detects_any


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 / 0", "exited with status 1.*ZeroDivisionError"),
        ("subprocess.Popen(['sleep', '1000']); sys.exit(3)", "exited with status 3"),
        ("os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("time.sleep(1000)", "did not reply within 5 s"),
        ("prediction = None", "saved no map"),
        ("prediction = np.array([{}], object)", "other than an array of numbers"),
        ("prediction = prediction * np.nan", "NaN"),
        ("prediction = prediction[:5]", "wrong shape"),
        ("reply = 'done 0.5'", "for every image, or for none"),
    ],
)
def test_worker_fault_fails_one_image_with_cause(fault, cause):
    data = [*toys.make_forgeries(6), toys.make_forgery(9, height=72), toys.make_forgery(7)]
    Path("fault").write_text(fault)
    detector = rlgc.load_detector(write_worker(), timeout=5)
    run = rlgc.audit(detector, data, "run", attacks="noise")
    (failed,) = (row for row in run.results if row.outcome == "failed")
    assert failed.image == "00006.png"
    assert re.search(cause, failed.error, re.DOTALL)
    Path("fault").unlink()
    resumed = rlgc.audit(detector, data, "run", attacks="noise").record
    assert (resumed.failures, resumed.reused, resumed.clean.found) == (0, 7, 8)
    assert not any(map(is_alive, read_worker_pids()))


@pytest.mark.parametrize(
    ("command", "cause"),
    [("no-such-program x", "cannot be started"), (f"{sys.executable} -c 'import tensorflow1'", "No module named")],
)
def test_startup_failure_reports_cause(cli, data, command, cause):
    result = cli("audit", "--detector", f"command:{command}", "--data", data, "--out", "run")
    assert (result.code, cause in result.err) == (2, True)


def test_hung_worker_is_killed_with_parent_process():
    Path("fault").write_text("open('hung', 'w'); time.sleep(1000)")
    script = f"import numpy, rlgc; rlgc.load_detector({write_worker()!r})(numpy.zeros((72, 72, 3), 'uint8'))"
    with subprocess.Popen([sys.executable, "-c", script]) as run:
        while not Path("hung").exists() and run.poll() is None:
            time.sleep(0.1)
        run.kill()
    deadline = time.monotonic() + 30
    while is_alive(read_worker_pids()[0]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_alive(read_worker_pids()[0])


def test_reply_may_follow_progress_line_that_ends_in_carriage_return():
    checks = rlgc.check(write_worker(r'"progress 100%\rdone 0.75"'), toys.make_forgeries(1), timeout=20)
    assert checks.samples[0].prediction.score == 0.75
