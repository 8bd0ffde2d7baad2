"""Trains an audit's learned attacks against its detector."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from rlgc import distributed
from rlgc.attacks.base import Attack
from rlgc.attacks.rlgc import RLGC, FloodingRLGC, PolicyAttack
from rlgc.attacks.transfer import Transfer
from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.evaluation.plan import AttackConfig, AuditRequest, Plan
from rlgc.evaluation.training_data import Fold
from rlgc.learning.job import PolicyTrainingConfig, fit_policy
from rlgc.learning.policy import COMPACT_PAPER, Policy, load_policy
from rlgc.progress import Progress
from rlgc.storage.headers import SURROGATE_SUFFIX, AttackTraining, PolicyGoal, SurrogateOrigin
from rlgc.threat_model import ThreatModel
from rlgc.training.surrogate import SurrogateTraining
from rlgc.training.surrogate_job import SurrogateJob

MAX_EASY_VALIDATIONS = 2
"""A policy that succeeds within this many validations was at most fine-tuned, and gets no surrogate model."""
FALLBACK_QUERIES = 12_000
"""The budget of the surrogate model for the few images on which a successful policy fails."""


def _train_on_main_process(train: Callable[[], object]) -> None:
    """Train in one process, so that the result does not depend on the number of ranks."""
    with distributed.use_all_cores():
        distributed.run_on_main_process(lambda: bool(train()))


def _has_succeeded(training: AttackTraining) -> bool:
    return training.stopped == "beaten" or training.log[-1].validation_beaten == 1


@dataclass(frozen=True)
class TrainingTask:
    """One attack's training on one fold at one epsilon."""

    data: Dataset
    epsilon: int
    queries: int
    surrogate_queries: int
    """The part of `queries` that is reserved for a second stage."""
    file_suffix: str


@dataclass
class AttackTrainer:
    request: AuditRequest
    detector: Detector
    folds: Sequence[Fold]
    output_directory: Path
    progress: Progress
    trainings: dict[str, AttackTraining] = field(default_factory=dict)
    """The record of each training, by the stem of its file in `output_directory`."""
    _evasion_trainings: dict[int, list[AttackTraining]] = field(default_factory=lambda: defaultdict(list))
    """The trainings of the policy of `rlgc`, by epsilon."""

    def build_attack_configs(self, plan: Plan) -> list[AttackConfig]:
        """Return one config per attack and threat model, after training the learned attacks."""
        return [
            self._build_attack_config(attack, threat_model, plan)
            for attack in plan.attacks
            for threat_model in self.request.list_threat_models(attack)
        ]

    def _build_attack_config(self, attack: Attack, threat_model: ThreatModel, plan: Plan) -> AttackConfig:
        if isinstance(attack, PolicyAttack) and attack.policy:
            attack.policy.sub_policies.to(self.detector.device).eval()
        epsilon, queries = threat_model.epsilon, plan.train_queries.get(attack.name, 0)
        if not (queries and epsilon) or (isinstance(attack, FloodingRLGC) and self._is_evasion_sufficient(epsilon)):
            return AttackConfig(attack, threat_model)

        suffix = "" if len(self.request.epsilons) == 1 else f"-epsilon-{epsilon}"
        surrogate_queries = plan.surrogate_queries.get(attack.name, 0) // len(self.folds)
        task = TrainingTask(self.folds[0].data, epsilon, queries // len(self.folds), surrogate_queries, suffix)
        if len(self.folds) == 1:
            return AttackConfig(self._train_attack(attack, task), threat_model)

        attacks_by_image: dict[str, Attack] = {}
        for fold_number, fold in enumerate(self.folds, 1):
            fold_task = replace(task, data=fold.data, file_suffix=f"{suffix}-half-{fold_number}")
            attacks_by_image |= dict.fromkeys(fold.test_image_names, self._train_attack(attack, fold_task))
        return AttackConfig(attack, threat_model, attacks_by_image)

    def _is_evasion_sufficient(self, epsilon: int) -> bool:
        """Return whether training a false-positive attack could not change the verdict.

        That holds if evasion succeeded on every validation crop and the audit has no authentic images.
        """
        evasion_succeeded = {training.stopped for training in self._evasion_trainings[epsilon]} == {"beaten"}
        return evasion_succeeded and self._has_only_forgeries()

    def _has_only_forgeries(self) -> bool:
        return all(record.forged for record in self.request.data.records)

    def _get_path(self, name: str, task: TrainingTask) -> Path:
        return self.output_directory / f"{name}{task.file_suffix}.safetensors"

    def _train_attack(self, attack: Attack, task: TrainingTask) -> Attack:
        if isinstance(attack, Transfer):
            job = self._create_surrogate_job(attack.name, attack.substitute, task, task.queries)
            return replace(attack, substitute=self._train_surrogate(job, partial(job.fit_substitute, self.progress)))

        assert isinstance(attack, PolicyAttack)
        policy = self._train_policy(attack, task)
        trained = replace(attack, policy=policy)
        return self._add_surrogate(trained, task) if isinstance(trained, RLGC) and task.surrogate_queries else trained

    def _add_surrogate(self, attack: RLGC, task: TrainingTask) -> RLGC:
        """Return `attack` with the surrogate model that the result of its policy's training calls for, if any."""
        assert attack.policy and attack.policy.training
        training, is_flooding = attack.policy.training, isinstance(attack, FloodingRLGC)
        queries = task.queries - training.cost.queries
        if _has_succeeded(training):
            if is_flooding or len(training.log) <= MAX_EASY_VALIDATIONS:
                return attack
            return replace(attack, load_fallback=self._defer_surrogate(attack, task, min(queries, FALLBACK_QUERIES)))

        # Against a detector that the policy evades, only the authentic images are still in question.
        is_evaded = is_flooding and set(map(_has_succeeded, self._evasion_trainings[task.epsilon])) == {True}
        if is_evaded and self._has_only_forgeries():
            return attack
        surrogate = self._fit_surrogate(attack, task, queries, searches_bank=not is_evaded)
        return replace(attack, surrogate=surrogate, surrogate_skips_forgeries=is_evaded)

    def _defer_surrogate(self, attack: RLGC, task: TrainingTask, queries: int) -> Callable[[], Detector]:
        """Return a function that trains on its first call. The model does not depend on which image needs it first."""
        load_surrogate = cache(partial(self._fit_surrogate, attack, task, queries, searches_bank=False))
        # All ranks must take part in a training, and a resumed run must record an earlier one.
        if distributed.get_world_size() > 1 or self._get_path(f"{attack.name}{SURROGATE_SUFFIX}", task).exists():
            load_surrogate()
        return load_surrogate

    def _fit_surrogate(self, attack: RLGC, task: TrainingTask, queries: int, searches_bank: bool) -> Detector:
        name = f"{attack.name}{SURROGATE_SUFFIX}"
        job = self._create_surrogate_job(name, self.request.surrogate, task, queries, attack.policy_goal)
        if searches_bank or self.request.backbone:
            return self._train_surrogate(job, partial(job.fit_best_backbone, self.request.backbone, self.progress))
        return self._train_surrogate(job, partial(job.fit_substitute, self.progress, SurrogateOrigin()))

    def _create_surrogate_job(
        self, name: str, substitute: Detector | None, task: TrainingTask, queries: int, goal: PolicyGoal = "hide"
    ) -> SurrogateJob:
        config = SurrogateTraining(queries, task.epsilon, self.request.seed, goal)
        return SurrogateJob(
            self.detector, task.data, config, substitute, self._get_path(name, task), self.request.device
        )

    def _train_surrogate(self, job: SurrogateJob, fit: Callable[[], None]) -> Detector:
        if not distributed.run_on_main_process(job.output_path.exists):
            _train_on_main_process(fit)
        surrogate, self.trainings[job.output_path.stem] = job.load_surrogate()
        return surrogate

    def _train_policy(self, attack: PolicyAttack, task: TrainingTask) -> Policy:
        path, queries = self._get_path(attack.name, task), task.queries - task.surrogate_queries
        policy_config = attack.policy.config if attack.policy else COMPACT_PAPER
        early_stopping = self.request.train_queries is None and policy_config.method == "paired"
        config = PolicyTrainingConfig(
            policy_config, attack.policy, queries, early_stopping, task.epsilon, self.request.seed
        )
        # The output fingerprint is empty, because the run directory has already compared it.
        _train_on_main_process(lambda: fit_policy(config, self.detector, {}, task.data, path, self.progress))

        policy = load_policy(path)
        assert policy.training
        self.trainings[path.stem] = AttackTraining(**policy.training.model_dump())
        if policy.attack == "rlgc":
            self._evasion_trainings[task.epsilon].append(policy.training)
        policy.sub_policies.to(self.detector.device)
        return policy
