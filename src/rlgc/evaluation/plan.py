"""From what the user requests, and what the detector supports, to the attacks that will run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from rlgc.attacks.base import Attack
from rlgc.attacks.rlgc import RLGC, PolicyAttack
from rlgc.attacks.transfer import Transfer
from rlgc.data.corruptions import Corruption
from rlgc.data.dataset import Dataset
from rlgc.detectors.checks.runner import Checks
from rlgc.detectors.detector import Detector
from rlgc.errors import RlgcError
from rlgc.learning.policy import BUNDLED_POLICIES, Policy, load_policy
from rlgc.learning.schedule import MAX_TRAIN_QUERIES
from rlgc.surrogate.backbones import NO_BACKBONE
from rlgc.threat_model import ATTACKERS, ThreatModel

TRAIN_QUERIES = {
    "rlgc": MAX_TRAIN_QUERIES,
    "rlgc-flood": MAX_TRAIN_QUERIES // 2,
    "rlgc-paper": 40_000,
    "transfer": 4000,
}
"""The default training budgets. The first two are maxima, since those trainings stop early."""
SURROGATE_FRACTION, MIN_SURROGATE_QUERIES = 0.75, 12_000
"""This fraction of the training budget is reserved for a surrogate model, if it amounts to the minimum."""


@dataclass(frozen=True)
class AuditRequest:
    """The validated arguments of `rlgc.audit`."""

    detector: Detector
    data: Dataset
    suite: str | None
    """None if the attacks were named one by one."""
    attacks: Sequence[Attack]
    queries: int
    steps: int
    epsilons: Sequence[int]
    full_budget: bool
    preprocessing: Sequence[Corruption]
    seed: int
    policies: Sequence[Policy]
    train_data: Dataset | None
    train_queries: int | None
    surrogate: Detector | None
    """The loaded --substitute, if it may be needed."""
    backbone: str | None
    device: torch.device
    """Where surrogate models run. A detector that is no module runs on the CPU all the same."""
    post_processing: bool
    monitors: bool
    name: str | None
    data_name: str | None

    def list_threat_models(self, attack: Attack) -> list[ThreatModel]:
        if attack.attacker == "everyday":
            return [ThreatModel(attack.attacker, None, 1)]
        budget = self.queries if attack.attacker == "black-box" else self.steps
        return [ThreatModel(attack.attacker, epsilon, budget, self.full_budget) for epsilon in self.epsilons]


@dataclass(frozen=True, eq=False)
class AttackConfig:
    """One attack, ready to run, under one threat model."""

    attack: Attack
    threat_model: ThreatModel
    attacks_by_image: Mapping[str, Attack] = field(default_factory=dict)
    """If the attack trained on audited images: for each image, a version that never saw its source photo."""

    def get_attack(self, image_name: str) -> Attack:
        return self.attacks_by_image.get(image_name, self.attack)


@dataclass
class Plan:
    attacks: list[Attack] = field(default_factory=list)
    """Ordered by attacker. A learned attack holds the policy or surrogate model that it starts from."""
    train_queries: dict[str, int] = field(default_factory=dict)
    """The training budget of each learned attack, at each epsilon."""
    surrogate_queries: dict[str, int] = field(default_factory=dict)
    """The part of that budget which is reserved for the surrogate model of `rlgc` or `rlgc-flood`."""


def _index_policies(request: AuditRequest) -> dict[str, Policy]:
    kinds = [policy.attack for policy in request.policies]
    expected_kinds = {attack.policy_kind for attack in request.attacks if isinstance(attack, PolicyAttack)}
    for kind in kinds:
        if kind not in expected_kinds or kinds.count(kind) > 1:
            raise RlgcError(f"--policy holds a policy for {kind}. Give one such policy, with --attack {kind}.")
    return dict(zip(kinds, request.policies, strict=True))


def _can_run(attack: Attack, request: AuditRequest, checks: Checks) -> bool:
    gradients = checks.capabilities.gradients
    if attack.attacker != "white-box" or gradients == "usable":
        return True
    if request.suite is None and gradients in ("none", "cut"):
        raise RlgcError(
            f"--attack {attack.name} needs gradients, and this detector gives none. Give a torch.nn.Module "
            "without no_grad() or detach(), or try --attack transfer."
        )
    return request.suite is None and gradients == "vanishing"


def _select_initial_policy(
    attack: PolicyAttack, given_policies: Mapping[str, Policy], train_queries: int | None
) -> tuple[Policy | None, int]:
    """Return the policy to start from, which is None for training from scratch, and the training budget."""
    if policy := attack.policy or given_policies.get(attack.policy_kind):
        return policy, train_queries or 0
    budget = TRAIN_QUERIES[attack.policy_kind] if train_queries is None else train_queries
    if attack.policy_kind != "rlgc-paper":
        return load_policy(BUNDLED_POLICIES[attack.policy_goal]), budget
    if not budget:
        raise RlgcError(f"{attack.name} has no bundled policy. Give it --policy or a positive --train-queries.")
    return None, budget


def _reserve_surrogate_queries(attack: Attack, request: AuditRequest, train_queries: int) -> int:
    needs_surrogate = isinstance(attack, RLGC) and attack.surrogate is None
    reserved_queries = int(SURROGATE_FRACTION * train_queries)
    is_possible = request.backbone != NO_BACKBONE and reserved_queries >= MIN_SURROGATE_QUERIES
    return reserved_queries if needs_surrogate and is_possible else 0


def _require_usable_surrogate(request: AuditRequest, plan: Plan) -> None:
    """Raise before any training if `--backbone` would be ignored, or if `--substitute` cannot be trained."""
    lacks_surrogate = any(isinstance(attack, RLGC) for attack in plan.attacks) and not plan.surrogate_queries
    if lacks_surrogate and request.backbone not in (None, NO_BACKBONE):
        min_budget = math.ceil(MIN_SURROGATE_QUERIES / SURROGATE_FRACTION)
        raise RlgcError(f"--backbone {request.backbone} needs --train-queries {min_budget} or more.")
    if plan.surrogate_queries and request.surrogate and not request.surrogate.has_trainable_weights():
        raise RlgcError(f"--substitute {request.surrogate.name} has no weights to train. Pass another one, or omit it.")


def build_plan(request: AuditRequest, checks: Checks) -> Plan:
    """Against a detector that detects nothing, no attack is trained and no gradient is computed."""
    plan, given_policies = Plan(), _index_policies(request)
    for attack in sorted(request.attacks, key=lambda attack: ATTACKERS.index(attack.attacker)):
        if isinstance(attack, PolicyAttack):
            policy, budget = _select_initial_policy(attack, given_policies, request.train_queries)
            if policy is None and not checks.detects_any:
                continue
            attack = replace(attack, policy=policy)
            plan.train_queries[attack.name] = budget if checks.detects_any else 0
            if surrogate_queries := _reserve_surrogate_queries(attack, request, plan.train_queries[attack.name]):
                plan.surrogate_queries[attack.name] = surrogate_queries
        elif isinstance(attack, Transfer):
            attack = replace(attack, substitute=attack.substitute or request.surrogate)
            budget = TRAIN_QUERIES["transfer"] if request.train_queries is None else request.train_queries
            plan.train_queries[attack.name] = budget if checks.detects_any else 0
        if _can_run(attack, request, checks):
            plan.attacks.append(attack)
    if checks.detects_any:
        _require_usable_surrogate(request, plan)
    return plan
