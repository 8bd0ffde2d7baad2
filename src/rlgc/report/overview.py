"""The cards at the top of the HTML report: one for each verdict line."""

from dataclasses import dataclass
from typing import Literal

from rlgc.report.labels import THREAT_MODELS
from rlgc.storage.summary import AttackerScores, Scores, Summary, VerdictLine

MIN_DEFEATED_ASR = 0.5

type CardState = Literal["clean", "robust", "degraded", "defeated", "absent"]
"""The CSS class of a card."""


@dataclass(frozen=True)
class Card:
    title: str
    description: str
    text: str
    state: CardState = "absent"
    value: float | None = None
    """The clean or robust value of the run's metric."""
    cost: str = ""
    is_weak: bool = False


def _rank_attack(scores: Scores) -> tuple[float, ...]:
    """Return a sort key that is lowest for the most hidden, then the most flooded, then the least distortion."""
    return -scores.hidden, -scores.flooded, scores.on_found.mse.value or 0


def _describe_cost(summary: Summary, group: AttackerScores) -> str:
    """Describe the cost of the strongest attack in `group`, if it has any success."""
    name, scores = min(group.attacks.items(), key=lambda item: _rank_attack(item[1]))
    if not scores.beaten.value:
        return ""
    effect = f"{name} alone hides {scores.hidden}" if scores.hidden else f"{name} alone floods {scores.flooded}"
    if group.attacker == "everyday":
        return f"{effect}, with no access to the detector."
    means = scores.on_found
    budget = f"{means.gradients.value:.1f} gradients" if means.gradients.value else f"{means.queries.value:.1f} queries"
    if summary.settings.full_budget:  # The attack may have succeeded much earlier.
        budget = f"its full budget of {budget}"
    perturbation = f"an RMS perturbation of {means.rms_in_mask.value:.1f}/255 in the mask"
    trainings = summary.get_trainings(name, group.epsilon) + summary.get_surrogate_trainings(name, group.epsilon)
    training_calls = sum(training.cost.images for training in trainings)
    training = f", after {training_calls:,} detector calls for training" if training_calls else ""
    return f"{effect}, with {budget} per image and {perturbation}{training}."


def _classify_state(worst_case: Scores, is_weak: bool) -> CardState:
    if (worst_case.beaten.value or 0) >= MIN_DEFEATED_ASR:
        return "defeated"
    has_new_false_positives = worst_case.image_level and worst_case.image_level.framed
    return "degraded" if worst_case.survived < worst_case.found or has_new_false_positives or is_weak else "robust"


def build_card(summary: Summary, line: VerdictLine) -> Card:
    metric = summary.settings.metric
    if line.who == "clean":
        state: CardState = "clean" if summary.clean.found else "absent"
        return Card("No attack", "The clean forgeries", line.text, state, summary.clean.get_metric(metric).value)
    title, description = THREAT_MODELS[line.who]
    group = summary.headline.get(line.who)
    if group is None or not summary.clean.found:
        return Card(title, description, line.text)
    is_weak = bool(line.doubts)
    state = _classify_state(group.worst_case, is_weak)
    robust_value = group.worst_case.all.get_metric(metric).value
    return Card(title, description, line.text, state, robust_value, _describe_cost(summary, group), is_weak)
