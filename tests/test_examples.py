"""The examples, and the code blocks in the docs."""

import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from conftest import ROOT

import rlgc

EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", ["pytorch_module", "pyifd_noise"])
def test_example_detector_can_be_attacked(name):
    run = rlgc.audit(EXAMPLES / f"{name}.toml", toys.make_forgeries(2), train_queries=0)
    assert run.summary["worst_case"]["hidden"] + run.summary["worst_case"]["flooded"] == 2
    assert ("pgd" in run.summary["attacks"]) == (name == "pytorch_module")


@pytest.mark.filterwarnings("ignore")
def test_imdlbenco_example_gives_gradients():
    detector = rlgc.load_detector(EXAMPLES / "imdlbenco_vit.toml")
    assert detector(toys.make_forgery(0, 64, 80)[0]).shape == (64, 80)
    assert rlgc.check(detector, toys.make_forgeries(1)).capabilities.gradients == "usable"


@pytest.mark.filterwarnings("ignore")
def test_documented_imdlbenco_settings_supply_every_required_argument():
    runpy.run_path(EXAMPLES / "imdlbenco_vit.py")
    from IMDLBenCo import model_zoo

    settings = tomllib.loads((EXAMPLES / "imdlbenco_vit.toml").read_text())
    arguments = dict.fromkeys([settings["image_argument"], *settings["mask_arguments"], *settings["label_arguments"]])
    names = "IML_ViT", "MantraNet", "MVSSNet", "ObjectFormer", "PSCC_Net", "SPAN", "Trufor", "Mesorch", "SparseViT"
    for name in names:
        assert inspect.signature(getattr(model_zoo, name).forward).bind(None, **arguments).arguments["image"] is None


@pytest.mark.filterwarnings("ignore")
def test_onnx_export_matches_module():
    runpy.run_path(EXAMPLES / "export_onnx.py")
    image = toys.make_forgery(0, 72, 100)[0]
    assert np.allclose(rlgc.load_detector("model.onnx")(image), rlgc.load_detector("reference")(image), atol=1e-3)
    assert list(rlgc.audit("model.onnx", toys.make_forgeries(2), train_queries=0).summary["attacks"])[10:] == [
        "rlgc",
        "rlgc-flood",
        "noise",
        "stripes",
    ]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Creates the files that the docs refer to, and shrinks the default budgets."""
    from rlgc.api import audit
    from rlgc.evaluation import plan

    toys.write_dataset(tmp_path / "forgeries", 3)
    toys.write_dataset(tmp_path / "more-forgeries", 12, first=100)
    toys.save_image(tmp_path / "photos" / "a.png", toys.make_forgery(0)[0])
    Path("my_model.py").write_text("from toys import flatness as build\n")
    torch.save({"model": torch.nn.DataParallel(toys.flatness()).state_dict()}, "best.pth")
    shutil.copytree(EXAMPLES, "examples")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plan, "TRAIN_QUERIES", dict.fromkeys(plan.TRAIN_QUERIES, 40))
    monkeypatch.setattr(audit, "DEMO_TRAIN_QUERIES", 40)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_in_docs_run(page, workspace):
    from rlgc.attacks import ATTACKS

    registered_attacks, scope = dict(ATTACKS), {}
    try:
        for block in find_code_blocks(page, "python"):
            exec(block, scope)
    finally:
        ATTACKS.clear()
        ATTACKS.update(registered_attacks)
    result_types = rlgc.QueryMonitor | rlgc.Run | rlgc.Adversary
    assert any(isinstance(value, result_types) for value in scope.values()) or "train" in scope


SMALL_BUDGETS = {
    "train-policy": ["--train-queries", "40", "--no-pretrained"],
    "train-detector": ["--steps", "1", "--crop", "32"],
    "harden": ["--steps", "12", "--learning-rate", "0.35", "--clean-allowance", "0.7", "--train-queries", "20"],
    "forge": ["--count", "2"],
}


def parse_commands(page):
    """Return the arguments of each rlgc command in the `sh` blocks of `page`, with shell variables expanded."""
    lines = [line for block in find_code_blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    for name, value in re.findall(r'^(\w+)="(.*)"$', "\n".join(lines), re.MULTILINE):
        lines = [line.replace(f"${name}", f"{value} --steps 3 --queries 3") for line in lines]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("rlgc ")]


@pytest.mark.parametrize("page", [page for page in PAGES if parse_commands(page)], ids=lambda page: page.name)
def test_commands_in_docs_run(page, workspace, cli):
    for arguments in parse_commands(page):
        result = cli(*arguments, *SMALL_BUDGETS.get(arguments[0], []))
        assert result.code == ("--fail-under" in arguments), (arguments, result.err)
    for command in re.findall("^pdflatex .*", page.read_text(), re.MULTILINE):
        subprocess.run(shlex.split(command), check=True, stdin=subprocess.DEVNULL)
    for document in find_code_blocks(page, "latex"):
        assert Path("paper/robustness.tex").read_text().count("Set B}") >= 4
        Path("main.tex").write_text(document)
        subprocess.run(["pdflatex", "-halt-on-error", "main.tex"], check=True, stdin=subprocess.DEVNULL)
        assert not re.search("Overfull|too large", Path("main.log").read_text(errors="replace"))
        assert Path("main.pdf").read_bytes().startswith(b"%PDF")


def test_every_runnable_block_in_docs_is_tested():
    for page in PAGES:
        assert parse_commands(page) or not find_code_blocks(page, "latex"), page.name
        other_blocks = [
            block for language in ("bash", "shell", "console") for block in find_code_blocks(page, language)
        ]
        assert not other_blocks, f"{page.name}: label shell commands `sh`, or `text` if they cannot run in tests."


def test_api_reference_is_current():
    assert (ROOT / "docs/api.md").read_text() == runpy.run_path(ROOT / "recipes/api_reference.py")["render_page"]()


def test_docs_show_tested_examples():
    workaround = (EXAMPLES / "imdlbenco_vit.py").read_text().split("\n\n\n")[0].split("\n\n", 1)[1]
    assert workaround in (ROOT / "docs/detectors.md").read_text()
    assert (EXAMPLES / "own_loop.py").read_text().split("\n\n\n")[1] in (ROOT / "docs/hardening.md").read_text()


def test_links_in_docs_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
