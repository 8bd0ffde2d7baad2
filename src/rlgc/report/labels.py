"""The display names and colors that all report formats share."""

from rlgc.storage.summary import AttackerGroup, AttackerScores, OutcomeMetric, Summary

WORST_CASE = "worst case"
METRIC_NAMES: dict[OutcomeMetric, str] = {"kappa": "kappa", "f1": "F1"}
THREAT_MODELS: dict[AttackerGroup, tuple[str, str]] = {
    "everyday": ("Everyday", "Common corruptions: JPEG, resizing, blur and noise"),
    "black-box": ("Black-box", "The attacker can query the detector a few times"),
    "white-box": ("White-box", "The attacker has the weights and gradients"),
    "any": ("All attacks", "The worst case on each image"),
}
"""The title and the description of each group of attacks, in report order."""
COLORS = ("#c2185b", "#1565c0", "#f57c00", "#00897b", "#5e35b1", "#8d6e63", "#9e9d24", "#607d8b", "#64b5f6", "#212121")


def get_metric_name(summary: Summary, capitalize: bool = False) -> str:
    name = METRIC_NAMES[summary.settings.metric]
    return name[0].upper() + name[1:] if capitalize else name


def get_title(attacker: AttackerGroup) -> str:
    return THREAT_MODELS[attacker][0]


def append_epsilon(name: str, summary: Summary, group: AttackerScores) -> str:
    """Return `name`, followed by the epsilon of `group` if the run has several."""
    return f"{name}, epsilon {group.epsilon}" if group.epsilon and len(summary.settings.epsilons) > 1 else name
