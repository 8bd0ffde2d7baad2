"""Evaluates a detector on validation images during hardening, and compares the result with the original's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, cycle, groupby
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rlgc.attacks.base import AttackBatch
from rlgc.data.corruptions import Blur, GaussianNoise, Jpeg, Resize
from rlgc.data.dataset import Dataset
from rlgc.data.sample import Sample
from rlgc.detectors.checks.samples import select_crop
from rlgc.detectors.detector import Detector
from rlgc.detectors.gradients import Logits
from rlgc.devices import seed_global_generators
from rlgc.storage.headers import HardeningLogRow
from rlgc.tensors import images_to_tensor, maps_to_tensor, tensor_to_images
from rlgc.threat_model import Evaluation
from rlgc.training.hardening_config import Hardening
from rlgc.training.training_attack import TrainingAttack

CORRUPTIONS = (Jpeg(90), Resize(75, restore_size=True), Blur(3), GaussianNoise(23), Jpeg(50), GaussianNoise(3))
"""Each validation forgery gets one of these, in turn."""
MAX_CROP_SIZE = 512


def _compute_log_dice_loss(masks: Tensor, logits: Logits) -> Tensor:
    """Return each image's negative log Dice, up to a constant. Arctangent saturates more slowly than a sigmoid."""
    soft_positives = 0.5 + logits.maps.atan() / torch.pi
    intersections = (soft_positives * masks).sum((1, 2, 3))
    totals = (soft_positives + masks).sum((1, 2, 3))
    return totals.log() - intersections.log()


def _compute_score_loss(masks: Tensor, logits: Logits) -> Tensor:
    assert logits.scores is not None
    return -logits.scores


def _compute_balanced_accuracy(forged: list[Evaluation], authentic: list[Evaluation]) -> float:
    accuracies = [fmean(evaluation.predicted_positive for evaluation in forged)]
    if authentic:
        accuracies.append(fmean(not evaluation.predicted_positive for evaluation in authentic))
    return fmean(accuracies)


def _list_kappas(evaluations: list[Evaluation]) -> list[float]:
    """As in an audit, a negative kappa counts as 0."""
    return [max(evaluation.kappa, 0) for evaluation in evaluations]


class Validator:
    """Measures the current weights of `detector` on `data`. With `uses_crops`, on one crop of each large image."""

    def __init__(self, detector: Detector, data: Dataset, config: Hardening, uses_crops: bool) -> None:
        self.detector = detector
        self.data = data
        self.config = config
        self.uses_crops = uses_crops

    @seed_global_generators(0)
    def compute_clean_kappas(self) -> list[float]:
        return _list_kappas(self._evaluate_samples(self._read_samples(self.data.select_forgeries())))

    @seed_global_generators(0)
    def compute_robust_kappas(self, image_count: int) -> list[float]:
        """Return, for `image_count` forgeries, the lower of the kappas before and after a few gradient steps."""
        forgeries = self.data.select_forgeries().select_evenly(image_count)
        clean = self._evaluate_samples(self._read_samples(forgeries))
        attacked = self._evaluate_samples(self._attack_samples(self._read_samples(forgeries), _compute_log_dice_loss))
        return list(map(min, _list_kappas(clean), _list_kappas(attacked), strict=True))

    @seed_global_generators(0)
    def compute_robust_detections(self) -> list[bool]:
        """Return whether each forgery's image-level score is positive after a few gradient steps against it."""
        attacked = self._attack_samples(self._read_samples(self.data.select_forgeries()), _compute_score_loss)
        return [evaluation.predicted_positive for evaluation in self._evaluate_samples(attacked)]

    @seed_global_generators(0)
    def compute_metrics(self) -> tuple[HardeningLogRow, list[float]]:
        """Return a log row, whose training fields the caller fills in, and the clean kappa of each forgery."""
        clean = self._evaluate_samples(self._read_samples(self.data))
        corrupted = self._evaluate_samples(
            replace(sample, image=corruption(sample.image))
            for sample, corruption in zip(self._read_samples(self.data.select_forgeries()), cycle(CORRUPTIONS))
        )
        forged = [evaluation for evaluation in clean if evaluation.counts.actual_positives]
        authentic = [evaluation for evaluation in clean if not evaluation.counts.actual_positives]
        row = HardeningLogRow(
            step=0,
            clean_weight=0,
            kept=False,
            f1=fmean(evaluation.counts.f1 for evaluation in forged),
            kappa=fmean(_list_kappas(forged)),
            false_alarm_area=fmean(evaluation.counts.false_positive_rate for evaluation in clean),
            everyday_kappa=fmean(_list_kappas(corrupted)),
            robust_kappa=fmean(self.compute_robust_kappas(self.config.guard.attacked_images)),
            score_accuracy=_compute_balanced_accuracy(forged, authentic) if self.detector.capabilities.score else None,
        )
        return row, _list_kappas(forged)

    def _read_samples(self, data: Dataset) -> Iterator[Sample]:
        for sample in data:
            if self.uses_crops:
                box = select_crop(sample, MAX_CROP_SIZE) if sample.forged else np.s_[:MAX_CROP_SIZE, :MAX_CROP_SIZE]
                sample = replace(sample, image=sample.image[box].copy(), mask=sample.mask[box].copy())
            yield sample

    def _iterate_batches(self, samples: Iterable[Sample], *, gradients: bool) -> Iterator[tuple[Sample, ...]]:
        """Batch consecutive samples of one size, so that only one batch is in memory at a time."""
        for (height, width), group in groupby(samples, key=lambda sample: sample.mask.shape):
            yield from batched(group, self.detector.get_batch_size(height, width, gradients=gradients))  # noqa: B911

    def _evaluate_samples(self, samples: Iterable[Sample]) -> list[Evaluation]:
        evaluations = []
        for batch in self._iterate_batches(samples, gradients=False):
            images = images_to_tensor(np.stack([sample.image for sample in batch]), self.detector.device)
            predictions = self.detector.forward(images, "hardening").to_list()
            for sample, prediction in zip(batch, predictions, strict=True):
                evaluations.append(self.detector.criterion.evaluate(prediction.map, prediction.score, sample.mask))
        return evaluations

    def _attack_samples(self, samples: Iterable[Sample], loss: Callable[[Tensor, Logits], Tensor]) -> Iterator[Sample]:
        forward = partial(self.detector.forward, purpose="hardening")
        for batch in self._iterate_batches(samples, gradients=True):
            images = images_to_tensor(np.stack([sample.image for sample in batch]), self.detector.device)
            masks = maps_to_tensor(np.stack([sample.mask for sample in batch]), self.detector.device)
            attack = TrainingAttack(objective=partial(loss, masks))
            attack_batch = AttackBatch(images, masks > 0, self.config.epsilon, self.config.guard.attack_steps)
            for sample, image in zip(batch, tensor_to_images(attack.generate(forward, attack_batch)), strict=True):
                yield replace(sample, image=image)


def describe_validation(row: HardeningLogRow) -> str:
    interpolation = "" if row.blend == 1 else f", with {row.blend:.0%} of the weight update"
    regressions = f" Beyond the tolerance: {', '.join(row.lost)}." if row.lost else ""
    return (
        f"Validation at step {row.step}{interpolation}: clean kappa {row.kappa:.3f}, robust kappa "
        f"{row.robust_kappa:.3f}, false positive rate {row.false_alarm_area:.1%}.{regressions}"
    )


def find_regressions(original: HardeningLogRow, current: HardeningLogRow, config: Hardening) -> list[str]:
    """Return the names of the metrics in which `current` is worse than `original` by more than the tolerance."""
    metrics = {
        "clean kappa": (original.kappa, max(0, (current.kappa or 0) - current.kappa_margin)),
        "kappa under corruptions": (original.everyday_kappa, current.everyday_kappa),
        "score accuracy": (original.score_accuracy, current.score_accuracy),
    }
    regressions = [
        name for name, (before, after) in metrics.items() if (before or 0) - (after or 0) > config.clean_allowance
    ]
    if current.false_alarm_area > original.false_alarm_area + config.get_false_positive_allowance():
        regressions.append("false positive rate")
    return regressions
