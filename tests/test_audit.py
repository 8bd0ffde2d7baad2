import csv
import html
import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import toys
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from sklearn.metrics import cohen_kappa_score, f1_score

import rlgc
from rlgc.attacks import Entry
from rlgc.attacks.suites import SUITES
from rlgc.data.synthesis.embedded import build_demo_forgeries

QUICK_OPTIONS = {"train_queries": 0, "attacks": ["noise", "stripes"]}


def read_rows(run="run"):
    with Path(run, "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_saved_images_reproduce_reported_metrics(cli, data, train_data):
    arguments = "--data", data, "--train-data", train_data, "--train-queries", 600, "--out", "run"
    result = cli("audit", "--detector", toys.get_spec("flatness"), *arguments)
    assert (result.code, result.out.count("ASR 100%: 5 of 5 detected")) == (0, 3)
    assert [row["attack"] for row in read_rows()] == list(SUITES["standard"].attacks) * 5
    for row in read_rows():
        saved = Image.open(Path("run/images", row["attack"], row["image"]))
        image, mask = toys.make_forgery(int(row["image"][0]))
        assert "Robustness test" in saved.text["Comment"]
        positives = cv2.resize(toys.build_function()(np.array(saved)), (64, 64)).ravel() > 0.5
        assert float(row["f1"]) == pytest.approx(f1_score(mask.ravel(), positives))
        assert float(row["kappa"]) == pytest.approx(cohen_kappa_score(mask.ravel(), positives))
        saved = saved.resize((64, 64))
        if row["psnr"] != "inf":
            assert float(row["psnr"]) == pytest.approx(peak_signal_noise_ratio(image, np.array(saved)))
    page = Path("run/report.html").read_text()
    lines = json.loads(Path("run/summary.json").read_text())["verdict"].splitlines()
    assert [line in html.unescape(page) for line in lines] == [True] * 4
    assert {source[:11] for source in re.findall(r'src="([^"]*)', page)} == {"data:image/"}


def test_detector_calls_match_counter_in_detector(data, train_data):
    detector = toys.flatness()
    run = rlgc.audit(detector, data, train_data=train_data, train_queries=200, survival=True)
    calls = run.summary["detector_calls"]
    assert detector.images_seen == calls["total"]
    assert calls["attacks"] == 5 * 10 + sum(row.queries - 1 for row in run.results if row.attacker == "black-box")
    assert calls["gradients"] == sum(row.gradients for row in run.results) > 0
    assert (calls["clean"], calls["survival"]) == (5, 3 * 5 * (1 + 6))
    assert calls["training"] == sum(training.cost.images for training in run.record.training.values()) <= 2 * 200


def test_seed_determines_results(data, train_data):
    def get_results(**options):
        return rlgc.audit(toys.flatness(), data, train_data=train_data, train_queries=100, **options).results

    assert get_results() == get_results() != get_results(seed=1)


def test_result_does_not_depend_on_batch():
    samples, options = (
        list(build_demo_forgeries().select_forgeries().select_evenly(4)),
        {"train_queries": 0, "attacks": ["rlgc", "noise"]},
    )
    separate_results = [row for sample in samples for row in rlgc.audit("reference", [sample], **options).results]
    assert rlgc.audit("reference", samples, **options).results == separate_results
    assert len({row.queries for row in separate_results}) > 1


def test_attack_never_trains_on_audited_images(data, tmp_path):
    for index, (image, mask) in enumerate(toys.make_forgeries(5)):
        toys.save_image(tmp_path / "copy" / f"other{index}.bmp", image)
        toys.save_image(tmp_path / "copy" / f"other{index}_mask.png", mask)
    with pytest.raises(rlgc.RlgcError, match="never trains on the source photo"):
        rlgc.audit(toys.flatness(), data, train_data="copy")
    policy = rlgc.train_policy(toys.flatness(), "copy", train_queries=50)
    assert "was trained on 4 of these" in repr(rlgc.audit(toys.flatness(), data, policy=policy, attacks="rlgc"))


def test_fixed_size_detector_trains_on_whole_images():
    module = toys.flatness()
    fixed = toys.FunctionModule(lambda x: module(x.view(len(x), 3, 136, 160)))
    run = rlgc.audit(fixed, toys.make_forgeries(2, height=136, width=160), attacks="rlgc", train_queries=200)
    assert run.summary["training"]["rlgc"]["crop"] is None
    assert 0 < run.summary["training"]["rlgc"]["cost"]["images"] <= 200 * 64**2 / (136 * 160)


def test_invalid_data_raises_before_first_query(data):
    (data / "3_mask.png").unlink()
    detector = toys.flatness()
    with pytest.raises(rlgc.RlgcError, match=r"3\.png: no mask"):
        rlgc.audit(detector, data)
    assert detector.images_seen == 0


@pytest.mark.parametrize(
    "option",
    [
        *[
            ("--queries", 1),
            ("--epsilon", 0),
            ("--attack", "x"),
            ("--device", "x"),
            ("--seed", -1),
            ("--batch-size", 0),
            ("--steps", 0),
        ],
        *[("--suite", "x"), ("--through", "x"), ("--fail-under", "x=1"), ("--fail-under", "x"), ("--fail-under", 2)],
        *[("--forged", "x"), ("--pair", "x"), ("--epsilon", "4/256"), ("--epsilon", 0.03)],
    ],
)
def test_invalid_option_is_named(cli, data, option):
    result = cli("audit", "--detector", "reference", "--data", data, "--out", "run", *option)
    assert (result.code, option[0] in result.err) == (2, True)


def test_weak_verdict_has_validity_warning(data, train_data):
    def get_warnings(detector, **options):
        return repr(rlgc.audit(detector, data, train_data=train_data, **options))

    assert "not adapted" in get_warnings(toys.build_robust_module(), train_queries=0)
    assert "trained for only" in get_warnings(toys.build_robust_module(), train_queries=100)
    assert "rlgc did not run" in get_warnings(toys.build_robust_module(), attacks="noise")

    def perturb_first_image(target):
        """It succeeds on one image only, so that a stronger attack could still matter."""
        yield target.changed_by(np.array([0, -4, 4]) * np.array_equal(target.image, toys.make_forgery(0)[0]))

    untrained_policy = rlgc.train_policy(toys.build_robust_module(), train_data, train_queries=1)
    assert "square attack has a higher ASR" in get_warnings(
        toys.Flatness(1.0), policy=untrained_policy, attacks=["rlgc", Entry(perturb_first_image, "square")]
    )


def test_random_detector_must_be_declared_and_is_rescored(data):
    module = toys.build_robust_module()
    noisy = toys.FunctionModule(lambda x: module(x) * (0.9 + 0.1 * torch.rand(())))
    with pytest.raises(rlgc.DetectorError, match="random"):
        rlgc.audit(noisy, data, **QUICK_OPTIONS)
    assert (
        rlgc.audit(rlgc.load_detector(noisy, random=True), data, **QUICK_OPTIONS).summary["detector_calls"]["rescoring"]
        == 10
    )


def test_subdirectories_authentic_images_and_unsafe_names_are_reported(tmp_path):
    toys.write_dataset(tmp_path / "set" / "<img src=x onerror=y>", 2)
    toys.write_dataset(tmp_path / "set" / "=1+1", 1, first=2)
    toys.save_image(tmp_path / "set" / "real" / "flat.png", np.zeros((64, 64, 3), np.uint8))
    summary = rlgc.audit(toys.build_robust_module(), "set", "run", **QUICK_OPTIONS).summary
    assert [scores["images"] for scores in summary["subfolders"].values()] == [2, 1]
    assert (summary["worst_case"]["images"], summary["untouched"]["false_alarm_area"]["value"]) == (3, 1)
    assert read_rows()[-1]["image"] == "./=1+1/0.png"
    assert "<img src=x" not in Path("run/report.html").read_text()
    assert "&lt;img src=x" in Path("run/report.html").read_text()


def test_report_needs_no_original_data(cli, data):
    rlgc.audit(toys.build_robust_module(), data, "a", **QUICK_OPTIONS)
    rlgc.audit(toys.flatness(), data, "b", epsilon=3, **QUICK_OPTIONS)
    data.rename("gone")
    page = Path("a/report.html").read_bytes()
    Path("a/report.html").unlink()
    assert "SSIM" in cli("report", "a", "--paper").out
    assert Path("a/report.html").read_bytes() == page
    assert "differ in epsilon" in cli("report", "a", "b", "--out", "both.html").out
    assert "ASR" in Path("both.html").read_text()
    assert cli("report", "gone").code == 2
