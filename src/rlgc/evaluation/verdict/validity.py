"""Validity warnings: evidence that an audit overestimates robustness. A verdict with such a warning is weak."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from rlgc.attacks.base import Attack
from rlgc.attacks.pgd import PGD, PGDHide
from rlgc.attacks.rlgc import RLGC, PolicyAttack
from rlgc.attacks.transfer import Transfer
from rlgc.storage.headers import AttackTraining
from rlgc.storage.summary import AttackerScores, Findings, Scores
from rlgc.surrogate.backbones import NO_BACKBONE
from rlgc.threat_model import Attacker, Goal

OMIT_TRAIN_QUERIES = "Omit --train-queries to train until the validation metric plateaus."
PASS_TRAIN_DATA = "Pass forgeries like the audited ones as --train-data."
RUN_STANDARD_SUITE = "Run the standard suite."


@dataclass(frozen=True)
class ValidityThresholds:
    """The field names are stored in `settings.parameters` and in the run fingerprint."""

    fewest_images: int = 10
    """The minimum number of detected forgeries."""
    fewest_episodes: int = 100
    """The minimum number of training batches of a policy, unless it made `min_training_calls`."""
    min_training_calls: int = 3200
    """The detector calls of 100 of the smallest batches, with validation. Larger batches need fewer episodes."""
    least_found_in_training: float = 0.25
    """The minimum detection rate on the policy's validation crops."""
    still_improving: float = 0.02
    """The maximum decrease of validation F1 in the last training round that counts as a plateau."""
    least_beaten: float = 0.85
    """The minimum ASR on the audited forgeries of a policy that succeeded on all its validation crops."""
    no_weakness_f1: float = 0.5
    """The validation F1 above which training counts as having found no vulnerability."""
    long_training: int = 36_000
    """The number of training queries from which a fixed budget counts as sufficient."""
    hiding_gap: float = 0.25
    """The maximum lead of the white-box evasion rate over the black-box one."""
    fewest_steps: int = 40
    """The minimum number of gradients per white-box attack."""
    masking_gap: float = 0.02
    """The maximum amount by which black-box robust kappa may lie below white-box robust kappa."""


def _get_robust_kappa(scores: Scores) -> float:
    return scores.all.kappa.value or 0.0


def _check_surrogate_origin(training: AttackTraining, is_confirmed: bool) -> Iterator[str]:
    """`is_confirmed` says that gradient attacks hide hardly more forgeries."""
    origin = training.surrogate
    if origin and origin.unavailable:
        yield (
            f"the pretrained backbones {', '.join(origin.unavailable)} could not be downloaded for the surrogate "
            "model. Allow access to Hugging Face or fill its cache, and audit again with a new --out."
        )
    if origin and origin.is_over_budget:
        yield "the images are too large to select a backbone for the surrogate model. Pass --tile or --backbone."
    if origin and origin.matches and not origin.backbone and not is_confirmed:
        yield "no backbone of the surrogate model matched the detector. If it has one, name it with --backbone."


@dataclass(frozen=True)
class ValidityChecker:
    """Each warning is a clause that completes "The verdict is weak: "."""

    findings: Findings
    attacks: Sequence[Attack]
    thresholds: ValidityThresholds

    def list_shared_warnings(self) -> list[str]:
        """Return the warnings that apply to every verdict line."""
        detected_count, min_count = self.findings.clean.found, self.thresholds.fewest_images
        warnings = [hint[0].lower() + hint[1:] for hint in self.findings.checks.hints]
        if detected_count < min_count:
            warnings.insert(
                0, f"it is based on only {detected_count} detected forgeries. At least {min_count} are required."
            )
        return warnings

    def list_warnings(self, attacker: Attacker) -> list[str]:
        """Return the warnings that apply only to the verdict line of `attacker`."""
        if attacker == "everyday":
            return []
        check = self._check_black_box if attacker == "black-box" else self._check_white_box
        groups = filter(self._could_decrease, self.findings.get_attacker_scores(attacker))
        return list(dict.fromkeys(warning for group in groups for warning in check(group)))

    def _could_decrease(self, group: AttackerScores) -> bool:
        """Return whether a stronger attack could still change the verdict."""
        scores = group.worst_case
        # Undetected forgeries count towards robust kappa too, so an ASR of 100% does not imply that it is low.
        has_kappa_left = not self.findings.settings.criterion.is_success(_get_robust_kappa(scores))
        return bool(scores.survived or scores.degraded or has_kappa_left or self._count_evaded(scores) < scores.hidden)

    def _count_evaded(self, scores: Scores) -> int:
        """Return the number of forgeries that are hidden from the map and from the score, if there is one."""
        return scores.image_level.evaded if self.findings.checks.score and scores.image_level else scores.hidden

    def _find_scores(self, attacker: Attacker, epsilon: int | None) -> AttackerScores | None:
        return next((group for group in self.findings.get_attacker_scores(attacker) if group.epsilon == epsilon), None)

    def _check_black_box(self, group: AttackerScores) -> Iterator[str]:
        learned = {attack.policy_kind: attack.name for attack in reversed(self.attacks) if isinstance(attack, RLGC)}
        if "rlgc" not in learned:
            yield f"rlgc did not run, and the other attacks miss vulnerabilities that it finds. {RUN_STANDARD_SUITE}"
            return
        learned_asr = sum(group.attacks[name].beaten.value or 0 for name in learned.values())
        for attack in self.attacks:
            is_baseline = attack.attacker == "black-box" and not isinstance(attack, PolicyAttack | Transfer)
            if is_baseline and (group.attacks[attack.name].beaten.value or 0) > learned_asr:
                yield f"the simple {attack.name} attack has a higher ASR than rlgc, which has missed a vulnerability."
        trainings = self.findings.get_trainings(learned["rlgc"], group.epsilon)
        if not trainings:
            yield "the policy was not adapted to this detector. Pass --train-queries above 0."
        surrogate_trainings = self.findings.get_surrogate_trainings(learned["rlgc"], group.epsilon)
        for training in trainings:
            yield from self._check_training(training, group, bool(surrogate_trainings))
        for training in surrogate_trainings:
            yield from _check_surrogate_origin(training, self._white_box_hides_more(group) is False)
        if "rlgc-flood" not in learned:
            yield f"rlgc-flood did not run, and some detectors fail only by false positives. {RUN_STANDARD_SUITE}"

    def _is_too_short(self, training: AttackTraining) -> bool:
        has_few_episodes = training.log[-1].episodes < self.thresholds.fewest_episodes
        return has_few_episodes and training.cost.images < self.thresholds.min_training_calls

    def _check_training(self, training: AttackTraining, group: AttackerScores, has_surrogate: bool) -> Iterator[str]:
        thresholds, last_row = self.thresholds, training.log[-1]
        if training.validation_crops and last_row.validation_found >= thresholds.least_found_in_training:
            yield from self._check_stop_reason(training, group, has_surrogate)
        elif training.stopped == "budget" and not training.validation_crops:
            yield f"the training budget was too small to validate the policy. {OMIT_TRAIN_QUERIES}"
        elif self._is_too_short(training):
            yield f"the images are so large that the policy trained for only {last_row.episodes} batches. Pass --tile."
        else:
            yield (
                f"only {last_row.validation_found:.0%} of the policy's training forgeries are detected, so it had "
                f"little reward signal. {PASS_TRAIN_DATA}"
            )

    def _check_stop_reason(self, training: AttackTraining, group: AttackerScores, has_surrogate: bool) -> Iterator[str]:
        white_box_hides_more = self._white_box_hides_more(group)
        reserved_queries = max(self.findings.settings.surrogate_queries.values(), default=0)
        match training.stopped:
            case "beaten" if (group.worst_case.beaten.value or 0) < self.thresholds.least_beaten:
                yield (
                    "the policy succeeded on all its validation forgeries, but does not generalize to the audited "
                    f"ones. {PASS_TRAIN_DATA}"
                )
            case "ceiling" if not has_surrogate:
                yield "the policy was still improving when its training reached the maximum query budget."
            case "levelled" | "ceiling" if white_box_hides_more:
                yield "gradient attacks hide many more forgeries, so training has missed a vulnerability."
            case "budget" if training.cost.queries + reserved_queries < self.thresholds.long_training:
                yield from self._check_short_training(training, group)
        if self.findings.settings.backbone == NO_BACKBONE and white_box_hides_more is None:
            yield "rlgc had no surrogate model, which it needs against pretrained backbones. Omit --backbone none."

    def _white_box_hides_more(self, group: AttackerScores) -> bool | None:
        """Return None if there is no valid white-box result to compare with."""
        white_box = self._find_scores("white-box", group.epsilon)
        if white_box is None or any(self._check_white_box(white_box)):
            return None
        white_box_rate, black_box_rate = (
            self._count_evaded(scores) / max(scores.found, 1) for scores in (white_box.worst_case, group.worst_case)
        )
        return white_box_rate - black_box_rate > self.thresholds.hiding_gap

    def _check_short_training(self, training: AttackTraining, group: AttackerScores) -> Iterator[str]:
        thresholds, episodes = self.thresholds, training.log[-1].episodes
        running_min_f1 = list(accumulate((row.validation_f1 for row in training.log), min))
        missed_vulnerability = self._white_box_hides_more(group)
        if missed_vulnerability is None:
            missed_vulnerability = running_min_f1[-1] > thresholds.no_weakness_f1
        if self._is_too_short(training):
            yield f"the policy trained for only {episodes} batches. {OMIT_TRAIN_QUERIES}"
        elif running_min_f1[-2] - running_min_f1[-1] > thresholds.still_improving:
            yield f"the policy was still improving when its training ended. {OMIT_TRAIN_QUERIES}"
        elif missed_vulnerability:
            yield f"the policy may have missed a vulnerability that longer training finds. {OMIT_TRAIN_QUERIES}"

    def _check_white_box(self, group: AttackerScores) -> Iterator[str]:
        thresholds, steps = self.thresholds, self.findings.settings.steps or 0
        black_box = self._find_scores("black-box", group.epsilon)
        masking_bound = _get_robust_kappa(group.worst_case) - thresholds.masking_gap
        if self.findings.checks.gradients == "vanishing":
            yield "the detector's gradients vanish (as after rounding), so gradient attacks are uninformative."
        elif black_box and _get_robust_kappa(black_box.worst_case) < masking_bound:
            yield "black-box attacks reached a lower robust kappa than gradients, which indicates gradient masking."
        pgd_goals = {attack.goal for attack in self.attacks if type(attack) in (PGD, PGDHide)}
        if self.findings.checks.score and Goal.EVASION not in pgd_goals:
            yield f"pgd-hide did not run, and pgd does not attack the image-level score. {RUN_STANDARD_SUITE}"
        if Goal.MIN_KAPPA not in pgd_goals:
            yield f"pgd did not run, and the other gradient attacks are weaker. {RUN_STANDARD_SUITE}"
        elif steps < thresholds.fewest_steps:
            yield f"{steps} gradients are too few. Pass --steps {thresholds.fewest_steps} or more."
