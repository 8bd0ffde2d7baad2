"""The trainer that both learners share: rounds of episodes, each followed by a validation."""

import copy
import math
import statistics
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from rlgc import distributed
from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.files import require_replaceable
from rlgc.learning.environment import QUERY_PIXELS, Cost, Environment
from rlgc.learning.learner import Learner
from rlgc.learning.log import CSV_MARKER, TrainingLog
from rlgc.learning.policy import Policy
from rlgc.learning.rollout import Episode, RolloutConfig, RolloutWorker
from rlgc.learning.schedule import Schedule
from rlgc.learning.validation import ValidationConfig, ValidationResult, Validator
from rlgc.learning.workers import WorkerPool, start_workers
from rlgc.optimization.optimizer import Optimizer
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.progress import Progress
from rlgc.storage.base import Fingerprint
from rlgc.storage.headers import PolicyLogRow, PolicyTraining, StopReason

DIGEST_LENGTH = 12
"""The number of characters that a policy file stores of each training image's digest."""


@dataclass(frozen=True)
class TrainingJob:
    """A policy training with every default resolved."""

    rollout: RolloutConfig
    learner: Learner
    nominal_crop_pixels: int
    """The crop area that `learner.batch` is specified for. Larger crops come in smaller batches."""
    schedule: Schedule
    validation_data: Dataset
    queries: int
    early_stopping: bool
    keep_initial_sub_policies: bool
    """Whether the initial sub-policies stay in the output, after the trained one."""
    fingerprint: Fingerprint
    output_path: Path
    worker_count: int
    tensorboard_directory: Path | None


@dataclass
class PolicyTrainerState(TrainerState):
    """One trainer step is one batched episode."""

    episode_count: float = 0
    """In episodes of the smallest batch size, so that it measures the training's length at any batch size."""
    cost: Cost = field(default_factory=Cost)
    round_start_pixels: int = 0
    """The value of `cost.pixels` when the current round started."""
    ranking: list[int] = field(default_factory=list)
    """The indices of the initial sub-policies, best first."""
    best_loss: float = math.inf
    round_statistics: dict[str, list[float]] = field(default_factory=dict)
    log: list[PolicyLogRow] = field(default_factory=list)
    stop_reason: StopReason | None = None


class PolicyTrainer(Trainer[PolicyTrainerState]):
    def __init__(self, job: TrainingJob, detector: Detector, initial_policy: Policy) -> None:
        super().__init__(PolicyTrainerState(), stage="Training the attack", total=job.queries, seed=job.rollout.seed)
        self.job = job
        self.detector = detector
        self.initial_policy = initial_policy
        self.budget_pixels = job.queries * QUERY_PIXELS
        self.crop_pixels = detector.count_crop_pixels(job.rollout.data, job.rollout.crop_size)
        self.crop_cost = self.crop_pixels / job.nominal_crop_pixels
        self.environment = Environment(detector, job.rollout.epsilon, detector.device, job.rollout.goal)

        self.network = copy.deepcopy(initial_policy.sub_policies[0])
        self.best_network = copy.deepcopy(self.network)
        self.optimizer = Optimizer(self.network, job.learner.betas)
        self.rollout_worker = RolloutWorker(
            job.rollout, detector, self.network, self.optimizer.parallel_network, self.optimizer.minimize_loss
        )
        self.pool: WorkerPool | None = None
        self.enable_checkpoints(
            job.output_path,
            job.fingerprint,
            {"network": self.network, "best": self.best_network, "optimizer": self.optimizer},
        )

        log_path = job.output_path.with_suffix(".log.csv")
        distributed.run_on_main_process(lambda: require_replaceable(log_path, marker=CSV_MARKER))
        self.log = TrainingLog(log_path, job.tensorboard_directory if distributed.is_main_process() else None)

    def fit_policy(self, progress: Progress) -> Policy:
        """Train, write the best policy to `job.output_path`, and return it."""
        job = self.job
        workers = start_workers(job.worker_count, job.rollout, self.detector, self.optimizer)
        with workers if job.worker_count > 1 else nullcontext() as self.pool:
            self.train(progress)
        policy = self._build_policy(finished=True)
        distributed.run_on_main_process(lambda: policy.save(job.output_path))
        self.remove_checkpoint()
        progress(self.stage, self.total, self.total)
        return policy

    def on_train_start(self) -> None:
        job = self.job
        self.validator, self.validation_pixels = self._build_validator(job.schedule.validation, job.validation_data)
        if self.state.log:  # The checkpoint's cost already includes the clean validation queries.
            self.environment.cost = Cost()
        else:
            self._select_sub_policy()
            self.run_validation()

    def train_step(self, seed: int) -> None:
        if pool := self.pool:
            while pool.idle and (episode := self._plan_episode()):
                self._count_episode(episode)
                pool.submit_episode(episode)
            result = pool.receive_result()
        else:
            episode = self._plan_episode()
            assert episode
            self._count_episode(episode)
            result = self.rollout_worker.run_episode(episode)
        self.state.cost += sum(distributed.gather_objects(result.cost), Cost())
        for name, value in result.statistics.items():
            self.state.round_statistics.setdefault(name, []).append(value)

    def count_completed(self) -> int:
        return self.state.cost.queries

    def is_finished(self) -> bool:
        return not self._running_episodes and self._plan_episode() is None

    def is_validation_due(self) -> bool:
        is_round_complete = self.state.cost.pixels >= self._round_end_pixels
        return is_round_complete and self._can_validate()

    def on_train_end(self) -> None:
        state = self.state
        if state.round_statistics and self._can_validate():
            self.run_validation()
        state.stop_reason = state.stop_reason or ("ceiling" if self.job.early_stopping else "budget")

    def run_validation(self) -> None:
        """Keep the network if it is the best so far, decide whether to stop, and start the next round."""
        job, state = self.job, self.state
        candidate = copy.deepcopy(self.network)  # A3C workers keep updating the shared network.
        (result,) = self._evaluate_networks(self.validator, [candidate])
        if job.early_stopping:
            state.stop_reason = job.schedule.find_stop_reason(state.log, result, state.best_loss)

        is_first_full_success = result.success_rate == 1 and all(row.validation_beaten != 1 for row in state.log)
        is_best = result.loss <= state.best_loss or is_first_full_success
        if is_best:
            self.best_network.load_state_dict(candidate.state_dict())
            state.best_loss = result.loss

        state.log.append(self._build_log_row(result, is_best))
        state.round_statistics = {}
        state.round_start_pixels = state.cost.pixels
        self.save_checkpoint()
        if distributed.is_main_process():
            self.log.write_rows(state.log)
            self._build_policy(finished=False).save(job.output_path)

    def _count_episode(self, episode: Episode) -> None:
        smallest_learner = self.job.learner.scale_batch(self.crop_cost, round_queries=0)
        self.state.episode_count += episode.learner.max_episode_images / smallest_learner.max_episode_images

    def _can_validate(self) -> bool:
        return not self.state.stop_reason and self._fits_budget(self._running_episodes)

    def _fits_budget(self, episodes: Iterable[Episode]) -> bool:
        """Return whether the remaining budget covers `episodes` on every rank, and one validation."""
        image_count = sum(episode.learner.max_episode_images for episode in episodes) * distributed.get_world_size()
        return self.state.cost.pixels + image_count * self.crop_pixels <= self._max_training_pixels

    @property
    def _running_episodes(self) -> Sequence[Episode]:
        return list(self.pool.busy.values()) if self.pool else []

    @property
    def _max_training_pixels(self) -> int:
        """The cost at which episodes must end, so that the budget still covers one validation."""
        return self.budget_pixels - self.validation_pixels

    @property
    def _round_end_pixels(self) -> int:
        """The cost at which this round ends. It extends to the end of training if under half a round would remain."""
        round_pixels = self.job.schedule.get_round_length(len(self.state.log) - 1) * QUERY_PIXELS
        round_end = self.state.round_start_pixels + round_pixels
        if round_end + self.validation_pixels + round_pixels // 2 < self._max_training_pixels:
            return round_end
        return self._max_training_pixels

    def _plan_episode(self) -> Episode | None:
        """Return the next episode, or None if training has stopped or the episode could exceed the budget."""
        job, state = self.job, self.state
        round_pixels = self._round_end_pixels - state.round_start_pixels
        if state.stop_reason or round_pixels <= 0:
            return None
        round_queries_per_rank = round_pixels // (QUERY_PIXELS * distributed.get_world_size())
        learner = job.learner.scale_batch(self.crop_cost, round_queries_per_rank)
        if job.schedule.should_fine_tune(state.log):
            learner = learner.configure_fine_tuning()

        running = self._running_episodes
        round_progress = (state.cost.pixels - state.round_start_pixels) / round_pixels
        episode = Episode(state.step + len(running), learner, learner.compute_learning_rate(round_progress))
        return episode if self._fits_budget([*running, episode]) else None

    def _build_validator(
        self, config: ValidationConfig, data: Dataset, sub_policy_count: int = 1
    ) -> tuple[Validator, int]:
        """Return a validator with as many crops as the budget allows, and the most pixels that one rollout costs."""
        training_size = self.job.rollout.crop_size
        crop_size = training_size and max(training_size, config.crop_size or training_size)
        crop_pixels = self.detector.count_crop_pixels(data, crop_size)

        queries_per_crop = 1 + sub_policy_count * config.steps
        affordable_count = int(config.max_budget_fraction * self.budget_pixels / (crop_pixels * queries_per_crop))
        nominal_pixels = config.crop_size**2 if config.crop_size else QUERY_PIXELS
        equal_area_count = max(config.crop_count // 3, config.crop_count * nominal_pixels // crop_pixels)
        available_count = self.job.schedule.max_crops_per_image * len(data)
        crop_count = min(config.crop_count, affordable_count, equal_area_count, available_count)

        validator = Validator(self.environment, data, crop_size, crop_count, config)
        return validator, validator.detected_count * config.steps * crop_pixels

    def _evaluate_networks(self, validator: Validator, networks: Iterable[nn.Module]) -> list[ValidationResult]:
        """Evaluate on the main process, and charge all of the environment's queries since the last evaluation."""
        environment = self.environment
        policy = self.initial_policy.with_sub_policies(copy.deepcopy(network) for network in networks)
        policy.sub_policies.to(environment.device)
        results, cost = distributed.run_on_main_process(
            lambda: (validator.evaluate_sub_policies(policy), environment.cost)
        )
        self.state.cost += cost
        environment.cost = Cost()
        return results

    def _select_sub_policy(self) -> None:
        """Rank the initial sub-policies, and load the best into the network that trains."""
        sub_policies = self.initial_policy.sub_policies
        losses = [0.0]
        if len(sub_policies) > 1:
            validator, _ = self._build_validator(self.job.schedule.selection, self.job.rollout.data, len(sub_policies))
            losses = [result.loss for result in self._evaluate_networks(validator, sub_policies)]
        self.state.ranking = sorted(range(len(losses)), key=losses.__getitem__)
        self.network.load_state_dict(sub_policies[self.state.ranking[0]].state_dict())

    def _build_log_row(self, result: ValidationResult, is_best: bool) -> PolicyLogRow:
        state = self.state
        means = {name: round(statistics.fmean(values), 4) for name, values in state.round_statistics.items()}
        return PolicyLogRow(
            queries=state.cost.queries,
            episodes=round(state.episode_count),
            seconds=round(self.elapsed_seconds, 1),
            style=state.ranking[0],
            validation_found=round(self.validator.detected_fraction, 4),
            validation_f1=round(result.metric, 4),
            validation_mse=round(result.mse, 4),
            kept=int(is_best),
            validation_beaten=round(result.success_rate, 4),
            **{"training_recall": 1.0} | means,
        )

    def _build_policy(self, finished: bool) -> Policy:
        job, state = self.job, self.state
        records = job.rollout.data.records
        digests = {digest[:DIGEST_LENGTH] for record in records for digest in (record.image_digest, record.photo)}
        training = PolicyTraining(
            finished=finished,
            settings=job.fingerprint.settings,
            behaviour=job.fingerprint.behaviour,
            cost=state.cost.to_record(state.seconds),
            crop=job.rollout.crop_size,
            validation_crops=self.validator.detected_count,
            log=state.log,
            stopped=state.stop_reason or "budget",
            trained_on=sorted(digests),
        )
        sub_policies = [self.initial_policy.sub_policies[index] for index in state.ranking]
        if any(row.kept for row in state.log[1:]):
            sub_policies = [self.best_network, *sub_policies] if job.keep_initial_sub_policies else [self.best_network]
        return Policy(self.initial_policy.config, nn.ModuleList(sub_policies).eval(), training)
