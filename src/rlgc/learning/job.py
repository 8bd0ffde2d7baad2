"""Resolves the defaults of a policy training, and runs it unless its output already exists."""

import copy
from dataclasses import asdict, dataclass
from pathlib import Path

from rlgc import distributed
from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.detectors.fingerprint import hash_detector
from rlgc.learning.environment import QUERY_PIXELS
from rlgc.learning.loop import PolicyTrainer, TrainingJob
from rlgc.learning.paired.learner import PREPROCESSING_LEARNER, PairedLearner
from rlgc.learning.paper.learner import REPAIRED_LEARNER, PaperLearner
from rlgc.learning.policy import Policy, load_policy
from rlgc.learning.rollout import RolloutConfig
from rlgc.learning.schedule import FLOOD_SCHEDULE, Schedule, build_paper_schedule
from rlgc.progress import Progress, logger
from rlgc.storage.base import Fingerprint, to_parameters
from rlgc.storage.headers import PolicyConfig
from rlgc.storage.weights import hash_weights

PAPER_CROP_SIZE = 256


@dataclass(frozen=True)
class PolicyTrainingConfig:
    """The caller's choices. `rlgc.train_policy` documents them."""

    policy_config: PolicyConfig
    initial_policy: Policy | None
    queries: int
    early_stopping: bool
    epsilon: int
    seed: int
    learner: PairedLearner | PaperLearner | None = None
    crop_size: int | None = None
    pretrained: bool = False
    worker_count: int = 1
    tensorboard_directory: Path | None = None


def uses_published_schedule(policy_config: PolicyConfig) -> bool:
    """Return whether the paper's crop size and schedule are the defaults. The repaired policy needs neither."""
    return policy_config.encoder is not None and not policy_config.repair_period


def _load_finished_policy(path: Path, fingerprint: Fingerprint) -> Policy | None:
    """Return the policy at `path` if a training with this `fingerprint` finished it."""
    if not path.is_file():
        return None
    policy = load_policy(path)
    training = policy.training
    if not (training and training.finished):
        return None
    if Fingerprint(settings=training.settings, behaviour=training.behaviour).find_differences(fingerprint):
        return None
    logger.warning(f"Reusing {path}: a training with the same settings has finished.")
    return policy


def _select_schedule(config: PolicyTrainingConfig) -> Schedule:
    if config.policy_config.method == "paper":
        return build_paper_schedule(config.queries)
    return FLOOD_SCHEDULE if config.policy_config.goal == "flood" else Schedule()


def _select_default_learner(policy_config: PolicyConfig, detector: Detector) -> PairedLearner | PaperLearner:
    if policy_config.method == "paper":
        return REPAIRED_LEARNER if policy_config.repair_period else PaperLearner()
    return PREPROCESSING_LEARNER if detector.preprocessing else PairedLearner()


def _select_default_crop_size(policy_config: PolicyConfig, detector: Detector) -> int | None:
    min_crop_size = detector.capabilities.crop
    return PAPER_CROP_SIZE if min_crop_size and uses_published_schedule(policy_config) else min_crop_size


def fit_policy(
    config: PolicyTrainingConfig,
    detector: Detector,
    output_fingerprint: dict[str, list[float]],
    forgeries: Dataset,
    output_path: Path,
    progress: Progress,
) -> Policy:
    """Train a policy and write it to `output_path`. The sanity checks must have set `detector.capabilities`."""
    policy_config, initial_policy = config.policy_config, config.initial_policy
    is_paper_method = policy_config.method == "paper"
    schedule = _select_schedule(config)
    learner = config.learner or _select_default_learner(policy_config, detector)
    crop_size = config.crop_size or _select_default_crop_size(policy_config, detector)

    settings = {
        "detector": hash_detector(detector),
        "data": forgeries.digest,
        "start": initial_policy and hash_weights(initial_policy.sub_policies),
        "network": policy_config.model_dump() | {"pretrained": bool(policy_config.encoder and config.pretrained)},
        "learner": asdict(learner),
        "schedule": asdict(schedule),
        "train_queries": config.queries,
        "stops_early": config.early_stopping,
        "through": [corruption.name for corruption in detector.preprocessing],
        "crop": crop_size,
        "epsilon": config.epsilon,
        "seed": config.seed,
    }
    fingerprint = Fingerprint(settings=to_parameters(settings), behaviour=output_fingerprint)
    if finished_policy := distributed.run_on_main_process(lambda: _load_finished_policy(output_path, fingerprint)):
        return finished_policy

    training_data, validation_data = forgeries.split_train_validation(schedule.max_validation_images)
    # The paper's agents are unconstrained, and each step changes a value by at most 1.
    epsilon = max(config.epsilon, learner.steps) if is_paper_method else config.epsilon
    job = TrainingJob(
        rollout=RolloutConfig(training_data, crop_size, epsilon, config.seed, policy_config.goal),
        learner=learner,
        nominal_crop_pixels=PAPER_CROP_SIZE**2 if uses_published_schedule(policy_config) else QUERY_PIXELS,
        schedule=schedule,
        validation_data=validation_data,
        queries=config.queries,
        early_stopping=config.early_stopping,
        keep_initial_sub_policies=initial_policy is not None and not is_paper_method,
        fingerprint=fingerprint,
        output_path=output_path,
        worker_count=config.worker_count,
        tensorboard_directory=config.tensorboard_directory,
    )
    policy = copy.deepcopy(initial_policy) or Policy.untrained(policy_config, config.seed, config.pretrained)
    policy.sub_policies.to("cpu" if config.worker_count > 1 else detector.device)
    return PolicyTrainer(job, detector, policy).fit_policy(progress)
