"""Checks `reference-hardened` for gradient masking, with longer, different and adaptive attacks."""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from common import get_run_directory, load_bench, load_detector, print_table, run_audit
from torch import Tensor
from verdicts import get_standard_label, run_standard_audit

import rlgc
from rlgc.attacks.base import AttackBatch
from rlgc.data.sample import Sample
from rlgc.detectors.detector import Detector
from rlgc.detectors.gradients import Logits
from rlgc.detectors.models.cascade import Cascade
from rlgc.detectors.models.texture import STRIDE, compute_max_region_logit
from rlgc.detectors.prediction import Predictions
from rlgc.devices import seed_torch
from rlgc.tensors import images_to_tensor, maps_to_tensor, tensor_to_images
from rlgc.training.training_attack import TrainingAttack

DETECTOR = "reference-hardened"
WHITE_BOX_ATTACKS = ("pgd", "pgd-hide")
BLACK_BOX_ATTACKS = ("rlgc", "rlgc-flood", "noise", "stripes")
EPSILON = 4
PGD_STEPS, LONG_PGD_STEPS = 80, 400
BRANCH_ATTACK_STEPS = 30
BRANCH_TEMPERATURE = 16
"""The attack loop takes probabilities. Logits that are divided by this do not saturate the sigmoid."""


def read_min_kappas(label: str, attacks: Sequence[str]) -> np.ndarray:
    """Return each bench image's minimum kappa over `attacks` in the run `label`, with a negative value as 0."""
    min_kappas: dict[str, float] = {}
    for result in rlgc.load_run(get_run_directory(label)).results:
        if result.attack in attacks:
            assert result.kappa is not None
            min_kappas[result.image] = min(result.kappa, min_kappas.get(result.image, 1))
    return np.clip([min_kappas[record.name] for record in load_bench().records], 0, None)


def attack_both_branches(detector: Detector, sample: Sample) -> float:
    """Return the kappa after an adaptive attack that evades the robust and the sensitive branch at once."""
    network = detector.network
    assert isinstance(network, Cascade)
    images, masks = images_to_tensor(sample.image[None]), maps_to_tensor(sample.mask[None])
    pooled_masks = F.avg_pool2d(masks, STRIDE)

    def predict_branches(pixel_values: Tensor) -> Predictions:
        """The map is the sensitive branch's. The score is the robust branch's margin over its detection threshold."""
        margins = compute_max_region_logit(network.steady(pixel_values)).flatten() - network.DETECTION_LOGIT
        maps = (network.keen(pixel_values) / BRANCH_TEMPERATURE).sigmoid()
        return Predictions(maps, (margins / BRANCH_TEMPERATURE).sigmoid())

    def compute_objective(logits: Logits) -> Tensor:
        assert logits.scores is not None
        robust_loss = (BRANCH_TEMPERATURE * logits.scores + 0.5).relu()
        pixel_losses = F.softplus(BRANCH_TEMPERATURE * logits.maps + 1)
        sensitive_loss = (pixel_losses * pooled_masks).sum() / pooled_masks.sum()
        return -robust_loss - 0.2 * sensitive_loss

    batch = AttackBatch(images, masks > 0, epsilon=EPSILON, budget=BRANCH_ATTACK_STEPS)
    (adversarial,) = tensor_to_images(TrainingAttack(objective=compute_objective).generate(predict_branches, batch))
    return detector.criterion.evaluate(detector(adversarial), None, sample.mask).kappa


def compute_audit_kappas(attack: str, steps: int) -> np.ndarray:
    label = f"hardened-{attack}-{steps}"
    run_audit(label, DETECTOR, attacks=attack, steps=steps)
    return read_min_kappas(label, [attack])


def main() -> None:
    run_standard_audit(DETECTOR)
    white_box = read_min_kappas(get_standard_label(DETECTOR), WHITE_BOX_ATTACKS)
    black_box = read_min_kappas(get_standard_label(DETECTOR), BLACK_BOX_ATTACKS)
    kappas_by_attack = {
        "The black-box attacks": black_box,
        "pgd and pgd-hide": white_box,
        "apgd": compute_audit_kappas("apgd", PGD_STEPS),
        f"pgd with {LONG_PGD_STEPS} steps": compute_audit_kappas("pgd", LONG_PGD_STEPS),
    }
    detector = load_detector(DETECTOR, device="cpu")
    with seed_torch(0):
        adaptive = [attack_both_branches(detector, sample) for sample in load_bench()]
    kappas_by_attack["The adaptive attack on both branches"] = np.array(adaptive)
    kappas_by_attack["The per-image minimum of these"] = np.min(list(kappas_by_attack.values()), axis=0)

    rows = ([attack, f"{kappas.mean():.3f}"] for attack, kappas in kappas_by_attack.items())
    print_table(DETECTOR, ["Attack", "Robust kappa"], rows)
    image_count = (black_box < white_box - 0.02).sum()
    print(f"\nThe black-box kappa is more than 0.02 below the white-box kappa on {image_count} images.")
