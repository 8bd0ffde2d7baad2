"""What a run records of its request, and which of that must be unchanged for it to resume."""

from dataclasses import asdict
from importlib.metadata import version

from rlgc.attacks.rlgc import PolicyAttack
from rlgc.attacks.suites import SUITES
from rlgc.data.dataset import Dataset
from rlgc.detectors.checks.runner import DEFAULT_CHECK_SETTINGS
from rlgc.detectors.fingerprint import hash_detector
from rlgc.evaluation.plan import AuditRequest, Plan
from rlgc.evaluation.verdict.validity import ValidityThresholds
from rlgc.storage.base import Parameters, to_parameters
from rlgc.storage.summary import Settings
from rlgc.storage.weights import hash_weights

SETTINGS_FREE_ON_RESUME = {
    *("detector", "weights", "data", "train_data", "substitute"),  # Digests cover their contents.
    *("name", "data_name", "device", "batch_size", "epsilon"),
}


def build_settings(request: AuditRequest, plan: Plan, train_data: Dataset | None, batch_size: int) -> Settings:
    detector = request.detector
    parameters = {attack.name: attack.parameters for attack in plan.attacks if attack.parameters}
    parameters["checks"] = to_parameters(asdict(DEFAULT_CHECK_SETTINGS))
    parameters["doubts"] = to_parameters(asdict(ValidityThresholds()))
    return Settings(
        detector=detector.name,
        weights=detector.origin.weights,
        data=request.data.label,
        name=request.name,
        data_name=request.data_name,
        suite=request.suite,
        suite_version=SUITES[request.suite].version if request.suite else None,
        attacks=[attack.name for attack in plan.attacks],
        queries=request.queries,
        steps=request.steps,
        epsilons=list(request.epsilons),
        full_budget=request.full_budget,
        through=[corruption.name for corruption in request.preprocessing],
        seed=request.seed,
        survival=request.post_processing,
        monitors=request.monitors,
        train_queries=plan.train_queries,
        surrogate_queries=plan.surrogate_queries,
        train_data=train_data.label if train_data else None,
        substitute=request.surrogate.name if request.surrogate else None,
        backbone=request.backbone,
        forged=request.data.forged,
        threshold=detector.io_config.threshold,
        conventions=detector.io_config.model_dump(mode="json", exclude_defaults=True, exclude={"timeout"}),
        criterion=detector.criterion,
        parameters=parameters,
        device=str(detector.device),
        batch_size=batch_size,
    )


def compute_digests(request: AuditRequest, plan: Plan, train_data: Dataset | None) -> Parameters:
    policies = {attack.name: attack.policy for attack in plan.attacks if isinstance(attack, PolicyAttack)}
    return {
        "fixed_training": request.train_queries is not None,
        "detector": hash_detector(request.detector),
        "data": request.data.digest,
        "policy": {name: hash_weights(policy.sub_policies) for name, policy in policies.items() if policy},
        "train_data": train_data.digest if train_data else None,
        "substitute": hash_detector(request.surrogate) if request.surrogate else None,
        "version": version("rlgc"),
    }
