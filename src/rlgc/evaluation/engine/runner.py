"""Admits up to one batch of images, and takes each through its clean prediction and every attack."""

from collections import defaultdict, deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np
import torch

from rlgc.attacks.base import Attack, CorruptionAttack, PerturbationAttack
from rlgc.data.dataset import Dataset, ImageRecord
from rlgc.detectors.batching import LARGE_IMAGE_PIXELS
from rlgc.detectors.detector import Detector, stack_images
from rlgc.errors import DetectorCrash
from rlgc.evaluation.engine.attack_run import AttackRun
from rlgc.evaluation.engine.attempt import Attempt, Subject
from rlgc.evaluation.engine.monitor_replay import MonitorReplay
from rlgc.evaluation.engine.rescoring import Rescorer, build_candidates
from rlgc.evaluation.engine.rows import build_failure_row
from rlgc.evaluation.engine.scheduler import Reply, Request, Scheduler, Task, wait_for_results
from rlgc.evaluation.engine.scoring import Scorer
from rlgc.evaluation.plan import AttackConfig
from rlgc.progress import Progress
from rlgc.storage.results import Result
from rlgc.storage.run_directory import RunDirectory

CONCURRENT_BATCHES = 3
"""Running tasks hold this many batches: one in preparation, one in the detector and one being saved."""
MAX_CPU_ATTACK_PIXELS = 2**18
"""On a CPU, an attack's own arithmetic is fastest on tensors that fit the cache. Several then share a call."""


@dataclass(frozen=True)
class EngineSettings:
    seed: int
    post_processing: bool
    monitors: bool
    rescoring: bool
    gallery_numbers: Mapping[str, int]


class Engine:
    """Only the calling thread queries the detector. Worker threads decode, corrupt, compute metrics and save."""

    def __init__(
        self, detector: Detector, configs: Sequence[AttackConfig], settings: EngineSettings, directory: RunDirectory
    ) -> None:
        self.detector = detector
        self.configs = configs
        self.settings = settings
        self.scheduler = Scheduler(detector)
        self.rescorer = Rescorer(detector, settings.rescoring)
        self.pool = ThreadPoolExecutor(torch.get_num_threads())
        self.scorer = Scorer(self.rescorer, directory, self.pool, settings.post_processing, settings.gallery_numbers)
        self._active_image_count = 0
        self._running_attempts: set[Attempt] = set()
        self._finished_budget = 0
        self._finished_rows: list[list[Result]] = []

    def run(self, data: Dataset, progress: Progress) -> Generator[list[list[Result]]]:
        """Yield the rows of each image as it finishes. No more than one batch of images is unfinished at a time."""
        waiting = deque(sorted(data.records, key=lambda record: (record.pixel_count, record.shape)))
        total_budget = sum(config.threat_model.budget for r in waiting for config in self._select_configs(r.forged))
        capacity = 1
        progress("Attacking", 0, total_budget)
        try:
            while waiting or self._active_image_count:
                if cohort := self._take_cohort(waiting):
                    self._active_image_count += len(cohort)
                    self.scheduler.start_task(self._predict_cohort(data, cohort))
                    is_large = cohort[0].pixel_count > LARGE_IMAGE_PIXELS
                    capacity = 1 if is_large else CONCURRENT_BATCHES * self.detector.get_batch_size(*cohort[0].shape)
                    continue
                self.scheduler.run_step(capacity)
                running_budget = sum(attempt.spent_budget for attempt in self._running_attempts)
                progress("Attacking", self._finished_budget + running_budget, total_budget)
                if self._finished_rows:
                    yield self._finished_rows
                    self._finished_rows = []
        finally:
            self.pool.shutdown(cancel_futures=True)

    def _select_configs(self, forged: bool) -> list[AttackConfig]:
        return [config for config in self.configs if forged or config.attack.attacks_authentic]

    def _take_cohort(self, waiting: deque[ImageRecord]) -> list[ImageRecord]:
        """Take images of one size for the free slots, once a quarter of the batch is free."""
        if not waiting:
            return []
        shape = waiting[0].shape
        batch_size = self.detector.get_batch_size(*shape)
        free_slots = batch_size - self._active_image_count
        cohort: list[ImageRecord] = []
        if free_slots >= min(batch_size / 4, len(waiting)):
            while waiting and waiting[0].shape == shape and len(cohort) < free_slots:
                cohort.append(waiting.popleft())
        return cohort

    def _predict_cohort(self, data: Dataset, records: list[ImageRecord]) -> Task[None]:
        criterion, device = self.detector.criterion, self.detector.device
        samples = yield from wait_for_results([self.pool.submit(data.read, record) for record in records])
        images = stack_images([sample.image for sample in samples], device)
        masks = torch.from_numpy(np.stack([sample.mask for sample in samples])).to(device)[:, None]
        reply: Reply = yield Request(images, "clean")
        candidates = build_candidates(criterion, images, reply.predictions, masks)
        subjects: list[Subject] = []
        unprepared_count = len(samples)

        def prepare_subject(row: int) -> Task[None]:
            nonlocal unprepared_count
            sample, digest = samples[row], records[row].image_digest
            configs = self._select_configs(sample.forged)
            try:
                if row in reply.errors:
                    raise DetectorCrash(reply.errors[row])
                subject = yield from self.scorer.score_clean(sample, digest, masks[row], candidates[row], configs)
                subjects.append(subject)
            except DetectorCrash as crash:
                self._finished_budget += sum(config.threat_model.budget for config in configs)
                self._finish_image([build_failure_row(sample, config, str(crash)) for config in configs or (None,)])
            unprepared_count -= 1
            if not unprepared_count:
                self._defer_attacks(subjects)

        for row in range(len(samples)):
            self.scheduler.start_task(prepare_subject(row))

    def _defer_attacks(self, subjects: list[Subject]) -> None:
        for subject in subjects:
            if not subject.rows:
                self.scheduler.start_task(self._finish_subject(subject))
        for config in self.configs:
            groups: dict[tuple[int, bool], list[Subject]] = defaultdict(list)
            for subject in subjects:
                if config in subject.rows:
                    groups[id(config.get_attack(subject.sample.name)), subject.sample.forged].append(subject)
            for group in groups.values():
                attack = config.get_attack(group[0].sample.name)
                for part in batched(group, self._get_attack_batch_size(attack, group), strict=False):
                    self.scheduler.defer_task(self._run_attack(attack, config, part))

    def _get_attack_batch_size(self, attack: Attack, subjects: list[Subject]) -> int:
        if isinstance(attack, PerturbationAttack) and attack.single_image:
            return 1
        if self.detector.device.type == "cpu":
            return max(1, MAX_CPU_ATTACK_PIXELS // subjects[0].sample.mask.size)
        return len(subjects)

    def _run_attack(self, attack: Attack, config: AttackConfig, subjects: Sequence[Subject]) -> Task[None]:
        attempts = [Attempt(subject, config, self.detector.criterion) for subject in subjects]
        self._running_attempts.update(attempts)
        if isinstance(attack, CorruptionAttack):
            yield from self._run_corruption(attack, attempts)
            return
        assert isinstance(attack, PerturbationAttack)
        unfinished = []
        for attempt in attempts:
            if attempt.is_finished:
                self._start_scoring(attempt)
                continue
            unfinished.append(attempt)
            if self.settings.monitors and attack.attacker == "black-box":
                image, budget = attempt.subject.sample.image, config.threat_model.budget
                attempt.monitor_replay = MonitorReplay(image, budget, self.settings.seed)
        if unfinished:
            yield from AttackRun(attack, unfinished, self.rescorer, self.settings.seed, self._start_scoring).run()

    def _run_corruption(self, attack: CorruptionAttack, attempts: list[Attempt]) -> Task[None]:
        """A corruption's result stands even where it helps the detector."""
        corrupt = partial(self.detector.apply_corruption, self.detector.adapt_corruption(attack.corruption))
        futures = [self.pool.submit(corrupt, attempt.subject.sample.image) for attempt in attempts]
        corrupted = yield from wait_for_results(futures)
        images = torch.from_numpy(np.stack(corrupted)).permute(0, 3, 1, 2)
        reply: Reply = yield Request(images, "attacks")
        masks = torch.stack([attempt.subject.mask for attempt in attempts])
        candidates = build_candidates(self.detector.criterion, images, reply.predictions, masks)
        for row, attempt in enumerate(attempts):
            attempt.best, attempt.error = candidates[row], reply.errors.get(row)
            self._start_scoring(attempt)

    def _start_scoring(self, attempt: Attempt) -> None:
        self.scheduler.start_task(self._finish_attempt(attempt))

    def _finish_attempt(self, attempt: Attempt) -> Task[None]:
        yield from self.scorer.score_attempt(attempt)
        self._running_attempts.remove(attempt)
        self._finished_budget += attempt.config.threat_model.budget
        if all(attempt.subject.rows.values()):
            yield from self._finish_subject(attempt.subject)

    def _finish_subject(self, subject: Subject) -> Task[None]:
        yield from self.scorer.save_subject(subject)
        self._finish_image(subject.finished_rows or [subject.clean_row])

    def _finish_image(self, rows: list[Result]) -> None:
        self._finished_rows.append(rows)
        self._active_image_count -= 1
