"""An audit from start to end: check, plan, estimate, claim the directory, train, attack and summarize."""

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from rlgc import distributed
from rlgc.data.dataset import Dataset
from rlgc.detectors.checks.runner import DEFAULT_CHECK_SETTINGS, require_deterministic, run_checks_with_preprocessing
from rlgc.detectors.fingerprint import compute_output_fingerprint
from rlgc.detectors.tuning import tune_batch_size
from rlgc.errors import DetectorCrash, DetectorError
from rlgc.evaluation import gallery
from rlgc.evaluation.aggregation.aggregator import Aggregator
from rlgc.evaluation.aggregation.diagnosis import compute_diagnosis
from rlgc.evaluation.aggregation.grouping import create_inpainter_key, get_subdirectory
from rlgc.evaluation.attack_training import AttackTrainer
from rlgc.evaluation.cost_estimate import CostEstimator, Forecast
from rlgc.evaluation.engine.runner import Engine, EngineSettings
from rlgc.evaluation.fingerprint import SETTINGS_FREE_ON_RESUME, build_settings, compute_digests
from rlgc.evaluation.plan import AttackConfig, AuditRequest, build_plan
from rlgc.evaluation.training_data import select_training_folds
from rlgc.evaluation.verdict.summary import build_summary
from rlgc.evaluation.verdict.validity import ValidityChecker, ValidityThresholds
from rlgc.files import lock_output
from rlgc.learning.loop import DIGEST_LENGTH
from rlgc.progress import Progress, logger
from rlgc.storage.base import Fingerprint, Parameters
from rlgc.storage.headers import AttackTraining
from rlgc.storage.result_log import ResultLog, is_complete
from rlgc.storage.results import AuditResults, Result
from rlgc.storage.run_directory import RunDirectory
from rlgc.storage.summary import CheckResults, Findings, Settings


class Audit:
    """Creating it checks the detector and plans the attacks. Nothing is written before `run`."""

    def __init__(self, request: AuditRequest, path: Path, progress: Progress) -> None:
        self.request = request
        self.progress = progress
        self.directory = RunDirectory(path, request.epsilons)
        self.directory.require_usable()
        self.gallery_numbers = gallery.number_images(request.data)
        self._earlier_check_calls = request.detector.calls["checks"]
        progress("Checking the detector", 0, 1)
        self.detector, self.checks = run_checks_with_preprocessing(
            request.preprocessing, request.detector, request.data
        )
        self.plan = build_plan(request, self.checks)
        image = self.checks.samples[0].sample.image
        if len(request.data) > 1 or any(self.plan.train_queries.values()):
            tune_batch_size(self.detector, image)
        self.batch_size = self.detector.get_batch_size(image.shape[0], image.shape[1])
        progress("Checking the detector", 1, 1)

    def estimate_cost(self) -> Forecast:
        estimator = CostEstimator(self.request, self.plan, self.detector, self.checks, self._select_pending())
        return estimator.build_forecast(build_settings(self.request, self.plan, None, self.batch_size))

    def run(self) -> AuditResults:
        request, plan, detector, directory = self.request, self.plan, self.detector, self.directory
        needs_training = any(plan.train_queries.values())
        folds = select_training_folds(request.train_data, request.data, detector) if needs_training else []
        train_data = folds[0].data if folds else None
        settings = build_settings(request, plan, train_data, self.batch_size)
        digests = compute_digests(request, plan, train_data)
        fingerprint = Fingerprint(
            settings=settings.model_dump(mode="json", exclude=SETTINGS_FREE_ON_RESUME) | digests,
            behaviour=compute_output_fingerprint(detector, self.checks.samples),
        )

        directory.path.mkdir(parents=True, exist_ok=True)
        with distributed.enter_on_main_process(lock_output(directory.path)):
            distributed.run_on_main_process(lambda: directory.claim(fingerprint, detector.io_config.random))
            pending = self._select_pending()
            if reused_count := len(request.data) - len(pending):
                logger.warning(
                    f"Reusing the results in {directory.path} for {reused_count} of {len(request.data)} images."
                )
            trainer = AttackTrainer(request, detector, folds, directory.policy_directory, self.progress)
            configs = trainer.build_attack_configs(plan)
            self._attack_images(pending.select_records(distributed.select_shard(pending.records)), configs)
            results = self._summarize_results(settings, digests, configs, trainer.trainings, reused_count)
            distributed.run_on_main_process(
                lambda: directory.save_results(results.results, results.untouched, results.record)
            )
        return results

    def _is_finished(self, rows: Sequence[Result]) -> bool:
        """Return whether one image's `rows` are complete, and none of their files has been deleted."""
        entries = gallery.build_entries(rows, self.gallery_numbers, self.directory.max_epsilon)
        paths = [self.directory.get_image_path(row) for row in rows if row.attacker]
        paths += [self.directory.path / entry.picture for entry in entries]
        if rows[0].mask_area:
            paths.append(self.directory.get_statistics_path(rows[0].image))
        return is_complete(rows) and all(path.is_file() for path in paths)

    def _select_pending(self) -> Dataset:
        def find_finished_names() -> set[str]:
            rows_by_image, _ = ResultLog(self.directory.state_directory).read_results()
            return {name for name, rows in rows_by_image.items() if self._is_finished(rows)}

        data, finished_names = self.request.data, distributed.run_on_main_process(find_finished_names)
        return data.select_records(record for record in data.records if record.name not in finished_names)

    def _attack_images(self, data: Dataset, configs: Sequence[AttackConfig]) -> None:
        request, detector, log = self.request, self.detector, ResultLog(self.directory.state_directory)
        has_verdict, check_sample = self.checks.detects_any, self.checks.samples[0]
        settings = EngineSettings(
            request.seed, request.post_processing, request.monitors, has_verdict, self.gallery_numbers
        )
        logged_calls = detector.calls.copy()
        finished_count = verified_count = 0
        try:
            with closing(Engine(detector, configs, settings, self.directory).run(data, self.progress)) as engine:
                for finished_images in engine:
                    new_calls, logged_calls = detector.calls - logged_calls, detector.calls.copy()
                    del new_calls["checks"], new_calls["training"]
                    log.append_entry([row for rows in finished_images for row in rows], new_calls)
                    finished_count += len(finished_images)
                    is_due = finished_count >= min(verified_count + DEFAULT_CHECK_SETTINGS.images_between, len(data))
                    if has_verdict and is_due:
                        sample = check_sample.sample
                        require_deterministic(detector, sample.name, sample.image, check_sample.prediction)
                        log.mark_verified()
                        verified_count = finished_count
        except DetectorError as error:
            if not isinstance(error, DetectorCrash):
                log.discard_unverified()
            raise

    def _count_images_seen_in_training(self) -> int:
        trainings = [policy.training for policy in self.request.policies if policy.training]
        seen = {digest for training in trainings for digest in training.trained_on}
        records = self.request.data.records
        return sum(
            record.image_digest[:DIGEST_LENGTH] in seen or record.photo[:DIGEST_LENGTH] in seen for record in records
        )

    def _summarize_results(
        self,
        settings: Settings,
        digests: Parameters,
        configs: Sequence[AttackConfig],
        trainings: Mapping[str, AttackTraining],
        reused_count: int,
    ) -> AuditResults:
        data, checks = self.request.data, self.checks
        # Gathering also waits until every rank has finished its shard.
        check_calls = sum(distributed.gather_objects(self.detector.calls["checks"] - self._earlier_check_calls))
        rows_by_image, attack_calls = ResultLog(self.directory.state_directory).read_results()
        training_calls = sum(training.cost.images for training in trainings.values())
        calls = Counter(gradients=0, checks=check_calls, training=training_calls)
        calls.update(attack_calls)
        forged_rows = [row for record in data.records if record.forged for row in rows_by_image[record.name]]
        authentic_rows = [row for record in data.records if not record.forged for row in rows_by_image[record.name]]
        aggregator = Aggregator(forged_rows, authentic_rows, configs, self.detector.criterion, settings.monitors)
        library_versions = {name: version(name) for name in ("rlgc", "torch", "numpy")}
        findings = Findings(
            settings=settings,
            digests=digests,
            versions={"python": platform.python_version()} | library_versions,
            checks=CheckResults(**dict(checks.capabilities), hints=checks.hints, remarks=checks.remarks),
            training=dict(trainings),
            seen_in_training=self._count_images_seen_in_training(),
            left_out=list(data.left_out),
            reused=reused_count,
            detector_calls={**calls, "total": calls.total()},
            failures=len({row.image for row in (*forged_rows, *authentic_rows) if row.outcome == "failed"}),
            clean=aggregator.compute_clean_scores(),
            untouched=aggregator.compute_authentic_scores(),
            attackers=aggregator.compute_attacker_scores(),
            subfolders=aggregator.compute_subsets(get_subdirectory, settings.epsilon),
            inpainters=aggregator.compute_subsets(create_inpainter_key(forged_rows), settings.epsilon),
            mask_sizes=aggregator.compute_mask_size_subsets(settings.epsilon),
            diagnosis=compute_diagnosis(forged_rows, self.directory.read_statistics, settings),
            gallery=gallery.build_entries(forged_rows, self.gallery_numbers, settings.epsilon),
        )
        summary = build_summary(findings, ValidityChecker(findings, self.plan.attacks, ValidityThresholds()))
        return AuditResults(summary, self.directory.path, forged_rows, authentic_rows)
