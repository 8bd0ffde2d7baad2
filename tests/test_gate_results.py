"""Gates on F1 and on finished runs, and their results in summary.json, on the page and as JUnit XML."""

import json
import shutil
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import toys
from conftest import ROOT

import rlgc
from rlgc.evaluation.gates.threshold import Gate


def read_results(directory):
    """Return whether each gate passed, after checking that the three files agree."""
    stored = {gate["gate"]: gate["passed"] for gate in json.loads(Path(directory, "summary.json").read_text())["gates"]}
    root = ElementTree.parse(Path(directory, "junit.xml")).getroot()
    assert {case.get("name"): case.find("failure") is None for case in root.iter("testcase")} == stored
    assert (int(root.get("tests")), int(root.get("failures"))) == (len(stored), list(stored.values()).count(False))
    page = Path(directory, "report.html").read_text()
    assert all(f"{'Passes' if passed else 'Fails'}</b> <code>{gate}<" in page for gate, passed in stored.items())
    return stored


def test_audit_and_report_record_each_gate(cli):
    toys.write_dataset(Path("data"), 10)
    audit = "audit", "--detector", toys.get_spec("flatness"), "--data", "data", "--attack", "jpeg-90", "--out", "run"
    assert cli(*audit, "--fail-under", "clean:f1=0.8", "--fail-under", "f1=0.1").code == 1
    assert read_results("run") == {"--fail-under clean:f1=0.8": True, "--fail-under f1=0.1": False}
    assert cli("report", "run").code == 0
    assert len(read_results("run")) == 2

    shutil.copytree("run", "baseline")
    assert cli("report", "run", "--fail-under", "clean=0.8", "--baseline", "baseline").code == 0
    assert read_results("run") == {"--fail-under clean=0.8": True, "--baseline": True}
    assert cli("report", "run", "baseline", "--fail-under", "clean=0.999", "--out", "both.xml").code == 1
    assert [suite.get("failures") for suite in ElementTree.parse("both.xml").getroot()] == ["1", "1"]

    assert cli(*audit).code == 0
    assert not Path("run/junit.xml").exists()
    assert "has no gate" in cli("report", "run", "--out", "gates.xml").err


def test_f1_gate_compares_f1():
    run = rlgc.audit(toys.flatness(), toys.make_forgeries(10), attacks="jpeg-95")
    f1 = np.mean([row.clean_f1 for row in run.results])
    assert run.passes(f"clean:f1={f1 - 1e-6}")
    assert not run.passes(f"clean:F1={f1 + 1e-6}")
    assert not run.passes(f"clean={f1 - 1e-6}")


def test_f1_gate_fails_when_flooding_leaves_f1_at_chance_level():
    forgeries = toys.make_forgeries(10, height=40, width=40)
    masks = {image.tobytes(): mask for image, mask in forgeries}
    run = rlgc.audit(
        lambda image: masks.get(image.tobytes(), np.ones(image.shape[:2])).astype(float), forgeries, attacks="jpeg-95"
    )
    assert run.record.worst_case.all.f1.value > 0.55
    assert "F1 is close to chance level" in Gate.parse("everyday:f1=0.5").list_failures(run.record)[0]


@pytest.mark.parametrize("gate", ["clean:iou=0.5", "f1:clean=0.5", "f1", "=0.5", "f1=2"])
def test_invalid_gate_exits_2(cli, gate):
    result = cli("report", ROOT / "tests/stored/3/run", "--out", "page.html", "--fail-under", gate)
    assert (result.code, "--fail-under" in result.err) == (2, True)


def test_gate_on_earlier_format_keeps_its_files_and_escapes_names(cli):
    shutil.copytree(ROOT / "tests/stored/3/run", "run")
    stored = Path("run/summary.json").read_bytes()
    result = cli("report", "run", "--fail-under", "clean=1", "--out", "gates.xml", "--name", 'run=<A&"B\x01')
    assert (result.code, Path("run/summary.json").read_bytes()) == (1, stored)
    assert ElementTree.parse("gates.xml").find("testsuite").get("name").startswith('<A&"B\ufffd on')


def test_version_option_prints_project_version(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = cli("--version")
    assert (result.code, result.out) == (0, f"rlgc {version}\n")
