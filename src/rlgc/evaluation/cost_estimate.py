"""The detector calls, time and disk space that an audit will need. Attacks stop early, so these are ranges."""

import math
from dataclasses import astuple, dataclass, field
from operator import add

import torch

from rlgc.attacks.base import Attack, CorruptionAttack, GradientAttack
from rlgc.attacks.rlgc import RLGC, FloodingRLGC
from rlgc.attacks.surrogate_search import REFIT_STEPS, STEPS_PER_QUERY
from rlgc.data.corruptions import Resize
from rlgc.data.dataset import Dataset, ImageRecord
from rlgc.detectors.checks.runner import DEFAULT_CHECK_SETTINGS, Checks
from rlgc.detectors.checks.samples import select_crop
from rlgc.detectors.detector import Detector
from rlgc.detectors.tuning import measure_seconds_per_image
from rlgc.evaluation import gallery
from rlgc.evaluation.plan import AuditRequest, Plan
from rlgc.learning.environment import QUERY_PIXELS
from rlgc.progress import format_duration
from rlgc.storage.results import POST_PROCESSING
from rlgc.storage.summary import Settings

MIN_EARLY_STOP_QUERIES = 1400
MAX_TIMED_SIZE = 512
MAX_TIMED_IMAGES = 32
LONG_AUDIT_SECONDS = 3600
# rlgc's own work on one CPU core, in seconds for each megapixel.
SAVING_SECONDS, QUERY_SECONDS, GRADIENT_STEP_SECONDS, LEARNING_SECONDS = 0.12, 0.06, 0.03, 0.3
SURROGATE_PASS_SECONDS = 2.0
"""For a forward and backward pass through a typical backbone of the bank."""
SURROGATE_TRAINING_PASSES, SURROGATE_QUERY_PASSES = 2, REFIT_STEPS + 2 * STEPS_PER_QUERY
ACCELERATOR_SPEEDUP = 20
# Upper bounds: PNG hardly compresses a perturbed photo, and every file fills a whole block.
PNG_BYTES_PER_PIXEL, BYTES_PER_RESULT, BYTES_PER_TRAINING, REPORT_BYTES = 3.05, 10_000, 3_000_000, 3_000_000
SURROGATE_BYTES = 360_000_000
"""The largest backbone of the bank, and its checkpoint with the optimizer's state."""


@dataclass(frozen=True)
class Work:
    """`calls` counts images, including those for training and those with gradients."""

    calls: int = 0
    training_calls: int = 0
    gradients: int = 0
    seconds: float = 0.0

    def __add__(self, other: Work) -> Work:
        return Work(*map(add, astuple(self), astuple(other), strict=True))


def _format_range(minimum: str, maximum: str) -> str:
    return maximum if minimum == maximum else f"{minimum} to {maximum}"


@dataclass(frozen=True)
class Forecast:
    """The cost estimate for what remains after the checks. `least` assumes that every attack succeeds at once."""

    least: Work
    most: Work
    seconds_per_call: float
    disk_bytes: int
    settings: Settings = field(repr=False)
    data_digest: str = field(repr=False)
    checks: Checks = field(repr=False)

    def __str__(self) -> str:
        least, most = self.least, self.most
        details = [f"up to {most.training_calls:,} for training"] if most.training_calls else []
        details += [f"up to {most.gradients:,} with gradients"] if most.gradients else []
        calls = f"{_format_range(f'{least.calls:,}', f'{most.calls:,}')} detector calls"
        calls += f" ({', '.join(details)})" if details else ""
        duration = _format_range(format_duration(least.seconds), format_duration(most.seconds))
        text = (
            f"This audit needs {calls}: about {duration} at {self.seconds_per_call:.2g} s an image, "
            f"and up to {max(1, round(self.disk_bytes / 1e6)):,} MB of disk."
        )
        if least.calls < most.calls:
            text += " The sooner the attacks succeed, the shorter it is."
        if most.training_calls and self.settings.surrogate_queries:
            text += " The upper bounds include a surrogate model, which may download pretrained backbones."
        if most.seconds > LONG_AUDIT_SECONDS and 2 * most.training_calls > most.calls:
            text += " For a quicker and weaker audit, limit --train-queries."
        return text


class CostEstimator:
    def __init__(self, request: AuditRequest, plan: Plan, detector: Detector, checks: Checks, pending: Dataset) -> None:
        self.request = request
        self.plan = plan
        self.detector = detector
        self.checks = checks
        self.pending = pending
        self.speedup = 1 if detector.device.type == "cpu" else ACCELERATOR_SPEEDUP
        crop_size = detector.capabilities.crop
        timed_size = MAX_TIMED_SIZE if crop_size else None
        has_gradients = any(attack.attacker == "white-box" for attack in plan.attacks)
        self.query_seconds = self._time_pixel(timed_size, len(pending))
        self.gradient_seconds = self._time_pixel(timed_size, len(pending), gradients=True) if has_gradients else 0
        trains_on_crops = crop_size and any(plan.train_queries.values())
        self.training_seconds = self._time_pixel(crop_size, MAX_TIMED_IMAGES) if trains_on_crops else self.query_seconds

    def _time_pixel(self, crop_size: int | None, image_count: int, gradients: bool = False) -> float:
        """Return the detector's seconds for each pixel, in batches of at most `image_count` images or crops."""
        sample = self.checks.samples[0].sample
        image = sample.image[select_crop(sample, crop_size)] if crop_size else sample.image
        height, width = image.shape[:2]
        batch_size = min(self.detector.get_batch_size(height, width, gradients=gradients), MAX_TIMED_IMAGES)
        seconds = measure_seconds_per_image(self.detector, image, max(1, min(batch_size, image_count)), gradients)
        if math.isinf(seconds):  # The engine will fall back to smaller batches.
            seconds = measure_seconds_per_image(self.detector, image, 1, gradients)
        return seconds / self.detector.count_query_pixels(height, width)

    def _select_records(self, attack: Attack) -> list[ImageRecord]:
        return [record for record in self.pending.records if record.forged or attack.attacks_authentic]

    def _estimate_calls(self, records: list[ImageRecord], queries: int, gradients: int, own_seconds: float) -> Work:
        """The arguments count for each image, and `own_seconds` for each megapixel."""
        query_pixels = sum(self.detector.count_query_pixels(*record.shape) for record in records)
        seconds = query_pixels * (queries * self.query_seconds + gradients * self.gradient_seconds)
        seconds += own_seconds * sum(record.pixel_count for record in records) / 1e6
        return Work((queries + gradients) * len(records), 0, gradients * len(records), seconds)

    def _estimate_attack(self, attack: Attack, step_count: int, rescoring_count: int) -> Work:
        extra_queries = rescoring_count
        if self.request.post_processing and attack.attacker != "everyday":
            extra_queries += len(POST_PROCESSING)
        records, saving_seconds = self._select_records(attack), SAVING_SECONDS / torch.get_num_threads()
        if isinstance(attack, GradientAttack):
            gradients = step_count * (attack.draws if self.detector.io_config.random else 1)
            own_seconds = saving_seconds + step_count * GRADIENT_STEP_SECONDS / self.speedup
            return self._estimate_calls(records, 1 + extra_queries, gradients, own_seconds)
        own_seconds = saving_seconds + step_count * QUERY_SECONDS / self.speedup
        return self._estimate_calls(records, step_count + extra_queries, 0, own_seconds)

    def _estimate_training(self, queries: int) -> Work:
        pixels = queries * QUERY_PIXELS
        calls = pixels // self.detector.count_crop_pixels(self.request.data, self.detector.capabilities.crop)
        return Work(calls, calls, 0, pixels * (self.training_seconds + LEARNING_SECONDS / self.speedup / 1e6))

    def _estimate_surrogate(self, attack: Attack, step_count: int) -> Work:
        """Return the time in the surrogate model itself, if every image reaches it after two queries."""
        if not (train_queries := self.plan.surrogate_queries.get(attack.name)):
            return Work()
        pixels = sum(record.pixel_count for record in self._select_records(attack))
        pixels *= max(0, step_count - 2) * SURROGATE_QUERY_PASSES
        if len(self.pending) == len(self.request.data):
            pixels += train_queries * QUERY_PIXELS * SURROGATE_TRAINING_PASSES
        speedup = math.sqrt(torch.get_num_threads()) if self.request.device.type == "cpu" else ACCELERATOR_SPEEDUP
        return Work(seconds=SURROGATE_PASS_SECONDS * pixels / 1e6 / speedup)

    def _get_training_range(self, attack: Attack) -> tuple[int, int]:
        """Return the minimum and maximum training queries. Training is over once any image is finished."""
        budget = self.plan.train_queries.get(attack.name, 0) if len(self.pending) == len(self.request.data) else 0
        if isinstance(attack, FloodingRLGC):
            return 0, budget
        stops_early = isinstance(attack, RLGC) and self.request.train_queries is None
        policy_budget = max(0, budget - self.plan.surrogate_queries.get(attack.name, 0))
        return min(budget, MIN_EARLY_STOP_QUERIES) if stops_early else policy_budget, budget

    def _estimate_disk_bytes(self, attack: Attack) -> float:
        scale = 1.0
        if isinstance(attack, CorruptionAttack) and isinstance(attack.corruption, Resize):
            scale = max(1, attack.corruption.level / 100) ** 2
        records = self._select_records(attack)
        image_bytes = sum(scale * PNG_BYTES_PER_PIXEL * record.pixel_count + BYTES_PER_RESULT for record in records)
        surrogate_bytes = SURROGATE_BYTES if attack.name in self.plan.surrogate_queries else 0
        return image_bytes + (surrogate_bytes + 2 * BYTES_PER_TRAINING if self._get_training_range(attack)[1] else 0)

    def build_forecast(self, settings: Settings) -> Forecast:
        rescoring_count = DEFAULT_CHECK_SETTINGS.random_draws if self.detector.io_config.random else 1
        clean_queries = 1 + self.request.post_processing * len(POST_PROCESSING)
        least = self._estimate_calls(self.pending.records, clean_queries, 0, 0)
        most = self._estimate_calls(self.pending.records, clean_queries + rescoring_count, 0, 0)
        strip_count = min(len(self.pending), gallery.IMAGE_COUNT) * len(
            {attack.attacker for attack in self.plan.attacks}
        )
        disk_bytes = REPORT_BYTES + strip_count * 5 * gallery.PANEL_SIZE**2 * PNG_BYTES_PER_PIXEL
        for attack in self.plan.attacks:
            min_training, max_training = self._get_training_range(attack)
            for threat_model in self.request.list_threat_models(attack):
                step_count = threat_model.budget - (attack.attacker == "black-box")
                least += self._estimate_attack(attack, step_count if threat_model.full_budget else 1, 0)
                least += self._estimate_training(min_training)
                most += self._estimate_attack(attack, step_count, rescoring_count)
                most += self._estimate_training(max_training) + self._estimate_surrogate(attack, step_count)
                disk_bytes += self._estimate_disk_bytes(attack)
        image_pixels = self.detector.count_query_pixels(*self.checks.samples[0].sample.mask.shape)
        seconds_per_call = self.query_seconds * image_pixels
        return Forecast(
            least, most, seconds_per_call, round(disk_bytes), settings, self.request.data.digest, self.checks
        )
