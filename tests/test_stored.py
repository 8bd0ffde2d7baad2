"""Files of earlier releases must always open. Never rewrite stored/; add a directory for each new format version."""

import csv
import html
import json

import pytest
import toys
from conftest import ROOT

import rlgc
from rlgc.data.synthesis.embedded import build_demo_forgeries

STORED = ROOT / "tests" / "stored"
VERSION_1 = STORED / "1"


def test_format_1_report_shows_stored_verdict():
    page = rlgc.write_report(VERSION_1 / "run", out="page.html").read_text()
    assert "beats the detector on 2 of the 2" in page
    assert page.count("data:image/jpeg") == 2
    assert "defined by F1" in page
    assert "Robust kappa" not in page
    assert "rests on only 2" in page


def test_format_1_run_fails_gates_that_are_defined_by_kappa():
    run = rlgc.load_run(VERSION_1 / "run")
    assert not run.passes(0)
    with pytest.raises(rlgc.RlgcError, match="--baseline"):
        run.changes_since(run)


@pytest.mark.parametrize(("name", "is_published"), [("2/run", False), ("3/run", True)])
def test_worst_case_iou_is_published_only_if_it_is_a_minimum(name, is_published):
    with rlgc.write_report(STORED / name, out="metrics.csv").open(newline="") as file:
        (row,) = (row for row in csv.DictReader(file) if (row["attacker"], row["attack"]) == ("everyday", "worst case"))
    assert bool(row["iou"]) == is_published


@pytest.mark.parametrize("name", sorted(f"{path.parent.name}/run" for path in STORED.glob("*/run")))
def test_stored_run_loads_without_data_loss(name):
    directory = STORED / name
    stored, run = json.loads((directory / "summary.json").read_text()), rlgc.load_run(directory)
    assert (run.verdict, run.record.warnings) == (stored["verdict"], stored["warnings"])

    def contains_values(loaded, expected):
        if isinstance(expected, list):
            return all(contains_values(*pair) for pair in zip(loaded, expected, strict=True))
        if isinstance(expected, dict):
            return all(contains_values(loaded[key], value) for key, value in expected.items())
        return loaded == expected

    criterion = run.record.settings.criterion
    assert (criterion.found, criterion.beaten) == (
        stored["settings"].pop("found_f1", 0.5),
        stored["settings"].pop("beaten_f1", 0.1),
    )
    for key in ("worst_case", "untouched", "training", "detector_calls", "versions", "checks", "settings"):
        assert contains_values(run.summary[key], stored[key]), key
    with (directory / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(r.image, r.attack, r.outcome, r.f1, r.psnr) for r in run.results] == [
        (row["image"], row["attack"], row["outcome"], float(row["f1"]), float(row["psnr"])) for row in rows
    ]
    assert len({row.image for row in run.untouched}) == stored["untouched"]["images"]
    assert html.escape(run.verdict.splitlines()[0]) in rlgc.write_report(directory, out="page.html").read_text()


def test_format_1_report_keeps_tables_and_warns_in_comparison():
    page = rlgc.write_report(STORED / "1-full" / "run", out="page.html").read_text()
    assert all(title in page for title in ("By subdirectory", "ifgsm ASR", "Authentic images", "Attacked F1"))
    assert rlgc.load_run(STORED / "1-full" / "run").results[0].survival["jpeg95"].clean_f1 > 0.9
    both = rlgc.write_report(STORED / "1" / "run", STORED / "2" / "run", out="page.html", mixed_suites=True).read_text()
    assert "These runs differ in" in both


def test_format_2_weights_load():
    run = rlgc.audit(
        toys.flatness(),
        toys.make_forgeries(2),
        attacks="rlgc",
        policy=STORED / "2/run/policies/rlgc-epsilon-4.safetensors",
    )
    assert {row.outcome for row in run.results} == {"hidden"}
    assert rlgc.load_detector(STORED / "2" / "hardened.safetensors").network.tint < 2.9


@pytest.mark.parametrize("version", ["3", "4"])
def test_evasion_and_false_positive_policies_load(version):
    policies = [STORED / version / "run/policies" / f"{name}.safetensors" for name in ("rlgc", "rlgc-flood")]
    run = rlgc.audit(toys.flatness(), toys.make_forgeries(2), attacks=["rlgc", "rlgc-flood"], policy=policies)
    assert [row.outcome for row in run.results] == ["hidden", "flooded"] * 2


def test_bundled_hardened_detector_is_more_robust_than_reference():
    """`reference-hardened` must keep much of its kappa under a few gradient steps, where `reference` keeps none."""
    data = build_demo_forgeries().select_forgeries().select_evenly(3)
    kappas = [
        rlgc.audit(name, data, attacks="fgsm", epsilon=2).record.worst_case.all.kappa.value
        for name in ("reference", "reference-hardened")
    ]
    assert kappas[1] > kappas[0] + 0.15


def test_format_1_policy_loads():
    policy = VERSION_1 / "run" / "policies" / "rlgc.safetensors"
    run = rlgc.audit(toys.flatness(), toys.make_forgeries(2), attacks="rlgc", policy=policy)
    assert [(row.outcome, row.queries) for row in run.results] == [("hidden", 2), ("hidden", 2)]


def test_format_1_detector_loads():
    assert rlgc.load_detector(VERSION_1 / "hardened.safetensors").network.tint.item() == pytest.approx(2.2964, abs=1e-4)
