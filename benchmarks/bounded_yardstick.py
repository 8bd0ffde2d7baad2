"""The yardstick `bounded` under `pgd`, and in the worst case of its bounds."""

import numpy as np
import torch
from common import load_bench, load_detector, load_or_compute, print_table, run_audit
from torch import Tensor

from rlgc.attacks.base import AttackBatch
from rlgc.attacks.pgd import PGD
from rlgc.data.sample import Sample
from rlgc.detectors.models.bounded import BoundedNet
from rlgc.detectors.models.texture import pad_to_stride, upsample_logits
from rlgc.detectors.prediction import Predictions
from rlgc.metrics import ConfusionCounts
from rlgc.tensors import images_to_tensor, maps_to_tensor

EPSILON, PGD_STEPS = 4, 80


def attack_worst_case(network: BoundedNet, sample: Sample) -> float:
    """Return the kappa after `pgd` on the bounds, if the sensitive branch is wrong on every pixel."""
    images, masks = images_to_tensor(sample.image[None]), maps_to_tensor(sample.mask[None]) > 0

    def predict_worst_case(pixel_values: Tensor) -> Predictions:
        lower, upper = upsample_logits(network.bounds(pad_to_stride(pixel_values)), pixel_values).split(1, 1)
        return Predictions(torch.where(masks, lower, upper).sigmoid(), None)

    with torch.no_grad():
        clean = predict_worst_case(images)
        adversarial = PGD().generate(predict_worst_case, AttackBatch(images, masks, EPSILON, PGD_STEPS, clean=clean))
        maps = torch.cat([clean.maps, predict_worst_case(adversarial).maps])[:, 0].numpy()
    return max(0, min(ConfusionCounts.from_map(values, sample.mask).kappa for values in maps))


def compute_worst_case_kappas() -> list[float]:
    network = load_detector("bounded", device="cpu").network
    assert isinstance(network, BoundedNet)
    return [attack_worst_case(network, sample) for sample in load_bench()]


def main() -> None:
    summary = run_audit("bounded-pgd", "bounded", attacks="pgd")
    worst_case = np.mean(load_or_compute("bounded-worst-case", compute_worst_case_kappas))
    kappas = (summary.clean.kappa.value, summary.attacks["pgd"].all.kappa.value, worst_case)
    print_table("bounded", ["Clean kappa", "pgd", "Worst case"], [[f"{kappa:.3f}" for kappa in kappas]])
