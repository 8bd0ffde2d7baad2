"""The verdict, the advice, the HTML page and the terminal output."""

import html
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch.nn.functional as F
import toys
from conftest import ROOT

import rlgc
from rlgc.attacks import Entry
from rlgc.cli import display
from rlgc.report import tables
from rlgc.report.charts import Axis
from rlgc.report.overview import build_card


def build_tint_attack(name, blue_shift, first_image_only=False):
    def generate_queries(target):
        if not first_image_only or np.array_equal(target.image, toys.make_forgery(0)[0]):
            yield target.changed_by(np.array([0, -blue_shift, blue_shift]))

    return Entry(generate_queries, name)


def build_dilated_module(kernel_size):
    module = toys.build_robust_module()
    return toys.FunctionModule(lambda images: F.max_pool2d(module(images), kernel_size, 1, kernel_size // 2))


def read_page(directory):
    return html.unescape(Path(directory, "report.html").read_text())


def test_cards_and_tables_show_metrics_of_run():
    undetected = toys.make_authentic_image(0)[0], toys.make_forgery(0)[1]
    attacks = [build_tint_attack("flood", -1), build_tint_attack("hide", 2, first_image_only=True), "jpeg-90"]
    record = rlgc.audit(toys.flatness(), [*toys.make_forgeries(3), undetected], "run", attacks=attacks).record
    page = read_page("run")
    kappas = [record.clean.kappa.value, *(group.worst_case.all.kappa.value for group in record.attackers)]
    assert re.findall(r'class="value">([\d.–]+)', page) == [*(f"{kappa:.2f}" for kappa in kappas), "–"]
    assert "hide alone hides 1" in page

    table = tables.build_outcome_table(record, record.headline["black-box"])
    indices = [table.columns.index(column) for column in ("ASR", "Hidden", "Flooded", "Survived")]
    assert [[row.cells[index].text for index in indices] for row in table.rows] == [
        ["100%", "0", "3", "0"],
        ["33%", "1", "0", "2"],
        ["100%", "1", "2", "0"],
    ]
    assert [row.style for row in table.rows] == ["normal", "normal", "emphasized"]


@pytest.mark.parametrize("full_budget", [False, True])
def test_card_says_whether_cost_is_full_budget(full_budget):
    rlgc.audit(toys.flatness(), toys.make_forgeries(1), "run", attacks="pgd", steps=6, full_budget=full_budget)
    assert "gradients per image" in read_page("run")
    assert ("its full budget of" in read_page("run")) == full_budget


def test_card_gives_training_cost_in_detector_calls():
    record = rlgc.audit(toys.flatness(), toys.make_forgeries(1), attacks=build_tint_attack("hide", 2)).record
    policy = rlgc.train_policy(toys.flatness(), toys.make_forgeries(2), train_queries=200)
    record = record.model_copy(update={"training": {"hide": policy.training}})
    (line,) = (line for line in record.lines if line.who == "black-box")
    assert build_card(record, line).cost.endswith(f"after {policy.training.cost.images} detector calls for training.")


def test_svg_chart_plots_stored_curve():
    directory = ROOT / "tests/stored/2/run"
    curve = rlgc.load_run(directory).record.attacks["pgd"].curve
    page = rlgc.write_report(directory, out="page.html").read_text()
    svg = ElementTree.fromstring(re.search(r'<svg[^>]*"Kappa against gradients".*?</svg>', page, re.DOTALL)[0])
    x_ticks = [(float(text.get("x")), float(text.text)) for text in svg.findall("text[@x]")[5:-1]]
    y_ticks = [(float(text.get("y")), float(text.text)) for text in svg.findall("text[@dy]")]
    pixels = np.array([point.split(",") for point in svg.find("g/polyline").get("points").split()], float)
    for coordinates, ticks, field in ((pixels[:, 0], x_ticks, "spent"), (pixels[:, 1], y_ticks, "value")):
        values = np.polyval(np.polyfit(*np.transpose(ticks), 1), coordinates)
        assert values == pytest.approx([getattr(point, field) for point in curve], abs=0.01)


def test_axis_covers_values_with_few_ticks():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.random(rng.integers(1, 4)) * 10.0 ** rng.integers(-2, 4)
        ticks = Axis.from_values("", values, min_step=0.01).ticks
        assert ticks[0] <= values.min() <= values.max() <= ticks[-1]
        assert 2 <= len(set(ticks)) <= 8


def test_html_report_does_not_import_matplotlib():
    directory = str(ROOT / "tests/stored/2/run")
    script = f"import sys, rlgc; rlgc.write_report({directory!r}, out='p.html'); sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("attack", "forgery_count", "withstood"), [("jpeg-95", 10, True), ("blur-9", 10, False), ("jpeg-95", 5, False)]
)
def test_advice_says_withstood_only_without_findings(attack, forgery_count, withstood):
    data = [*toys.make_forgeries(forgery_count), toys.make_authentic_image(0)]
    advice = rlgc.audit(toys.build_robust_module(), data, attacks=attack).record.advice
    assert ("withstood" in " ".join(advice)) == withstood


@pytest.mark.parametrize("detected_count", [0, 1])
def test_over_segmentation_is_diagnosed(detected_count):
    detector = rlgc.load_detector(build_dilated_module(27))
    detected = [(image, detector(image) > 0.5) for image, _ in toys.make_forgeries(detected_count, first=50)]
    run = rlgc.audit(detector, toys.make_forgeries(3) + detected, "run", attacks="jpeg-95", forged="white")
    assert (run.record.clean.found, run.record.clean.over_segmented) == (detected_count, 3)
    assert "Over-segmented 3" in run.verdict
    advice = " ".join(run.record.advice)
    assert "Raise its threshold" in advice
    assert "similar forgeries" not in advice
    assert "<b>Over-segmented</b>" in read_page("run")
    assert sum(row.over_segmented for row in rlgc.load_run("run").results) == 3


def test_false_negatives_are_not_diagnosed_as_over_segmentation():
    undetected = [(toys.make_authentic_image(seed)[0], toys.make_forgery(seed)[1]) for seed in range(2)]
    record = rlgc.audit(toys.flatness(), [toys.make_forgery(0), *undetected], attacks="jpeg-95").record
    assert record.clean.over_segmented == 0
    assert "similar forgeries" in " ".join(record.advice)


@pytest.mark.parametrize("monitors", [True, False])
def test_monitor_metrics_are_absent_when_disabled(monitors):
    run = rlgc.audit(toys.flatness(), toys.make_forgeries(2), "run", attacks="noise", monitors=monitors)
    assert (run.summary["attacks"]["noise"]["monitors"] is not None) == monitors
    assert ("Blacklight" in read_page("run")) == monitors


def test_terminal_and_page_use_given_names(cli, data):
    options = "--detector", toys.get_spec("flatness"), "--data", data, "--attack", "jpeg-90"
    assert "Audit of Ours on" in cli("audit", *options, "--out", "a", "--name", "Ours").out
    cli("audit", *options, "--out", "b")
    for renaming, expected in (((), ["Ours", "b"]), (("--name", "b=Theirs"), ["Ours", "Theirs"])):
        output = cli("report", "a", "b", "--out", "both.html", *renaming).out
        assert output.strip().splitlines()[0].split() == expected
    assert "Audit of Theirs" in Path("both.html").read_text()


def test_narrow_terminal_crops_no_number(monkeypatch, capsys):
    record = rlgc.load_run(ROOT / "tests/stored/2/run").record
    table = tables.build_outcome_table(record, record.headline["white-box"])
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "COLUMNS": "40"}.items():
        monkeypatch.setenv(name, value)
    display.show_table(table, with_caption=False)
    printed = capsys.readouterr().out.splitlines()[-2]
    assert printed.split() == [cell.text for cell in table.rows[-2].cells]


def test_help_shows_no_python_types(cli):
    output = cli("report", "--help").out
    assert "--against" in output
    assert not re.search(r"<\w|list\[", output)
