import re
from dataclasses import fields
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch.nn.functional as F
import toys
from conftest import ROOT
from safetensors.torch import load_file
from torch import nn

import rlgc
from rlgc.api import hardening_job
from rlgc.detectors.checks.runner import run_checks
from rlgc.paired_differences import estimate_mean_difference
from rlgc.report.hardening import _describe_selection, _explain_small_gain
from rlgc.storage.headers import AcceptanceTest, DetectorHeader, HardeningLogRow, RobustGain
from rlgc.storage.weights import load_weights
from rlgc.training import hardening
from rlgc.training.hardening import HardeningTrainer
from rlgc.training.hardening_acceptance import build_validation_error, require_acceptance
from rlgc.training.hardening_config import Hardening, ValidationConfig
from rlgc.training.hardening_crops import can_use_crops, select_crop_size
from rlgc.training.hardening_data import split_hardening_data
from rlgc.training.hardening_validation import Validator, find_regressions

SMALL_DATA = toys.make_forgeries(12)
LENIENT = {"clean_allowance": 0.5}
"""With this allowance, five held-out forgeries suffice."""
SHORT_TRAINING = "--steps", 12, "--learning-rate", 0.35, "--clean-allowance", 0.5


def test_hardening_removes_the_vulnerability_on_held_out_images():
    original, data = toys.flatness(), toys.make_forgeries(58)
    options = {"steps": 120, "learning_rate": 0.1, "train_queries": 400, "proof_images": 4}
    result = rlgc.harden(original, data, "hard.safetensors", **options)
    assert result.header.acceptance.images == 29
    before, after = result.before.summary, result.after.summary
    assert before["attacks"]["rlgc"]["beaten"]["value"] == 1
    assert after["attacks"]["rlgc"]["beaten"]["value"] == 0
    assert after["training"]["rlgc"]["cost"]["images"] > 300
    assert after["worst_case"]["images"] == 4
    assert original.tint == 3
    assert all(finding[:30] in result.report.read_text() for finding in result.findings)
    assert re.search(r"black-box.*robust kappa.* from 0\.0", "\n".join(result.findings))
    assert not any("Little" in finding for finding in result.findings)
    reloaded = toys.Flatness()
    reloaded.load_state_dict(load_file("hard.safetensors"))
    assert reloaded.tint == result.detector.network.tint
    assert abs(reloaded.tint) < 1


def test_killed_hardening_resumes_and_its_output_is_a_detector_spec(cli, process, train_data):
    command = ("harden", "--detector", toys.get_spec("build_signalling_module"), "--data", train_data)
    command += (*SHORT_TRAINING, "--train-queries", 20, "--batch-size", 4, "--out")
    uninterrupted = cli(*command, "uninterrupted.safetensors")
    assert uninterrupted.code == 0
    assert re.search(r"Validation at step 12: clean kappa \d\.\d+, robust kappa", uninterrupted.err + uninterrupted.out)
    assert process(*command, "out/resumed.safetensors", SIGNAL_AFTER_IMAGES="150").returncode == -9
    assert Path("out/resumed.checkpoint").exists()
    assert cli(*command, "out/resumed.safetensors").code == 0
    expected_tint = rlgc.load_detector("uninterrupted.safetensors").network.tint
    assert rlgc.load_detector("out/resumed.safetensors").network.tint == expected_tint != 3


def make_tinted_forgeries(count):
    """Return forgeries on which a larger `tint` parameter lowers clean kappa."""
    data = toys.make_forgeries(count)
    for image, mask in data:
        image[mask, 2] += 1
    return data


def make_textured_forgeries(count):
    """Return forgeries that are not flat, and that a positive `tint` parameter reveals by their excess of green."""
    data = toys.make_forgeries(count)
    for image, mask in data:
        image[mask] += np.random.default_rng(0).integers(0, 60, (mask.sum(), 1), np.uint8)
        image[mask, 1] += 3
    return data


def patch_learned_tint(monkeypatch, tint):
    monkeypatch.setattr(HardeningTrainer, "train_step", lambda trainer, seed: trainer.network.tint.data.fill_(tint))


def require_refusal(message, detector, data, **options):
    with pytest.raises(rlgc.RlgcError, match=message):
        rlgc.harden(detector, data, "hard.safetensors", **{"steps": 1, "audits": False} | options)
    assert not list(Path().glob("hard.*"))


def test_validation_rejects_weights_that_lose_clean_accuracy(monkeypatch):
    patch_learned_tint(monkeypatch, 1000)
    message = "no robustness within --clean-allowance 0.5.*training lowered robust kappa"
    require_refusal(message, toys.Flatness(0.1), make_tinted_forgeries(12), clean_allowance=0.5)


@pytest.mark.parametrize(
    ("original_robust_kappa", "expected"),
    [
        (0.4, r"lowered robust kappa from 0\.400 to 0\.300 at best\. Try a --learning-rate below 0\.002,"),
        (0.2, r"too much.* in false positive rate\..* 0\.600 to 0\.550.* 1\.0% to 7\.0%, and may rise by 2 percentage"),
    ],
)
def test_validation_error_describes_the_most_robust_weights(original_robust_kappa, expected):
    build_row = partial(HardeningLogRow.model_construct, kappa_margin=0.01)
    log = [
        build_row(kappa=0.6, robust_kappa=original_robust_kappa, false_alarm_area=0.01),
        build_row(kappa=0.55, robust_kappa=0.3, false_alarm_area=0.07, lost=["false positive rate"]),
        build_row(kappa=0.2, robust_kappa=0.1, false_alarm_area=0, lost=["clean kappa"]),
    ]
    message = str(build_validation_error(log, Hardening(epsilon=1), learning_rate=0.002))
    assert re.search(expected, message)
    assert "--epsilon" not in message


def test_weights_are_interpolated_into_the_tolerance(monkeypatch):
    patch_learned_tint(monkeypatch, 6)
    monkeypatch.setattr(hardening_job, "require_acceptance", lambda test, config: None)
    data, options = make_tinted_forgeries(28), {"steps": 2, "audits": False}
    strict = rlgc.harden(toys.Flatness(2.0), data, "strict.safetensors", clean_allowance=0.2, **options)
    first, *_, last = strict.header.log
    assert 2 < strict.detector.network.tint < 6
    assert strict.detector.network.tint.item() == pytest.approx(2 + 4 * last.blend)
    assert first.kappa - last.kappa + last.kappa_margin <= 0.2
    assert last.kappa_margin > 0
    lenient = rlgc.harden(toys.Flatness(2.0), data, "lenient.safetensors", clean_allowance=1, **options)
    assert lenient.detector.network.tint == 6


def test_weights_without_a_gain_are_rejected(monkeypatch):
    patch_learned_tint(monkeypatch, 2.9)
    require_refusal("no robustness within --clean-allowance 0.5.*held-out", toys.flatness(), SMALL_DATA, **LENIENT)


def test_gain_that_the_audits_do_not_confirm_is_rejected(monkeypatch):
    patch_learned_tint(monkeypatch, 2.9)
    monkeypatch.setattr(hardening_job, "require_acceptance", lambda test, config: None)
    options = LENIENT | {"audits": True, "train_queries": 0}
    require_refusal(r"no robustness.*In the audits.*report\.html", toys.flatness(), SMALL_DATA, **options)


def test_allowance_is_tested_on_images_that_validation_did_not_see(monkeypatch):
    """The original needs its `tint` to detect the forgeries in `data`, and not for those in `validation_data`."""
    patch_learned_tint(monkeypatch, 0.0)
    options = LENIENT | {"validation_data": toys.make_forgeries(4, first=500)}
    message = r"exceeded --clean-allowance 0\.5.* On 5 held-out forgeries, clean kappa went from 0\.\d+ to 0\.0"
    require_refusal(message, toys.flatness(), make_textured_forgeries(12), **options)


def test_too_few_images_are_refused_before_training(cli, monkeypatch):
    monkeypatch.setattr(HardeningTrainer, "train", lambda *arguments: pytest.fail("Training started."))
    data = toys.write_dataset(Path("data"), 40)
    result = cli("harden", "--detector", toys.get_spec("flatness"), "--data", data, "--out", "hard.safetensors")
    assert result.code == 2
    assert re.search(r"Too few images.*--clean-allowance 0\.1.*29 held-out.*has 40 forgeries", result.err)
    assert not list(Path().glob("hard*"))


def test_uncertain_drop_is_rejected_and_a_certain_one_is_accepted():
    gain, uncertain_gain = (RobustGain(before=0, after=0.3, min_gain=bound) for bound in (0.2, -0.01))
    test = AcceptanceTest(images=30, kappa_before=0.6, kappa_after=0.55, max_kappa_drop=0.1, robust_kappa=gain)
    require_acceptance(test, Hardening())
    with pytest.raises(rlgc.RlgcError, match=r"Too few images to show.*0\.101"):
        require_acceptance(test.model_copy(update={"max_kappa_drop": 0.101}), Hardening())
    with pytest.raises(rlgc.RlgcError, match="no robustness"):
        require_acceptance(test.model_copy(update={"robust_kappa": uncertain_gain}), Hardening())


def test_confidence_bound_matches_scipy_and_counts_each_photo_once():
    first, second = np.random.default_rng(0).random((2, 9))
    expected = scipy.stats.ttest_rel(first, second, alternative="less").confidence_interval(0.95).high
    data = rlgc.load_data(toys.make_forgeries(9))
    repeated_data = data.select_records([*data.records] * 3)
    for repeats, images in ((1, data), (3, repeated_data)):
        difference = estimate_mean_difference(
            np.tile(first, repeats), np.tile(second, repeats), images.group_by_photo()
        )
        assert difference.mean + difference.margin == pytest.approx(expected)


def test_own_validation_set_shares_no_photo_with_the_other_splits():
    data, validation_data = rlgc.load_data(toys.make_forgeries(20)), rlgc.load_data(toys.make_forgeries(6, first=17))
    splits = split_hardening_data(data, validation_data, Hardening(**LENIENT))
    digests = [{record.image_digest for record in split.records} for split in vars(splits).values()]
    assert list(map(len, digests)) == [12, 6, 5]
    assert len(set.union(*digests)) == 23


def test_command_takes_a_validation_set_and_skips_the_audits(cli, train_data):
    command = ("harden", "--detector", toys.get_spec("flatness"), "--data", train_data, *SHORT_TRAINING)
    command += ("--out", "hard.safetensors", "--validation-data", toys.write_dataset(Path("validation"), 3))
    result = cli(*command, "--no-audits")
    assert (result.code, "On 5 held-out forgeries" in result.out, "no verdict" in result.out) == (0, True, True)
    assert [path.name for path in Path().glob("hard*")] == ["hard.safetensors"]
    _, header = load_weights(Path("hard.safetensors"), DetectorHeader)
    assert header.settings["validation_data"] == rlgc.load_data("validation").digest
    assert header.acceptance.robust_kappa.after > 0.5 > header.acceptance.robust_kappa.before


def test_interrupted_audits_resume_without_training_again(monkeypatch):
    def interrupt_audit(*arguments, **options):
        raise KeyboardInterrupt

    patch_learned_tint(monkeypatch, 0.0)
    options = LENIENT | {"steps": 1, "train_queries": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hardening_job, "audit", interrupt_audit)
        rlgc.harden(toys.flatness(), SMALL_DATA, "hard.safetensors", **options)
    assert [path.name for path in Path().glob("hard.*")] == ["hard.checkpoint"]
    monkeypatch.setattr(HardeningTrainer, "train", lambda *arguments: pytest.fail("Training started again."))
    assert rlgc.harden(toys.flatness(), SMALL_DATA, "hard.safetensors", **options).report.exists()
    assert load_file("hard.safetensors")["tint"] == 0


def test_epsilon_follows_the_allowance_and_clean_kappa(monkeypatch):
    def record_epsilon(forward, images, masks, epsilon, steps):
        epsilons.append(epsilon)
        return images

    def train_with_tint(tint, allowance):
        config = Hardening(steps=40, clean_allowance=allowance, learning_rate=1e-9, guard_rounds=4)
        data = rlgc.load_data(make_tinted_forgeries(58))
        detector = rlgc.load_detector(toys.Flatness(0.1))
        run_checks(detector, data, force_capabilities=True)
        trainer = HardeningTrainer(detector, split_hardening_data(data, None, config), config)
        trainer.on_train_start()
        trainer.network.tint.data.fill_(tint)
        epsilons.clear()
        trainer.train()
        return [row.epsilon for row in trainer.state.log[1:5]]

    epsilons = []
    monkeypatch.setattr(hardening, "generate_adversarial_examples", record_epsilon)
    assert train_with_tint(0.1, allowance=0.1) == pytest.approx([1.2, 1.8, 2.7, 4])
    assert (set(epsilons[:20]), set(epsilons[30:])) == ({1, 2}, {4})
    assert train_with_tint(1000, allowance=0.5) == pytest.approx([4, 2.8, 1.96, 1.372])
    assert set(epsilons[30:]) == {1, 2}


class NormalizingNet(nn.Module):
    """Its predictions on a crop differ from those on the whole image. With `input_size`, it resizes its input."""

    def __init__(self, input_size):
        super().__init__()
        self.input_size, self.layer = input_size, nn.Conv2d(3, 1, 3, padding=1)

    def forward(self, images):
        resized = F.interpolate(images, self.input_size) if self.input_size else images
        return F.interpolate(F.instance_norm(self.layer(resized)), images.shape[2:]).sigmoid()


@pytest.mark.parametrize(("input_size", "expected"), [(None, 128), (96, None)])
def test_crops_are_used_unless_the_network_resizes_its_input(input_size, expected):
    detector = rlgc.load_detector(NormalizingNet(input_size))
    detector.capabilities = detector.capabilities.model_copy(update={"crop": None})
    data = rlgc.load_data(toys.make_forgeries(2, height=200, width=200))
    assert select_crop_size(detector, data, None, can_use_crops(detector, None)) == expected
    assert not detector.network.layer._forward_hooks


class VulnerableScore(toys.Flatness):
    """Its map is robust, but raising red over green lowers its score."""

    def forward(self, images):
        maps = toys.build_robust_module()(images)
        redness = (255 * (images[:, 0] - images[:, 1])).mean((1, 2))
        return maps, 60 * maps.mean((1, 2, 3)) - 4 - self.tint * redness


def test_score_is_trained_and_validated():
    detector = rlgc.load_detector(VulnerableScore(), output=0, score_output=1, score_activation="sigmoid")
    data = [*toys.make_forgeries(12), *map(toys.make_authentic_image, range(10))]
    result = rlgc.harden(
        detector, data, "hard.safetensors", steps=40, batch=4, learning_rate=0.2, train_queries=0, **LENIENT
    )
    assert abs(result.detector.network.tint) < 1
    assert result.header.log[-1].score_accuracy == 1
    original = result.header.log[0]
    worse = original.model_copy(update={"score_accuracy": 0.5, "everyday_kappa": 0, "false_alarm_area": 0.5})
    expected = ["kappa under corruptions", "score accuracy", "false positive rate"]
    assert find_regressions(original, worse, Hardening()) == expected


def test_validation_queries_batches_and_matches_single_image_queries():
    module, data = toys.Flatness(0.8), rlgc.load_data(toys.make_forgeries(8))
    detector = rlgc.load_detector(module)
    run_checks(detector, data)
    validator = Validator(detector, data, Hardening(), uses_crops=False)
    detector.set_batch_size(1)
    expected, _ = validator.compute_metrics()

    call_sizes = []
    module.register_forward_pre_hook(lambda module, inputs: call_sizes.append(len(inputs[0])))
    detector.set_batch_size(4)
    metrics, _ = validator.compute_metrics()
    assert set(call_sizes) == {4}
    assert metrics.model_dump(exclude={"lost"}) == pytest.approx(expected.model_dump(exclude={"lost"}), abs=0.01)
    assert metrics.robust_kappa < metrics.kappa - 0.3


@pytest.mark.parametrize("detector", [toys.build_function(), toys.flatness().requires_grad_(False)])
def test_untrainable_detector_is_refused(detector):
    with pytest.raises(rlgc.RlgcError, match="cannot be hardened"):
        rlgc.harden(detector, toys.make_forgeries(9), "hard.safetensors")


def test_unusable_evaluation_directory_is_refused_before_training(train_data):
    detector = toys.flatness()
    with pytest.raises(rlgc.RlgcError, match="inside"):
        rlgc.harden(detector, train_data, train_data / "hard.safetensors", steps=2)
    toys.write_dataset(Path("hard-proof/before"), 1)
    with pytest.raises(rlgc.RlgcError, match="another hardening"):
        rlgc.harden(detector, train_data, "hard.safetensors", steps=2, **LENIENT)
    assert not list(Path().rglob("hard.*"))


def test_manual_lists_every_hardening_field():
    manual, config = (ROOT / "docs" / "hardening.md").read_text(encoding="utf-8"), Hardening()
    names = [field.name for section in (config, config.balance, config.guard) for field in fields(section)]
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("config", "max_rise"),
    [
        (Hardening(clean_allowance=0.05), 0.02),
        (Hardening(clean_allowance=0.3), 0.06),
        (Hardening(clean_allowance=0.3, guard=ValidationConfig(false_alarm_allowance=0.01)), 0.01),
    ],
)
def test_false_positive_tolerance_follows_the_clean_allowance_unless_it_is_given(config, max_rise):
    original = HardeningLogRow(step=0, f1=1, false_alarm_area=0.1, clean_weight=0, kept=True)
    within, beyond = (original.model_copy(update={"false_alarm_area": 0.1 + scale * max_rise}) for scale in (0.9, 1.1))
    assert find_regressions(original, within, config) == []
    assert find_regressions(original, beyond, config) == ["false positive rate"]


def test_findings_name_an_interpolation_and_its_cause():
    original = HardeningLogRow(step=0, f1=1, false_alarm_area=0, clean_weight=0, kept=True)
    final = original.model_copy(update={"step": 9, "kept": False, "lost": ["false positive rate"]})
    interpolated = original.model_copy(update={"step": 9, "blend": 0.65})
    assert re.search(r"false positive rate.*interpolated.*65%", _describe_selection([original, final, interpolated]))


def test_small_gain_names_the_rejected_checkpoint_or_the_short_training():
    original = HardeningLogRow(step=0, f1=1, false_alarm_area=0, clean_weight=0, kept=True, robust_kappa=0)
    selected = original.model_copy(update={"step": 2, "robust_kappa": 0.03})
    rejected = original.model_copy(update={"step": 1, "robust_kappa": 0.3, "kept": False, "lost": ["clean kappa"]})
    assert "Raise --steps" in _explain_small_gain([original, selected], 0.1)
    assert re.search(r"step 1 .*--clean-allowance from 0\.1", _explain_small_gain([original, rejected, selected], 0.1))
