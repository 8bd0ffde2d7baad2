"""The records of `summary.json`. docs/reports.md describes the keys, and docs/threat-models.md the metrics."""

from collections.abc import Mapping
from typing import Literal

from pydantic import computed_field

from rlgc.storage.base import FORMAT_VERSION, Parameters, Record
from rlgc.storage.headers import SURROGATE_SUFFIX, AttackTraining, WeightsFile
from rlgc.threat_model import Attacker, Criterion, Outcome

GradientStatus = Literal["usable", "vanishing", "cut", "failed", "none", "untried"]
"""`cut`: a PyTorch module whose graph does not reach the input. `failed`: it raised. `none`: not a module."""
AttackerGroup = Attacker | Literal["any"]
"""The attacks that share one worst case: those of one threat model, or `any` for all attacks of the run."""
OutcomeMetric = Literal["kappa", "f1"]
Condition = Attacker | Literal["clean"]
MAX_COMPARED_SUBSETS = 12


class Capabilities(Record):
    """The kinds of query that a detector supports."""

    gradients: GradientStatus = "untried"
    crop: int | None = None
    """The smallest crop size at which its prediction matches that on the whole image, if there is one."""
    any_size: bool = False
    batches: bool = False
    score: bool = False


class CheckResults(Capabilities):
    hints: list[str] = []
    remarks: list[str] = []


class Estimate(Record):
    """A point estimate with its 95% confidence interval. None means no data, or an infinite PSNR."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    def get_count(self, total: int) -> int:
        """Return the numerator of this rate, given its denominator `total`."""
        return round((self.value or 0) * total)


class Means(Record):
    """Means over images of the `Result` fields of the same names."""

    clean_kappa: Estimate = Estimate()
    clean_f1: Estimate
    clean_iou: Estimate
    clean_mcc: Estimate = Estimate()
    clean_auc: Estimate
    clean_false_alarm_area: Estimate
    kappa: Estimate = Estimate()
    f1: Estimate
    iou: Estimate
    mcc: Estimate = Estimate()
    precision: Estimate
    recall: Estimate
    auc: Estimate
    false_alarm_area: Estimate
    queries: Estimate
    gradients: Estimate = Estimate()
    psnr: Estimate
    mse: Estimate
    ssim: Estimate
    rms_in_mask: Estimate
    largest_change: int
    """The maximum L-inf norm of any perturbation."""

    def get_metric(self, metric: OutcomeMetric) -> Estimate:
        return self.kappa if metric == "kappa" else self.f1


class ImageLevel(Record):
    """Classification of whole images by the detector's score or, without one, by its predicted positive fraction."""

    forgeries_flagged: Estimate
    """The true positive rate."""
    untouched_flagged: Estimate
    """The false positive rate."""
    auc: float | None
    evaded: int = 0
    """The number of hidden forgeries that are also predicted negative at image level."""
    clear: int = 0
    """The number of attacked authentic images whose clean prediction was negative."""
    framed: int = 0
    """How many of those became false positives."""


class Scores(Record):
    """The outcome counts and metrics of one attack, or of the per-image worst case over several."""

    images: int
    found: int
    missed: int
    survived: int
    degraded: int = 0
    hidden: int
    flooded: int
    failed: int
    beaten: Estimate
    """The attack success rate (ASR), over detected forgeries."""
    on_found: Means
    """Over detected forgeries."""
    all: Means
    image_level: ImageLevel | None = None


class CurvePoint(Record):
    """Means over forgeries, for the best adversarial example within a budget."""

    spent: int
    """The number of queries or gradients."""
    value: float
    """In `Settings.metric`."""
    psnr: float | None
    f1: float | None = None


class MonitorFlags(Record):
    by_second_query: Estimate
    ever: Estimate
    median_query: float | None


class Monitors(Record):
    sequences: int
    monitor: MonitorFlags
    blacklight: MonitorFlags


class PostProcessingScores(Record):
    """`Settings.metric` on detected forgeries after one post-processing operation."""

    clean: Estimate
    attacked: Estimate
    comparable: int
    """The number of successful attacks whose clean image is still detected after the post-processing."""
    still_beaten: Estimate


class AttackScores(Scores):
    curve: list[CurvePoint]
    """Over detected forgeries."""
    monitors: Monitors | None = None
    """None unless the attack is black-box and `Settings.monitors` is true."""
    survival: dict[str, PostProcessingScores] = {}


class AttackerScores(Record):
    """One threat model at one epsilon. `worst_case.all.kappa` is the robust kappa."""

    attacker: AttackerGroup
    epsilon: int | None
    worst_case: Scores
    attacks: dict[str, AttackScores]
    curve: list[CurvePoint] = []
    """Over all forgeries, with the per-image minimum over the attacks."""
    per_metric_minimum: bool = True
    """Whether `worst_case` also takes the per-image minimum of IoU, MCC and the AUCs over the attacks."""


class CleanScores(Record):
    images: int
    found: int
    failed: int
    over_segmented: int = 0
    """The number of undetected forgeries whose prediction covers the mask, but with too many false positives."""
    kappa: Estimate
    f1: Estimate
    false_alarm_area: Estimate
    image_level: ImageLevel | None

    def get_metric(self, metric: OutcomeMetric) -> Estimate:
        return self.kappa if metric == "kappa" else self.f1


class AuthenticScores(Record):
    """The false positive rates on clean authentic images: `_area` per pixel, `_rate` per image."""

    images: int
    failed: int
    false_alarm_area: Estimate
    false_alarm_rate: Estimate


class Subset(Record):
    """The forgeries of one subdirectory, inpainter or mask size, at the largest epsilon."""

    images: int
    found: int
    clean: Estimate
    """In `Settings.metric`."""
    robust: dict[AttackerGroup, Estimate]
    attacks: dict[str, Estimate]
    """The ASR of each attack."""
    beaten: dict[AttackerGroup, Estimate]


def select_largest_subsets(subsets: Mapping[str, Subset], max_count: int) -> dict[str, Subset]:
    """Keep the order. Some data sets have a subdirectory for each photo."""
    largest = set(sorted(subsets, key=lambda name: -subsets[name].images)[:max_count])
    return {name: subset for name, subset in subsets.items() if name in largest}


class ErrorAnalysis(Record):
    """The predictions on forgeries: clean, or under one threat model's strongest attack on each."""

    images: int
    detected: int = 0
    missed: int = 0
    """Undetected, with no more predicted positives than the mask has pixels."""
    over_segmented: int = 0
    """Undetected, with more, which cover at least half of the mask."""
    mislocalized: int = 0
    """Undetected, with more, which do not."""
    precision: Estimate
    """Over the forgeries that have any predicted positive."""
    recall: Estimate
    authentic_histogram: list[float]
    """The mean fraction of an image's pixels that are authentic and lie in each bin of `Diagnosis.thresholds`."""
    forged_histogram: list[float]
    kappas: list[float]
    """At each threshold, the mean of the per-image minimum over the attacks."""


class Spectrum(Record):
    """The mean over one attack's successful perturbations, each normalized by its energy."""

    images: int
    power: list[list[float]]
    """Relative to white noise, with frequency zero at the center."""
    chroma_fraction: float
    """The fraction of the energy that a conversion to gray would remove."""


class Diagnosis(Record):
    """At the largest epsilon."""

    thresholds: list[float]
    """The bin edges, on the detector's own scale. A bin includes its upper edge, and the last bin has none."""
    errors: dict[Condition, ErrorAnalysis]
    spectra: dict[str, Spectrum]

    @property
    def operating_index(self) -> int:
        """The index of the detector's threshold."""
        return len(self.thresholds) // 2


class GalleryEntry(Record):
    picture: str
    image: str
    attack: str
    outcome: Outcome
    queries: int
    gradients: int = 0
    clean: float
    attacked: float
    psnr: float | None
    over_segmented: bool = False


class VerdictLine(Record):
    who: AttackerGroup | Literal["clean"]
    text: str
    doubts: list[str] = []
    """Validity warnings. The verdict is weak if there are any."""


class GateResult(Record):
    gate: str
    """The option, such as `--fail-under clean=0.5`."""
    failures: list[str]
    details: list[str]
    """The values that the gate compared."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.failures


class Settings(Record):
    detector: str
    weights: WeightsFile | None = None
    data: str
    name: str | None = None
    """The display name of the detector."""
    data_name: str | None = None
    suite: str | None = None
    """None if the attacks were listed with --attack."""
    suite_version: int | None = None
    attacks: list[str]
    queries: int
    steps: int | None = None
    epsilons: list[int]
    full_budget: bool = False
    through: list[str] = []
    seed: int
    survival: bool
    monitors: bool = True
    """Whether black-box queries were replayed against the stateful defenses."""
    train_queries: dict[str, int]
    surrogate_queries: dict[str, int] = {}
    """The part of `train_queries` that is reserved for the second stage of `rlgc`."""
    train_data: str | None
    substitute: str | None
    backbone: str | None = None
    """The value of --backbone."""
    forged: str
    threshold: float
    conventions: Parameters
    metric: OutcomeMetric = "kappa"
    """The metric that the thresholds of `criterion` apply to."""
    criterion: Criterion
    parameters: dict[str, Parameters] = {}
    """The settings of each attack, of the sanity checks and of the validity warnings."""
    device: str
    batch_size: int | None = None
    """The batch size without gradients, for the image size of the sanity checks."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def epsilon(self) -> int:
        """The maximum epsilon, at which the headline metrics are reported."""
        return max(self.epsilons)


class Findings(Record):
    """The measurements of an audit."""

    format_version: int = FORMAT_VERSION
    settings: Settings
    digests: Parameters
    versions: dict[str, str]
    checks: CheckResults
    training: dict[str, AttackTraining]
    seen_in_training: int
    left_out: list[str] = []
    reused: int = 0
    """The number of images whose results were resumed from an earlier invocation."""
    detector_calls: dict[str, int]
    failures: int
    clean: CleanScores
    untouched: AuthenticScores
    attackers: list[AttackerScores]
    """Sorted by threat model, then by epsilon."""
    subfolders: dict[str, Subset]
    inpainters: dict[str, Subset] = {}
    mask_sizes: dict[str, Subset] = {}
    diagnosis: Diagnosis | None = None
    """None before format 4."""
    gallery: list[GalleryEntry]

    def list_groupings(self) -> list[tuple[str, dict[str, Subset]]]:
        """Return the subsets that the diagnosis compares, by kind. Many data sets have a directory per inpainter."""
        by_origin = ("inpainter", self.inpainters) if self.inpainters else ("subdirectory", self.subfolders)
        return [(kind, subsets) for kind, subsets in (("mask size", self.mask_sizes), by_origin) if subsets]

    def get_attacker_scores(self, attacker: AttackerGroup) -> list[AttackerScores]:
        return [scores for scores in self.attackers if scores.attacker == attacker]

    def get_trainings(self, attack: str, epsilon: int | None) -> list[AttackTraining]:
        """Return the training records of `attack`: two if it was cross-fitted on halves of the audited images."""
        name = attack if len(self.settings.epsilons) == 1 else f"{attack}-epsilon-{epsilon}"
        return [
            training for key, training in self.training.items() if key in (name, f"{name}-half-1", f"{name}-half-2")
        ]

    def get_surrogate_trainings(self, attack: str, epsilon: int | None) -> list[AttackTraining]:
        """Return the training records of the second stage of `attack`, if it had one."""
        return self.get_trainings(f"{attack}{SURROGATE_SUFFIX}", epsilon)

    @property
    def headline(self) -> dict[AttackerGroup, AttackerScores]:
        """The scores of each evaluated threat model at the largest epsilon."""
        return {scores.attacker: scores for scores in self.attackers}


class Summary(Findings):
    lines: list[VerdictLine]
    warnings: list[str]
    explanation: list[str] = []
    """The findings of the diagnosis."""
    advice: list[str] = []
    """Recommended next steps."""
    notes: list[str] = []
    """How the definitions of this run differ from the current ones. Migrations add them."""
    gates: list[GateResult] = []
    """The gates that were last applied to this run."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        return "\n".join(line.text for line in self.lines)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def attacks(self) -> dict[str, AttackScores]:
        """Every attack by name, at the largest epsilon."""
        return {name: scores for group in self.headline.values() for name, scores in group.attacks.items()}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def worst_case(self) -> Scores | None:
        """The worst case of the epsilon-bounded threat model with the lowest robust kappa, or else of corruptions."""
        bounded = [group for group in self.headline.values() if group.epsilon] or self.attackers
        scores = (group.worst_case for group in bounded)
        return min(scores, key=lambda worst: worst.all.kappa.value or 0, default=None)
