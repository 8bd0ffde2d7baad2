"""From predictions to saved results: rescoring, post-processing, metrics and files."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rlgc.data.corruptions import parse_corruption
from rlgc.data.sample import Sample
from rlgc.detectors.detector import stack_images
from rlgc.errors import DetectorCrash
from rlgc.evaluation import gallery
from rlgc.evaluation.engine.attempt import Attempt, Candidate, Subject
from rlgc.evaluation.engine.rescoring import Rescorer, predict_candidates
from rlgc.evaluation.engine.rows import build_attack_row, build_clean_row, build_failure_row
from rlgc.evaluation.engine.scheduler import Task, wait_for_results
from rlgc.evaluation.plan import AttackConfig
from rlgc.metrics import ConfusionCounts
from rlgc.spectrum import compute_spectrum
from rlgc.storage.image_statistics import CLEAN, ImageStatistics
from rlgc.storage.result_log import is_complete
from rlgc.storage.results import POST_PROCESSING, PostProcessedScores, Result
from rlgc.storage.run_directory import RunDirectory
from rlgc.threat_model import SUCCESS_OUTCOMES


@dataclass(frozen=True)
class Scorer:
    rescorer: Rescorer
    directory: RunDirectory
    pool: Executor
    post_processing: bool
    gallery_numbers: Mapping[str, int]
    """By name, the images that get visualizations."""

    def score_clean(
        self, sample: Sample, image_digest: str, mask: Tensor, clean: Candidate, configs: Sequence[AttackConfig]
    ) -> Task[Subject]:
        """Return the subject for `configs`. A crash of the detector is raised."""
        clean = yield from self.rescorer.rescore_clean(sample, mask, clean)
        post_processed = yield from self._post_process(sample, mask, clean)
        future = self.pool.submit(build_clean_row, sample, clean, self.rescorer.detector.criterion)
        ((clean_row, histograms),) = yield from wait_for_results([future])
        statistics = ImageStatistics({} if histograms is None else {CLEAN: histograms})
        return Subject(sample, image_digest, mask, clean, clean_row, post_processed, dict.fromkeys(configs), statistics)

    def score_attempt(self, attempt: Attempt) -> Task[None]:
        """Save the attempt's best image, and record its row in its subject."""
        subject, config = attempt.subject, attempt.config
        try:
            row = yield from self._build_row(attempt)
        except DetectorCrash as crash:
            row = build_failure_row(subject.sample, config, str(crash))
        subject.rows[config] = row
        if subject.sample.name in self.gallery_numbers:
            shown_rows = gallery.select_shown_rows(subject.finished_rows, self.directory.max_epsilon)
            if row in shown_rows:
                subject.gallery_candidates[config.threat_model.attacker] = row, attempt.best

    def save_subject(self, subject: Subject) -> Task[None]:
        """Save the files that need all of its attacks."""
        futures = [self.pool.submit(self._save_strip, subject, *pair) for pair in subject.gallery_candidates.values()]
        if subject.sample.forged and is_complete(subject.finished_rows or [subject.clean_row]):
            futures.append(self.pool.submit(self.directory.save_statistics, subject.sample.name, subject.statistics))
        if futures:
            yield from wait_for_results(futures)

    def _build_row(self, attempt: Attempt) -> Task[Result]:
        subject = attempt.subject
        if attempt.error:
            raise DetectorCrash(attempt.error)
        yield from self.rescorer.rescore_best(attempt)
        scores = {}
        if attempt.config.threat_model.attacker != "everyday":
            attacked_counts = yield from self._post_process(subject.sample, subject.mask, attempt.best)
            for suffix, attacked in attacked_counts.items():
                clean = subject.clean_after_post_processing[suffix]
                scores[suffix] = PostProcessedScores(clean.f1, attacked.f1, clean.kappa, attacked.kappa)
        (row,) = yield from wait_for_results([self.pool.submit(self._save_attempt, attempt, scores)])
        return row

    def _post_process(self, sample: Sample, mask: Tensor, candidate: Candidate) -> Task[dict[str, ConfusionCounts]]:
        """Return the confusion counts after each post-processing of `--survival`."""
        detector, counts = self.rescorer.detector, {}
        if self.post_processing and sample.forged:
            for suffix, name in POST_PROCESSING.items():
                corruption = parse_corruption(name)
                assert corruption
                pixels = detector.apply_corruption(detector.adapt_corruption(corruption), candidate.pixels)
                (image,) = stack_images([pixels], mask.device)
                (processed,) = yield from predict_candidates(detector.criterion, image, mask, "survival")
                counts[suffix] = processed.evaluation.counts
        return counts

    def _save_attempt(self, attempt: Attempt, post_processed: dict[str, PostProcessedScores]) -> Result:
        row, histograms = build_attack_row(attempt, post_processed)
        self.directory.save_image(row, attempt.best.pixels)
        if histograms is not None and row.epsilon in (None, self.directory.max_epsilon):
            statistics = attempt.subject.statistics
            statistics.histograms[row.attack] = histograms
            if row.epsilon and row.outcome in SUCCESS_OUTCOMES and row.mse:
                power, chroma_fraction = compute_spectrum(attempt.subject.sample.image, attempt.best.pixels)
                statistics.spectra[row.attack] = power.astype(np.float16)
                statistics.chroma_fractions[row.attack] = np.array(chroma_fraction)
        return row

    def _save_strip(self, subject: Subject, row: Result, best: Candidate) -> None:
        strip = gallery.render_strip(subject.sample, subject.clean.prediction.map, best.pixels, best.prediction.map)
        self.directory.save_visualization(gallery.get_file_name(self.gallery_numbers[row.image], row), strip)
