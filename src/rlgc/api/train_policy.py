"""`rlgc.train_policy`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlgc import distributed
from rlgc.api.calls import parse_preprocessing, parse_weights_path, wrap_public_call
from rlgc.arguments import parse_epsilon, require_integer, require_known
from rlgc.data.loading import Data, load_data
from rlgc.detectors.checks.runner import require_deterministic, run_checks_with_preprocessing
from rlgc.detectors.fingerprint import compute_output_fingerprint
from rlgc.detectors.loading import Spec, load_detector
from rlgc.detectors.tuning import tune_batch_size
from rlgc.errors import RlgcError
from rlgc.files import StrPath, lock_output
from rlgc.learning.environment import QUERY_PIXELS
from rlgc.learning.job import PAPER_CROP_SIZE, PolicyTrainingConfig, fit_policy, uses_published_schedule
from rlgc.learning.paired.learner import PairedLearner
from rlgc.learning.paper.efficientnet import PAPER_ENCODER
from rlgc.learning.paper.learner import PaperLearner
from rlgc.learning.paper.repair import REPAIR_PERIOD
from rlgc.learning.policy import BUNDLED_POLICIES, COMPACT_PAPER, PAIRED, Policy, load_policy
from rlgc.learning.schedule import MAX_TRAIN_QUERIES
from rlgc.progress import Progress, ignore_progress
from rlgc.storage.headers import PolicyConfig, PolicyGoal

PUBLISHED_QUERIES = 5000 * 16 * 6 * PAPER_CROP_SIZE**2 // QUERY_PIXELS
"""The paper's schedule: 5,000 episodes of 16 images and 6 queries."""


def _resolve_policy_config(
    method: str | None, network: str | None, encoder: str | None, initial_policy: Policy | None
) -> PolicyConfig:
    require_known("--method", filter(None, [method]), ["paired", "paper", "paper-repaired"])
    require_known("--network", filter(None, [network]), ["efficientnet", "compact"])
    if initial_policy:
        config = initial_policy.config
        policy_method = "paper-repaired" if config.repair_period else config.method
        if method not in (None, policy_method) or network or encoder:
            raise RlgcError(
                f"--policy sets the method ({policy_method}) and the network. Omit --method, --network and --encoder."
            )
        return config
    if method in (None, "paired"):
        if network or encoder:
            raise RlgcError("--network and --encoder need --method paper or paper-repaired.")
        return PAIRED
    if network == "compact" and encoder:
        raise RlgcError(f"--network compact has no encoder. Omit --encoder {encoder}, or pass --network efficientnet.")
    encoder = None if network == "compact" else encoder or PAPER_ENCODER
    repair_period = REPAIR_PERIOD if method == "paper-repaired" else 0
    return COMPACT_PAPER.model_copy(update={"encoder": encoder, "repair_period": repair_period})


def _resolve_initial_policy(goal: PolicyGoal | None, config: PolicyConfig, policy: Policy | None) -> Policy | None:
    """Return `policy`, or for paired learning without one, the bundled policy for `goal`."""
    require_known("--goal", filter(None, [goal]), BUNDLED_POLICIES)
    if config.method == "paired" and not policy:
        return load_policy(BUNDLED_POLICIES[goal or "hide"])
    if goal not in (None, config.goal):
        source = "this --policy" if policy else "the paper's method"
        raise RlgcError(f"--goal {goal} conflicts with {source}, whose goal is {config.goal}. Omit --goal.")
    return policy


@wrap_public_call
def train_policy(
    detector: Spec,
    data: Data,
    out: StrPath | None = None,
    *,
    weights: StrPath | None = None,
    method: str | None = None,
    goal: PolicyGoal | None = None,
    through: str | Sequence[str] = (),
    train_queries: int | None = None,
    policy: StrPath | Policy | None = None,
    network: str | None = None,
    encoder: str | None = None,
    pretrained: bool = True,
    crop: int | None = None,
    learner: PairedLearner | PaperLearner | None = None,
    epsilon: int = 4,
    seed: int = 0,
    workers: int = 1,
    tensorboard: StrPath | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    progress: Progress = ignore_progress,
) -> Policy:
    """Train an attack policy against a detector. After an interruption, the same call resumes from a checkpoint.

    Args:
        detector: As for `load_detector`.
        data: The training forgeries, as for `load_data`.
        out: The .safetensors file to write. Without it, nothing is kept on disk.
        weights: As for `load_detector`.
        method: The learning algorithm: `paired` (the default), `paper` as published, or `paper-repaired`.
        goal: For `paired`: `hide` (the default) trains the evasion attack `rlgc`, and `flood` the false-positive
            attack `rlgc-flood`.
        through: Preprocessing that is applied to every query, such as `jpeg-90`.
        train_queries: The query budget, in units of 64×64 pixels. By default, `paired` uses early stopping.
        policy: The initial policy. By default the bundled one, or for the paper's methods an untrained one.
        network: For the paper's methods: `efficientnet` (the default) or `compact`.
        encoder: The timm EfficientNet that `efficientnet` uses.
        pretrained: Initialize the encoder with its ImageNet weights.
        crop: The size of the training crops. By default, the smallest on which the detector's predictions match those
            on whole images.
        learner: Hyperparameters that replace the defaults of the learning algorithm.
        epsilon: The L-inf bound of the perturbation, in 8-bit pixel values.
        seed: The same seed gives the same policy on a CPU, with one worker.
        workers: The number of processes that update the networks asynchronously (A3C).
        tensorboard: A directory for TensorBoard logs.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        batch_size: The most images in one detector call. By default it is chosen automatically.
        progress: Called with the stage, the completed units and the total units.
    """
    require_integer(
        train_queries=(train_queries, 1),
        seed=(seed, 0),
        workers=(workers, 1),
        crop=(crop, 32),
    )
    if workers > 1 and distributed.get_world_size() > 1:
        raise RlgcError(f"--workers {workers} cannot be combined with torchrun. Use only one of them.")
    given_policy = load_policy(policy) if policy else None
    policy_config = _resolve_policy_config(method, network, encoder, given_policy)
    initial_policy = _resolve_initial_policy(goal, policy_config, given_policy)
    preprocessing = parse_preprocessing(through, seed)
    config = PolicyTrainingConfig(
        policy_config=initial_policy.config if initial_policy else policy_config,
        initial_policy=initial_policy,
        queries=train_queries or (PUBLISHED_QUERIES if uses_published_schedule(policy_config) else MAX_TRAIN_QUERIES),
        early_stopping=train_queries is None and policy_config.method == "paired",
        epsilon=parse_epsilon(epsilon),
        seed=seed,
        learner=learner,
        crop_size=crop,
        pretrained=pretrained,
        worker_count=workers,
        tensorboard_directory=Path(tensorboard) if tensorboard else None,
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = parse_weights_path(out or Path(temporary_directory, "policy.safetensors"))
        forgeries = load_data(data, progress=progress).select_forgeries()
        target = load_detector(detector, weights=weights, device=device)
        target.set_batch_size(batch_size)
        target, checks = run_checks_with_preprocessing(preprocessing, target, forgeries)
        checks.require_detections()
        reference = checks.samples[0]
        tune_batch_size(target, reference.sample.image)
        with distributed.enter_on_main_process(lock_output(output_path)):
            output_fingerprint = compute_output_fingerprint(target, checks.samples)
            trained_policy = fit_policy(config, target, output_fingerprint, forgeries, output_path, progress)
    require_deterministic(target, reference.sample.name, reference.sample.image, reference.prediction)
    return trained_policy
