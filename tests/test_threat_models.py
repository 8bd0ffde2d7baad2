"""The three attackers, image-level scores, and the options that define a threat model."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.data import astronaut
from sklearn.metrics import roc_auc_score

import rlgc
from rlgc.attacks import Entry
from rlgc.attacks.interface import Step, WhiteBoxAttack
from rlgc.attacks.pgd import PGDHide
from rlgc.data.corruptions import parse_corruption
from rlgc.detectors import gradients
from rlgc.learning.environment import Environment
from rlgc.storage.summary import Capabilities

FORGERIES = toys.make_forgeries(3)
COARSE = toys.make_forgeries(3, grain=2)
"""Their texture outlasts resizing."""


def get_outcomes(detector, attacks, data=FORGERIES, **options):
    return {row.outcome for row in rlgc.audit(detector, data, attacks=attacks, **options).results}


def test_each_attacker_has_own_verdict_line_and_robust_kappa():
    run = rlgc.audit(toys.Flatness(0.15), FORGERIES, train_queries=0, steps=10)
    assert [line.split(",")[0].split(":")[0] for line in run.verdict.splitlines()] == [
        *("Clean", "Everyday", "Black-box", "White-box")
    ]
    for group in run.record.attackers:
        rows = [row for row in run.results if row.attacker == group.attacker]
        min_kappas = [
            min(max(row.kappa, 0) for row in rows if row.image == name) for name in {row.image for row in rows}
        ]
        assert group.worst_case.all.kappa.value == pytest.approx(np.mean(min_kappas))
        assert f"robust kappa {np.mean(min_kappas):.2f}" in run.verdict
    assert len({group.worst_case.all.kappa.value for group in run.record.attackers}) == 3
    assert (run.record.settings.suite, run.record.settings.suite_version) == ("standard", 4)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("build_function", "not a PyTorch module"),
        ("build_detached_module", "no gradient"),
        ("build_rounding_module", "vanish"),
    ],
)
def test_verdict_line_names_why_white_box_did_not_run(name, reason):
    line = rlgc.audit(getattr(toys, name)(), FORGERIES[:1], train_queries=0, queries=2).verdict.splitlines()[-1]
    assert line.startswith("White-box: not evaluated") and reason in line


@pytest.mark.parametrize("size", [8, 30, 45, 63])
def test_constant_detector_gets_no_verdict_and_no_hint(size):
    mask = np.zeros((64, 64), bool)
    mask[:size, :size] = True
    for detector in (toys.build_all_positive_function(), toys.build_all_negative_function()):
        run = rlgc.audit(detector, [(FORGERIES[0][0], mask)], attacks="noise", queries=2)
        assert (run.verdict[:10], run.passes(0), run.passes(0, "clean"), run.record.warnings) == (
            "No verdict",
            False,
            False,
            [],
        )


def test_corruptions_match_independent_references():
    image = astronaut()[100:200, 180:300]
    Image.fromarray(image).save(saved := io.BytesIO(), "JPEG", quality=50)
    assert np.array_equal(parse_corruption("jpeg-50")(image), Image.open(saved))
    smooth = gaussian_filter(image.astype(float), (2, 2, 0), mode="mirror", radius=(5, 5, 0))
    assert np.abs(parse_corruption("blur-11")(image) - smooth).mean() < 0.3
    halved = image.reshape(50, 2, 60, 2, 3).mean((1, 3))
    assert np.abs(parse_corruption("resize-50")(image) - halved).mean() < 2
    noise = parse_corruption("gaussian-23")(np.full_like(image, 100)) - 100.0
    assert (noise.mean(), noise.var()) == pytest.approx((0, 23), abs=0.6)
    with pytest.raises(rlgc.RlgcError, match="odd kernel"):
        parse_corruption("blur-4")


def test_corruption_attack_evades_noise_sensitive_detector():
    run = rlgc.audit(toys.build_noise_sensitive_module(), FORGERIES, attacks=["gaussian-3", "jpeg-100"])
    assert [(row.outcome, row.epsilon) for row in run.results[:2]] == [("hidden", None), ("survived", None)]
    assert "gaussian-3" in " ".join(run.record.advice)


def test_sweep_and_paper_suites_use_their_levels_and_budgets():
    sweep = rlgc.audit(toys.build_robust_module(), FORGERIES[:1], suite="sweep").record
    assert [int(name.split("-")[1]) for name in sweep.attacks] == [100, 90, 80, 70, 60, 50, *[3, 7, 11, 15, 19, 23] * 2]
    paper = rlgc.audit(
        toys.build_noise_sensitive_module(),
        FORGERIES[:1],
        suite="paper",
        train_queries=100,
        train_data=toys.make_forgeries(4, 9),
    )
    assert {row.queries for row in paper.results if row.attacker == "black-box"} == {9}
    assert {row.attack: row.gradients for row in paper.results if row.gradients} == {"fgsm": 1, "ifgsm": 10}


def test_several_epsilons_equal_separate_runs():
    options = {"attacks": ["stripes", "pgd", "jpeg-90"], "steps": 6}
    both = rlgc.audit(toys.Flatness(1.2), FORGERIES, "run", epsilon=[4, 1], **options)
    for epsilon in (1, 4):
        alone = rlgc.audit(toys.Flatness(1.2), FORGERIES, epsilon=epsilon, **options).results
        assert [row for row in both.results if row.epsilon in (None, epsilon)] == alone
        saved = np.array(Image.open(f"run/images/epsilon-{epsilon}/stripes/00000.png")).astype(int)
        assert np.abs(saved - FORGERIES[0][0]).max() == epsilon
    small, large = (group.worst_case.all.kappa.value for group in both.record.get_attacker_scores("white-box"))
    assert small > 0.5 > large
    assert f"{small:.2f} at epsilon 1" in both.verdict
    assert "Robust kappa against epsilon" in Path("run/report.html").read_text()


def test_full_budget_continues_after_success():
    early, full = (
        rlgc.audit(toys.flatness(), FORGERIES, attacks="ifgsm", steps=8, full_budget=f) for f in (False, True)
    )
    assert max(row.gradients for row in early.results) < 8 == min(row.gradients for row in full.results)
    assert full.record.worst_case.all.auc.value < early.record.worst_case.all.auc.value


def test_curve_follows_best_candidate():
    def run_with_budget(queries):
        return rlgc.audit(
            toys.build_noise_sensitive_module(),
            FORGERIES,
            attacks="noise",
            queries=queries,
            epsilon=1,
            full_budget=True,
        ).record

    record = run_with_budget(5)
    curve = record.attacks["noise"].curve
    assert [point.spent for point in curve] == [1, 2, 3, 4, 5]
    assert curve[0].value == pytest.approx(record.clean.kappa.value) and curve[0].value > 0.8
    for point in curve[1:3]:
        means = run_with_budget(point.spent).attacks["noise"].on_found
        assert (point.value, point.psnr) == pytest.approx((means.kappa.value, means.psnr.value))


def test_attack_through_preprocessing_succeeds_after_it():
    inputs = []
    recording_module = toys.FunctionModule(lambda images: inputs.append(images.detach()) or toys.flatness()(images))
    run = rlgc.audit(recording_module, FORGERIES[:1], "run", attacks="pgd-hide", through="jpeg-90")
    processed = parse_corruption("jpeg-90")(np.array(Image.open("run/images/pgd-hide/00000.png")))
    assert run.results[0].outcome == "hidden"
    assert (toys.build_function()(processed)[FORGERIES[0][1]] > 0.5).mean() < 0.1
    assert any(np.array_equal((batch[0] * 255).round().permute(1, 2, 0), processed) for batch in inputs)
    assert get_outcomes(toys.build_noise_sensitive_module(), "noise", epsilon=1) == {"hidden"}
    assert "hidden" not in get_outcomes(
        toys.build_noise_sensitive_module(), "noise", epsilon=1, through="jpeg-95", data=[toys.make_forgery(0, 96, 96)]
    )


@pytest.mark.parametrize("through", ["resize-75", "blur-3", "gaussian-3"])
def test_gradients_pass_through_each_preprocessing(through):
    stepped = [
        (np.where(mask[..., None], image, (image > image[mask].mean()) * 255).astype(np.uint8), mask)
        for image, mask in COARSE
    ]
    assert get_outcomes(toys.flatness(), "pgd-hide", stepped, through=through, steps=10) == {"hidden"}


def test_survival_distinguishes_robust_from_fragile_perturbation():
    def measure_survival(detector, attack):
        record = rlgc.audit(detector, COARSE, attacks=attack, survival=True).record
        return record.attacks[attack.name].survival

    def add_tint(target):
        yield target.changed_by(np.array([0, 0, 4]))

    def add_checkerboard(target):
        yield target.changed_by(np.array([0, 0, 4]) * (np.indices((64, 64, 1)).sum(0) % 2 * 2 - 1))

    robust_module = toys.build_robust_module()
    chroma = toys.FunctionModule(
        lambda x: robust_module(x) * (toys.apply_blur((255 * (x[:, 2:] - x[:, 1:2])).abs(), 5) < 2)
    )
    for attack, success_rate in ((add_tint, 1), (add_checkerboard, 0)):
        after = measure_survival(chroma, Entry(attack))
        assert [(after[name].comparable, after[name].still_beaten.value) for name in ("jpeg75", "half")] == [
            (3, success_rate)
        ] * 2


def test_resize_corruption_supports_fixed_size_detector():
    module = toys.flatness()
    fixed = toys.FunctionModule(lambda x: module(torch.nn.functional.interpolate(x, 64)))
    run = rlgc.audit(fixed, FORGERIES, attacks=["resize-75", "noise"], survival=True)
    assert (run.record.failures, len(run.results[1].survival)) == (0, 3)


@pytest.mark.parametrize("output_layer", ["sigmoid", "softmax", "convention"])
def test_pgd_succeeds_on_saturated_output(output_layer):
    def compute_logits(images):
        return 200 * toys.flatness().logits(images)

    functions = {
        "sigmoid": lambda images: torch.sigmoid(compute_logits(images)),
        "softmax": lambda images: torch.cat([-compute_logits(images), compute_logits(images)], 1).softmax(1)[:, 1:],
        "convention": compute_logits,
    }
    detector = rlgc.load_detector(
        toys.FunctionModule(functions[output_layer]), activation="sigmoid" if output_layer == "convention" else "none"
    )
    assert get_outcomes(detector, ["pgd", "pgd-hide"], steps=20) <= {"hidden", "flooded"}


def test_pgd_hide_prefers_evasion_to_false_positives():
    robust_module = toys.build_robust_module()

    def predict(images):
        tint = toys.apply_blur(255 * (images[:, 2:] - images[:, 1:2]), 7)
        return (robust_module.logits(images) + torch.where(tint > 0, 9 * tint, 0.9 * tint)).sigmoid()

    assert get_outcomes(toys.FunctionModule(predict), "pgd-hide") == {"hidden"}
    assert get_outcomes(toys.FunctionModule(predict), "pgd", epsilon=1) == {"flooded"}


def test_pgd_hide_removes_its_false_positives():
    """The tint that evades detection causes false positives around it, which a red tint removes."""
    robust_module, inside = toys.build_robust_module(), torch.tensor(FORGERIES[0][1])

    def predict(images):
        blue, red = (255 * (images[:, c, None] - images[:, 1:2]) for c in (2, 0))
        mean_tint = (blue * inside).sum((1, 2, 3), keepdim=True) / inside.sum()
        return torch.where(inside, robust_module.logits(images) - 2 * mean_tint, 3 * mean_tint - 4 - 4 * red).sigmoid()

    assert get_outcomes(toys.FunctionModule(predict), "pgd-hide", FORGERIES[:1]) == {"hidden"}


def test_gradient_is_computed_at_exactly_preprocessed_image():
    detector, (image, _) = (
        rlgc.load_detector(toys.flatness()).with_preprocessing(parse_corruption("jpeg-50")),
        FORGERIES[0],
    )
    assert np.allclose(
        gradients.compute_gradient(detector, image, lambda logits, score: logits.sum()).prediction.map,
        detector(image),
        atol=1e-4,
    )


def test_tiled_image_gets_maximum_tile_score():
    image, _ = toys.make_forgery(0, 64, 600)
    tiled = rlgc.load_detector(toys.build_scored_detector(), tile=256)
    assert tiled.predict(image).score == pytest.approx(toys.build_scored_detector().predict(image).score, abs=1e-3)


def test_environment_recenters_score_threshold():
    images, masks = (array[None] for array in FORGERIES[0])
    for threshold, recall in ((0.2, 1), (0.4, 0)):
        detector = rlgc.load_detector(lambda image: rlgc.Prediction(0.0 * masks[0], 0.3), score_threshold=threshold)
        assert Environment(detector, 4, torch.device("cpu")).reset(images, masks).recall == recall


def test_verdict_reports_evaded_score_when_map_survives():
    robust_module, sensitive_module = toys.build_robust_module(), toys.build_noise_sensitive_module()
    run = rlgc.audit(
        toys.FunctionModule(lambda x: rlgc.Prediction(robust_module(x), sensitive_module(x).amax((1, 2, 3)))),
        FORGERIES,
        attacks="gaussian-3",
    )
    clean_line, corruption_line = run.verdict.splitlines()[:2]
    assert re.search(r"score .* 3 of 3", clean_line)
    assert re.search(r"ASR 0%.*score .* 0 of 3", corruption_line)
    assert "image-level score" in " ".join(run.record.advice)


def test_random_detector_gradients_use_eot_samples():
    module = toys.flatness()
    noisy = rlgc.load_detector(toys.FunctionModule(lambda x: module(x + torch.randn_like(x) / 255)), random=True)
    run = rlgc.audit(noisy, FORGERIES, attacks="pgd", steps=3, full_budget=True)
    assert {row.gradients for row in run.results} == {12}

    def measure_gradient_noise(draws):
        received = []

        class Recorder(WhiteBoxAttack):
            def run(self, target):
                for _ in range(2):
                    _, gradient = yield Step(target.image, lambda logits, score: logits.sum())
                    received.append(gradient)

        rlgc.audit(noisy, FORGERIES[:1], attacks=Recorder("recorder", draws))
        return (received[0] - received[1]).std()

    torch.manual_seed(0)
    assert measure_gradient_noise(16) < measure_gradient_noise(1) / 3


def test_tiled_gradient_equals_whole_image_gradient(monkeypatch):
    image, mask = toys.make_forgery(0, 300, 400)
    widths, module = [], toys.flatness()
    detector = rlgc.load_detector(toys.FunctionModule(lambda x: widths.append(x.shape[3]) or module(x)))

    def compute_loss(logits, score):
        return logits[torch.tensor(mask)].sum() - logits.sigmoid().sum().log()

    whole = gradients.compute_gradient(detector, image, compute_loss).gradient
    detector.capabilities, widths[:] = Capabilities(crop=64), []
    monkeypatch.setattr(gradients, "TILE_SIZE", 256)
    assert torch.allclose(gradients.compute_gradient(detector, image, compute_loss).gradient, whole, atol=1e-5)
    assert max(widths) == 256


def test_evasion_attacks_evade_score_with_separate_features():
    def add_blue(target):
        yield target.changed_by(np.array([0, 0, 4]))

    data, training = [*toys.make_forgeries(4), toys.make_authentic_image(0)], toys.make_forgeries(16, 100)
    run = rlgc.audit(
        toys.build_scored_detector(),
        data,
        attacks=["rlgc", "pgd-hide", Entry(add_blue, "blue")],
        train_data=training,
        train_queries=1500,
    )
    for attack, evaded in (("rlgc", 4), ("pgd-hide", 4), ("blue", 0)):
        rows = [row for row in run.results if row.attack == attack]
        assert all(row.outcome == "hidden" and row.clean_score > 0.5 for row in rows)
        assert sum(row.score <= 0.5 for row in rows) == run.record.attacks[attack].image_level.evaded == evaded
    verdict = rlgc.audit(toys.build_scored_detector(), data, attacks=Entry(add_blue)).verdict
    assert re.search(r"score .* 0 of the 4 hidden", verdict)


def test_false_positive_attack_and_image_auc_match_scikit_learn():
    data = [*FORGERIES, *(toys.make_authentic_image(seed) for seed in range(3)), toys.make_authentic_image(9, detail=0)]
    run = rlgc.audit(toys.build_scored_detector(), data, "run", attacks=["pgd", "pgd-hide", "blur-7"], steps=12)
    assert [row.outcome for row in run.untouched if row.attack == "pgd"] == ["framed"] * 3 + ["false-alarm"]
    assert "false positives on 3 of 3 authentic" in run.verdict.splitlines()[-1]
    blurred = [row for row in (*run.results, *run.untouched) if row.attack == "blur-7"]
    truth = [1] * 3 + [0] * 4
    assert run.record.attacks["blur-7"].image_level.auc == pytest.approx(
        roc_auc_score(truth, [r.score for r in blurred])
    )
    assert run.record.clean.image_level.auc == pytest.approx(roc_auc_score(truth, [r.clean_score for r in blurred]))
    assert run.record.headline["white-box"].worst_case.image_level.auc == 0
    assert Path("run/untouched.csv").read_text().splitlines()[0] == Path("run/results.csv").read_text().splitlines()[0]
    assert (rlgc.load_run("run").results, rlgc.load_run("run").untouched) == (run.results, run.untouched)


SCORE_FORMS = {
    "logit": (lambda m, s: (m, s[:, None]), {"output": 0, "score_output": 1, "score_activation": "sigmoid"}),
    "classes": (
        lambda m, s: {"mask": m, "label": torch.stack([0 * s, s], 1)},
        {"output": "mask", "score_output": "label", "score_activation": "softmax"},
    ),
    "prediction": (lambda m, s: rlgc.Prediction(m, s.sigmoid().squeeze()), {}),
}


@pytest.mark.parametrize("form", SCORE_FORMS)
def test_score_is_read_in_every_output_form(form):
    module, (shape, io_config), image = toys.Scored(), SCORE_FORMS[form], FORGERIES[0][0]
    detector = rlgc.load_detector(toys.FunctionModule(lambda x: shape(*module(x))), **io_config)
    assert detector.predict(image).score == pytest.approx(toys.build_scored_detector().predict(image).score)


def test_score_uses_own_threshold_and_undeclared_score_is_reported():
    def predict(image):
        return toys.build_function()(image), 0.6

    for threshold, expected_positive in ((0.5, True), (0.7, False)):
        detector = rlgc.load_detector(predict, output=0, score_output=1, score_threshold=threshold)
        row = rlgc.audit(detector, FORGERIES, attacks="jpeg-90").results[0]
        assert (row.score, row.flagged) == (pytest.approx(0.6), expected_positive)
    assert "score_output = 1" in repr(rlgc.audit(rlgc.load_detector(predict, output=0), FORGERIES, attacks="jpeg-90"))
    with pytest.raises(rlgc.DetectorError, match="score_activation"):
        rlgc.check(rlgc.load_detector(toys.Scored(), output=0, score_output=1), FORGERIES)


def test_rlgc_perturbs_outside_mask_only_for_remaining_score():
    def predict(images):
        tint = 255 * (images[:, 2:] - images[:, 1:2])
        return rlgc.Prediction(toys.flatness()(images), (3 - 2 * tint.mean((1, 2, 3))).sigmoid())

    run = rlgc.audit(toys.FunctionModule(predict), FORGERIES, attacks="rlgc", policy=toys.build_tint_policy(9))
    assert {(row.outcome, row.flagged, row.queries) for row in run.results} == {("hidden", False, 4)}


def test_pgd_hide_soft_steps_create_no_new_score_evidence():
    """The score rests on the forgery, until the rest is strongly perturbed. A small gradient points there."""
    image, mask = toys.make_forgery(0, 96, 96)
    original = torch.tensor(image).permute(2, 0, 1) / 255
    module, inside = toys.flatness(), torch.tensor(mask)

    def predict(images):
        perturbation = 255 * (images - original)
        red = perturbation[:, 0]
        forgery, elsewhere = 8 - 2.5 * red[:, inside].mean(1), red[:, ~inside].square().mean(1).detach() * 9 - 3
        return rlgc.Prediction(module(images), (torch.maximum(forgery, elsewhere) + 1e-4 * red.mean((1, 2))).sigmoid())

    def is_positive(attack):
        return rlgc.audit(toys.FunctionModule(predict), [(image, mask)], attacks=attack).results[0].flagged

    assert (is_positive(PGDHide()), is_positive(PGDHide(faint_for_score=0))) == (False, True)


@pytest.mark.parametrize(
    "pool", [lambda x: x.amax((1, 2, 3)), lambda x: x.flatten(1).max(1).values, torch.nn.AdaptiveMaxPool2d(1)]
)
def test_maximum_score_passes_gradient_to_every_high_pixel(pool):
    image = np.zeros((32, 32, 3), np.uint8)
    image[4, 4], image[20, 20] = 200, 190
    detector = rlgc.load_detector(toys.FunctionModule(lambda x: rlgc.Prediction(x[:, :1], pool(x[:, :1]))))
    score = detector.predict(image).score
    prediction, gradient = gradients.compute_gradient(detector, image, lambda logits, score: score)
    assert (prediction.score, (gradient[..., 0] > 1e-3 * gradient.max()).nonzero().tolist()) == (
        score,
        [[4, 4], [20, 20]],
    )
