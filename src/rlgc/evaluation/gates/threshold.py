"""`--fail-under`: whether a run reaches a minimum kappa or F1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from rlgc.arguments import require_known, require_range
from rlgc.errors import RlgcError
from rlgc.storage.summary import AttackerScores, CleanScores, ImageLevel, Means, OutcomeMetric, Summary
from rlgc.threat_model import ATTACKERS

DEFAULT_TARGETS = ("black-box", "white-box")
METRICS: tuple[OutcomeMetric, ...] = ("kappa", "f1")


def _list_missing_attacks(summary: Summary, group: AttackerScores) -> list[str]:
    """Return the attacks of the standard suite that a gate on `group` requires, but that did not run at its epsilon."""
    from rlgc.attacks.suites import SUITES, find_attack  # This imports PyTorch, which reports do not need.

    if group.attacker == "white-box":
        # The validity warnings cover the gradient attacks, but they detect gradient masking only by comparison.
        required = ["rlgc"]
    else:
        required = [name for name in SUITES["standard"].attacks if find_attack(name, 0).attacker == group.attacker]
    completed = {name for other in summary.attackers if other.epsilon == group.epsilon for name in other.attacks}
    return [name for name in required if name not in completed]


def _describe_condition(group: AttackerScores) -> str:
    return f"{group.attacker} (epsilon {group.epsilon})" if group.epsilon else group.attacker


@dataclass(frozen=True)
class Gate:
    minimum: float
    target: str | None = None
    """`clean` or a threat model. None stands for `DEFAULT_TARGETS`."""
    metric: OutcomeMetric = "kappa"

    def __post_init__(self) -> None:
        require_range(fail_under=(self.minimum, 0, 1))
        require_known("--fail-under: the metric", [self.metric], METRICS)
        require_known("--fail-under", [] if self.target is None else [self.target], ["clean", *ATTACKERS])

    @classmethod
    def parse(cls, text: str | float) -> Gate:
        """Parse `0.5`, `f1=0.5`, `clean=0.5` or `clean:f1=0.5`."""
        subject, separator, number = str(text).rpartition("=")
        subject = subject.strip().lower()
        target, _, metric = ("", "", subject) if subject in METRICS else subject.partition(":")
        try:
            has_target = separator and subject not in METRICS
            return cls(float(number), target if has_target else None, cast(OutcomeMetric, metric or "kappa"))
        except ValueError as error:
            raise RlgcError(
                f"--fail-under {text} is not KAPPA or WHO=KAPPA, such as 0.5 or white-box=0.2, nor an F1 gate, such as "
                "f1=0.5 or white-box:f1=0.2."
            ) from error

    def _format_argument(self, target: str | None) -> str:
        subject = ":".join(filter(None, [target, None if self.metric == "kappa" else self.metric]))
        return f"{subject and subject + '='}{self.minimum:g}"

    def __str__(self) -> str:
        return f"--fail-under {self._format_argument(self.target)}"

    @property
    def targets(self) -> Sequence[str]:
        return [self.target] if self.target else DEFAULT_TARGETS

    def _describe_value(self, condition: str, scores: CleanScores | Means) -> str:
        metric_name = "F1" if self.metric == "f1" else self.metric
        return f"{condition} {metric_name} is {scores.get_metric(self.metric).value or 0:.3f}."

    def list_values(self, summary: Summary) -> list[str]:
        """Return a sentence for each mean that is compared with the minimum."""
        if self.target == "clean":
            return [self._describe_value("clean", summary.clean)]
        groups = (group for group in summary.attackers if group.attacker in self.targets)
        return [self._describe_value(f"{_describe_condition(group)} robust", group.worst_case.all) for group in groups]

    def list_failures(self, summary: Summary) -> list[str]:
        """Return the reasons why the run fails this gate. It passes if there are none."""
        if not summary.clean.found:
            return ["there is no verdict."]
        if summary.failures:
            return ["the run is incomplete."]
        return [reason for target in self.targets for reason in self._check_target(summary, target)]

    def _check_target(self, summary: Summary, target: str) -> Iterator[str]:
        line = next((line for line in summary.lines if line.who == target), None)
        if line is None:
            yield f"this run has no {target} verdict. Run its audit again."
            return
        if line.who == "clean":
            yield from self._check_metrics(summary, "clean", summary.clean, summary.clean.image_level)
        elif groups := summary.get_attacker_scores(line.who):
            for group in groups:
                yield from self._check_threat_model(summary, group)
        elif line.who == "white-box" and not self.target:
            yield f"{line.text} To gate on the black-box verdict alone, write {self._format_argument('black-box')}."
            return
        else:
            yield line.text
            return
        if line.doubts:
            yield f"the {target} verdict is weak: {line.doubts[0]}"

    def _check_threat_model(self, summary: Summary, group: AttackerScores) -> Iterator[str]:
        condition, worst_case = _describe_condition(group), group.worst_case
        yield from self._check_metrics(summary, f"{condition} robust", worst_case.all, worst_case.image_level)
        if missing := _list_missing_attacks(summary, group):
            purpose = " to rule out gradient masking" if group.attacker == "white-box" else ""
            yield f"the {condition} gate requires {', '.join(missing)}{purpose}. Run the standard suite."

    def _check_metrics(
        self, summary: Summary, condition: str, scores: CleanScores | Means, image_level: ImageLevel | None
    ) -> Iterator[str]:
        kappa, max_success_kappa = scores.kappa.value or 0, summary.settings.criterion.beaten
        if (scores.get_metric(self.metric).value or 0) < self.minimum:
            yield self._describe_value(condition, scores)
        elif kappa <= max_success_kappa < self.minimum:  # Flooding a large mask leaves a high F1.
            yield f"{condition} F1 is close to chance level: kappa is {kappa:.3f}."
        if not (summary.checks.score and image_level and summary.clean.image_level):
            return
        # TPR - FPR is Cohen's kappa of the image-level decision on balanced classes.
        true_positive_rate = image_level.forgeries_flagged.value or 0
        false_positive_rate = summary.clean.image_level.untouched_flagged.value or 0
        score_kappa = max(true_positive_rate - false_positive_rate, 0)
        if score_kappa < self.minimum:
            yield (
                f"{condition} kappa of the image-level score is {score_kappa:.3f} (true positive rate "
                f"{true_positive_rate:.0%}, false positive rate {false_positive_rate:.0%})."
            )
