"""The JSON headers of weights files. A field added in a later format has a default, so older files validate."""

from typing import Literal

from rlgc.storage.base import FORMAT_VERSION, Fingerprint, Parameters, Record

PolicyGoal = Literal["hide", "flood"]
StopReason = Literal["beaten", "levelled", "ceiling", "budget"]
STOP_DESCRIPTIONS: dict[StopReason, str] = {
    "beaten": "until the attack succeeded on every validation crop",
    "levelled": "until the validation metric plateaued",
    "ceiling": "until the maximum query budget was spent",
    "budget": "with a fixed query budget",
}
SURROGATE_SUFFIX = "-surrogate"
"""Follows an attack's name in the file name and the training record of its surrogate model."""


class Header(Record):
    format_version: int = FORMAT_VERSION
    kind: str


class WeightsFile(Record):
    """A user's checkpoint, as `--weights` names it."""

    path: str
    sha256: str


class QueryCost(Record):
    queries: int
    """In units of 64×64 pixels: one 256×256 image counts as 16."""
    images: int
    megapixels: float
    seconds: float


class PolicyLogRow(Record):
    """A row of a policy's training log. docs/training.md defines the columns."""

    queries: int
    episodes: int
    seconds: float
    style: int
    training_recall: float
    validation_found: float
    validation_f1: float
    validation_mse: float
    kept: int
    validation_beaten: float | None = None
    entropy: float | None = None
    zero_action_fraction: float | None = None
    attack_reward: float | None = None
    visual_reward: float | None = None
    advantage_snr: float | None = None


class SurrogateOrigin(Record):
    """What the surrogate model of `rlgc` started from."""

    backbone: str | None = None
    """None if it started from the substitute."""
    input_size: int | None = None
    """The size to which it resizes every image, if any."""
    is_known: bool = False
    """Whether --backbone named the backbone, which the attacker then did not have to identify."""
    matches: dict[str, float] = {}
    """For each candidate, how much more its probes affected the detector than shifted copies of them did."""
    unavailable: list[str] = []
    """The backbones that could not be downloaded."""
    is_over_budget: bool = False
    """Whether the images were too large to select a backbone within the budget."""


class AttackTraining(Record):
    """The record of training an attack on the detector's predictions."""

    settings: Parameters = {}
    cost: QueryCost
    crop: int | None = None
    validation_crops: int = 0
    log: list[PolicyLogRow] = []
    stopped: StopReason = "budget"
    surrogate: SurrogateOrigin | None = None

    def describe_cost(self) -> str:
        """Return the query count, the duration and the stop reason as a phrase."""
        cost = self.cost
        units = "" if cost.queries == cost.images else f" (the pixels of {cost.queries:,} queries of 64×64)"
        return f"{cost.images:,} detector calls{units} in {cost.seconds:.0f} s, {STOP_DESCRIPTIONS[self.stopped]}"


class PolicyTraining(AttackTraining):
    finished: bool
    behaviour: dict[str, list[float]] = {}
    trained_on: list[str] = []
    """Truncated digests of the training images and of their source photos."""
    credit: str | None = None


class PolicyConfig(Record):
    """The architecture of a policy and its inference settings."""

    method: Literal["paired", "paper"] = "paired"
    goal: PolicyGoal = "hide"
    encoder: str | None = None
    """The timm encoder of the paper's networks. None selects a compact network."""
    width: int = 24
    stride: int = 2
    """The number of ±1 actions that an agent may take between two queries."""
    textures: int = 0
    """The number of learned texture channels in the observation of paired agents."""
    context: int = 0
    """The channel count of the low-resolution layers that widen their receptive field."""
    alert_side: int = 11
    """At inference, a paired agent acts only if the square of this size around it contains a predicted positive."""
    repair_period: int = 0
    """For `paper`: the period of the repaired policy's tile, in pixels. 0 selects the policy as published."""


class PolicyHeader(Header):
    kind: Literal["policy"] = "policy"
    blueprint: PolicyConfig
    styles: int
    training: PolicyTraining | None = None


class StepCost(Record):
    seconds: float
    steps: int | None = None
    crops: int | None = None


class HardeningLogRow(Record):
    """A row of the adversarial training log, measured on validation images."""

    step: int
    f1: float
    false_alarm_area: float
    clean_weight: float
    """The fraction of crops without a gradient attack."""
    kept: bool
    """Whether these weights were the best so far."""
    kappa: float | None = None
    robust_kappa: float | None = None
    """After only a few gradient steps, so higher than in an audit."""
    everyday_kappa: float | None = None
    score_accuracy: float | None = None
    """The balanced accuracy of the image-level score on forgeries and authentic images."""
    blend: float = 1
    """The coefficient of these weights in a linear interpolation with the original weights."""
    lost: list[str] = []
    """The metrics that dropped by more than their tolerance."""
    epsilon: float | None = None
    """The mean epsilon of the training attack since the previous row."""
    kappa_margin: float = 0
    """The part of the tolerance for clean kappa that is reserved for the sampling error of the acceptance test."""


class RobustGain(Record):
    """A metric of the original and of the hardened detector, after only a few gradient steps."""

    before: float
    after: float
    min_gain: float
    """The one-sided 95% lower confidence bound of their difference."""


class AcceptanceTest(Record):
    """The original and the hardened detector on images that took no part in choosing the weights."""

    images: int
    kappa_before: float
    kappa_after: float
    max_kappa_drop: float
    """The one-sided 95% upper confidence bound of the drop in clean kappa."""
    robust_kappa: RobustGain
    robust_score: RobustGain | None = None
    """The true positive rate of the image-level score, if there is one."""


class DetectorHeader(Header):
    kind: Literal["detector"] = "detector"
    arch: str | None = None
    """A built-in architecture. If None, `base` is the SPEC of the model that these weights load into."""
    base: str | None = None
    initial_weights: WeightsFile | None = None
    """The checkpoint that training started from. Loading this file does not need it."""
    score: bool = False
    """Whether the built-in network has a head for an image-level score."""
    conventions: Parameters = {}
    settings: Parameters = {}
    behaviour: dict[str, list[float]] = {}
    cost: StepCost | None = None
    held_out_f1: float | None = None
    held_out_kappa: float | None = None
    kept_step: int | None = None
    log: list[HardeningLogRow] = []
    acceptance: AcceptanceTest | None = None
    credit: str | None = None


class SurrogateHeader(Header):
    kind: Literal["substitute"] = "substitute"
    training: AttackTraining


class CheckpointHeader(Header):
    kind: Literal["checkpoint"] = "checkpoint"
    identity: Fingerprint
    position: Parameters
