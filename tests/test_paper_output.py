"""Tables and figures for a paper: LaTeX, Markdown, CSV, SVG and PDF."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import toys
from conftest import ROOT
from scipy import stats
from sklearn.metrics import roc_auc_score

import rlgc
from rlgc.data.images import read_image
from rlgc.report.latex import render_latex
from rlgc.report.protocol import build_protocol_paragraph

SPECIAL_NAME = r"=A&B_1 100% #{x} $\input{y} <b>|*"
NON_LATIN_NAME = "检测器 Детектор"
DATA = {"first": [*toys.make_forgeries(3), toys.make_authentic_image(0)], "second": toys.make_forgeries(2, first=10)}
OPTIONS = {"attacks": ["jpeg-90", "jpeg-50", "blur-3", "gaussian-23", "noise", "stripes", "pgd"], "steps": 6}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, options = tmp_path_factory.mktemp("runs"), OPTIONS | {"epsilon": [1, 4], "full_budget": True, "queries": 4}
    return {
        (name, data): rlgc.audit(
            build(), DATA[data], root / f"{build.__name__}-{data}", name=name, data_name=data, **options
        )
        for name, build in ((SPECIAL_NAME, toys.flatness), ("Sensitive", toys.build_noise_sensitive_module))
        for data in DATA
    }


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compute_worst_case_mean(run, attacker, epsilon, metric):
    rows = [row for row in run.results if (row.attacker, row.epsilon) == (attacker, epsilon)]
    return np.mean(
        [min(max(getattr(r, metric), 0) for r in rows if r.image == image) for image in {r.image for r in rows}]
    )


def test_runs_pivot_into_detectors_by_data_sets(runs):
    text = rlgc.write_report(
        *runs.values(), out="t.md", names={"second": "Set 2"}, metrics=["kappa", "pixel-auc"]
    ).read_text()
    headings = [f"{data}: {column}" for data in ("first", "Set 2") for column in ("Kappa", "Pixel AUC", "ASR", "n")]
    assert f"| Detector | Attack | {' | '.join(headings)} |" in text
    means = [
        f"{compute_worst_case_mean(runs['Sensitive', data], 'black-box', 1, metric):.3f}"
        for data in DATA
        for metric in ("kappa", "auc")
    ]
    (row,) = (line for line in text.splitlines() if line.startswith("| Sensitive | Black-box, ε = 1 |"))
    assert re.findall(r"\d\.\d{3}", row) == means
    assert "<b>" not in text
    assert text.count("4 queries or 6 gradients per image; epsilon 1, 4; full budget") == text.count("### ") == 4


def test_tables_give_asr_n_and_intervals_that_match_scipy():
    undetected = toys.make_authentic_image(0)[0], toys.make_forgery(0)[1]
    run = rlgc.audit(toys.flatness(), [*toys.make_forgeries(7), undetected], attacks="fgsm", full_budget=True)
    kappas = [max(row.clean_kappa, 0) for row in run.results]
    low, high = np.clip(stats.ttest_1samp(kappas, 0).confidence_interval(), 0, 1)
    rate = stats.binomtest(7, 7).proportion_ci(method="wilson")
    markdown, latex = (rlgc.write_report(run, out=out, metrics="kappa").read_text() for out in ("t.md", "t.tex"))
    interval = f"{low:.2f}, {high:.2f}".replace("0.", ".")
    assert f"| No attack | {np.mean(kappas):.3f} [{interval}] | – | 7/8 |" in markdown
    assert f"| 100% [{100 * rate.low:.0f}, 100] | 7/8 |" in markdown
    assert "Kappa & ASR & n" in latex
    assert interval.replace(" ", r"\,") in latex


@pytest.mark.parametrize("suffix", ["tex", "md"])
def test_paragraph_states_threat_models_budgets_and_suite(suffix):
    options = {"epsilon": "2/255", "queries": 3, "steps": 5, "train_queries": 0}
    run = rlgc.audit(toys.flatness(), toys.make_forgeries(1), **options)
    (paragraph,) = re.findall("^We evaluate.*", rlgc.write_report(run, out=f"t.{suffix}").read_text(), re.MULTILINE)
    suite = f"suite standard, version {run.record.settings.suite_version}"
    for expected in (suite, "at most 3 queries", "at most 5 gradient steps", "= 2/255", "pgd and pgd-hide", "stop as"):
        assert expected in paragraph
    assert "trains" not in paragraph


@pytest.mark.parametrize("fixed_training", [False, True])
def test_paragraph_states_when_flooding_training_is_skipped(fixed_training):
    record = rlgc.audit(toys.flatness(), toys.make_forgeries(1), attacks="noise", queries=2).record
    settings = record.settings.model_copy(update={"train_queries": {"rlgc": 40_000, "rlgc-flood": 20_000}})
    record = record.model_copy(update={"settings": settings, "digests": {"fixed_training": fixed_training}})
    paragraph = build_protocol_paragraph(record)
    assert "rlgc-flood trains" in paragraph
    assert ("That training is skipped if rlgc succeeded" in paragraph) != fixed_training


def test_warnings_are_in_captions_and_on_console_but_not_in_figures(cli, runs):
    result = cli("report", runs["Sensitive", "second"].path, "--out", "t.tex", "--out", "f.svg")
    assert result.out.count("based on only 2 detected") == 1
    assert not re.search("Warning|detected|budget", Path("f.svg").read_text())
    captions = re.findall(r"\\caption.*", Path("t.tex").read_text())
    assert captions and all("based on only 2 detected" in caption for caption in captions)


def test_csv_aucs_match_scikit_learn(runs):
    run = runs[SPECIAL_NAME, "first"]
    rows = read_rows(rlgc.write_report(run, out="t.csv"))
    (row,) = (row for row in rows if (row["attack"], row["epsilon"]) == ("pgd", "1"))
    detector = rlgc.load_detector(toys.flatness())
    maps = [detector(read_image(path)) for path in sorted((run.path / "images/epsilon-1/pgd").iterdir())]
    pixel_auc = np.mean(
        [
            roc_auc_score(mask.ravel(), prediction.ravel())
            for (_, mask), prediction in zip(DATA["first"][:3], maps, strict=False)
        ]
    )
    image_auc = roc_auc_score([1, 1, 1, 0], [(prediction > 0.5).mean() for prediction in maps])
    assert (float(row["pixel_auc"]), float(row["image_auc"])) == pytest.approx((pixel_auc, image_auc), abs=1e-3)
    assert row["detector"] == f"'{SPECIAL_NAME}"


def test_curves_end_at_table_values(runs):
    run = runs["Sensitive", "first"]
    by_epsilon, by_queries, jpeg, *_ = run.plot(metrics="f1").axes
    expected = [
        run.record.clean.f1.value,
        *(compute_worst_case_mean(run, "black-box", epsilon, "f1") for epsilon in (1, 4)),
    ]
    assert by_epsilon.lines[0].get_xydata() == pytest.approx(np.transpose([[0, 1, 4], expected]))
    assert by_queries.lines[0].get_ydata()[::3] == pytest.approx(expected[::2])
    assert jpeg.lines[0].get_ydata()[-1] == run.record.attacks["jpeg-50"].all.f1.value


@pytest.mark.parametrize("suffix", ["tex", "md", "csv", "html"])
def test_every_format_includes_warnings(runs, suffix):
    assert "based on only 2 detected" in rlgc.write_report(runs["Sensitive", "second"], out=f"t.{suffix}").read_text()


@pytest.mark.parametrize("suffix", ["tex", "md", "csv", "svg", "pdf"])
def test_only_earlier_report_is_overwritten(runs, suffix):
    run = runs["Sensitive", "second"]
    first = rlgc.write_report(run, out=f"t.{suffix}").read_bytes()
    assert rlgc.write_report(run, out=f"t.{suffix}").read_bytes() == first
    Path(f"mine.{suffix}").write_bytes(b"My paper\n" + (first if suffix in ("tex", "md", "csv") else b""))
    with pytest.raises(rlgc.RlgcError, match="exists"):
        rlgc.write_report(run, out=f"mine.{suffix}")


def compile_latex(body):
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\pagestyle{empty}"
    Path("paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stdout[-1000:]
    return result.stdout


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize(
    ("names", "metrics"),
    [({}, ["kappa", "f1"]), ({"Sensitive": f"{NON_LATIN_NAME} Müller þ ą \u0378", "second": "数据 Ωμέγα"}, [])],
)
def test_latex_compiles_and_fits_page(runs, names, metrics):
    for out in ("t.tex", "f.pdf"):
        rlgc.write_report(*runs.values(), out=out, names=names, metrics=metrics)
    log = compile_latex(r"\input{t}\clearpage\noindent\includegraphics[width=\linewidth]{f}")
    assert not re.search("Overfull|too large", log)


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftoppm")), reason="pdflatex or pdftoppm is absent"
)
def test_latex_draws_cyrillic_like_its_latin_homoglyphs():
    def measure_ink(text):
        Path("t.tex").write_text(render_latex([], [text]), encoding="utf-8")
        compile_latex(r"\input{t}")
        subprocess.run(["pdftoppm", "-png", "-singlefile", "-r", "100", "paper.pdf", "page"], check=True)
        rows, columns = np.nonzero(read_image(Path("page.png"))[..., 0] < 160)
        return np.ptp(rows), np.ptp(columns)

    assert measure_ink("АВЕКМНОРСТ") == pytest.approx(measure_ink("ABEKMHOPCT"), rel=0.25)


@pytest.mark.filterwarnings("error:Glyph")
def test_figure_has_no_missing_glyphs(runs):
    unassigned_code_point = "\u0378"
    names = {"Sensitive": NON_LATIN_NAME + unassigned_code_point, "first": "数据"}
    svg = rlgc.write_report(runs["Sensitive", "first"], out="f.svg", names=names).read_text(encoding="utf-8")
    assert "LastResort" not in svg
    assert "[U+0378]" in svg


def test_metrics_of_early_stopped_attacks_are_bounds_or_omitted(cli):
    rlgc.audit(toys.build_noise_sensitive_module(), DATA["first"], "run", attacks=["stripes", "jpeg-95"])
    result = cli("report", "run", "--paper", "--out", "t.csv", "--out", "t.tex")
    (printed,) = (line.split() for line in result.out.splitlines() if line.strip().startswith("stripes"))
    assert printed[1].startswith("≤")
    assert printed[2:6] == ["–"] * 4
    by_attack = {row["attack"]: row for row in read_rows("t.csv")}
    assert [by_attack["stripes"][column] for column in ("stopped_early", "pixel_auc", "image_auc")] == ["True", "", ""]
    assert by_attack["jpeg-95"]["pixel_auc"]
    assert r"Black-box, $\epsilon$ = 4 & $\le$" in Path("t.tex").read_text()


def test_run_without_verdict_has_no_metrics(cli):
    for name, build in (("negative", toys.build_all_negative_function), ("flatness", toys.flatness)):
        rlgc.audit(build(), DATA["second"], name, attacks="noise", name=name)
    assert "noise  " not in cli("report", "negative", "--paper").out
    assert cli("report", "negative", "flatness", "--out", "t.md", "--out", "t.csv", "--out", "t.svg").code == 0
    assert not re.search(r"\| negative \|.*\d", Path("t.md").read_text())
    assert [row["kappa"] for row in read_rows("t.csv") if row["detector"] == "negative"] == [""]
    assert all("no verdict" in Path(f"t.{suffix}").read_text().lower() for suffix in ("md", "csv", "svg"))


def test_different_suites_require_mixed_suites_option(cli, runs):
    directories = runs["Sensitive", "first"].path, ROOT / "tests/stored/1/run", ROOT / "tests/stored/2/run"
    refused = cli("report", *directories, "--out", "t.md")
    assert (refused.code, "--mixed-suites" in refused.err, Path("t.md").exists()) == (2, True, False)
    out_options = [word for suffix in ("md", "csv", "tex", "pdf", "html") for word in ("--out", f"t.{suffix}")]
    assert cli("report", *directories, *out_options, "--mixed-suites").code == 0
    assert "differ in suite" in Path("t.md").read_text()


def test_runs_with_equal_names_are_not_merged():
    unnamed = [rlgc.audit(toys.Flatness(tint), data, attacks="noise") for tint in (0.0, 3.0) for data in DATA.values()]
    rows = read_rows(rlgc.write_report(*unnamed, out="t.csv"))
    assert len({(row["detector"], row["data"]) for row in rows}) == 4
    assert len({row["data"] for row in rows}) == 2
