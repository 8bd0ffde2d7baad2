"""Trains the paper's policies against IID-Net, and plots their learning curves."""

import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import matplotlib
from common import HERE, WORK, load_classical_training_data, load_detector
from matplotlib.figure import Figure

import rlgc
from rlgc.learning.paper.learner import REPAIRED_LEARNER, PaperLearner
from rlgc.learning.policy import Policy
from rlgc.report.figures import METADATA, STYLE
from rlgc.report.labels import COLORS

DETECTOR = "iidnet"
ENCODER = "efficientnet_b1.ra4_e3600_r240_in1k"
TRAIN_QUERIES, CROP_SIZE = 8000, 64
REPAIRED = "repaired, compact"
COMMITTED_POLICY = HERE / "policies" / "paper-iidnet.safetensors"
"""The policy `REPAIRED`. If this file is deleted, it comes from a training under WORK."""
PLOTTED_COLUMNS = {
    "validation_f1": "Validation F1 under attack",
    "entropy": "Entropy, nats",
    "zero_action_fraction": "Fraction of zero actions",
    "advantage_snr": "SNR of the policy gradient",
}


@dataclass(frozen=True)
class Variant:
    method: str
    network: str = "compact"
    learner: PaperLearner | None = None


VARIANTS = {
    "published, compact": Variant("paper"),
    REPAIRED: Variant("paper-repaired"),
    "repaired, EfficientNet": Variant("paper-repaired", "efficientnet"),
}
ABLATIONS = {
    "independent sampling": Variant("paper-repaired", learner=replace(REPAIRED_LEARNER, sampling_period=0)),
}
"""`REPAIRED`, with one change undone."""


def to_file_stem(label: str) -> str:
    return "paper-" + label.lower().replace(",", "").replace(" ", "-")


@cache
def load_or_train_policy(label: str) -> Policy:
    """Return the policy of the variant `label`. A finished training under WORK is reused."""
    if label == REPAIRED and COMMITTED_POLICY.exists():
        return rlgc.load_policy(COMMITTED_POLICY)
    variant, path = (VARIANTS | ABLATIONS)[label], WORK / f"{to_file_stem(label)}.safetensors"
    policy = rlgc.train_policy(
        load_detector(DETECTOR),
        load_classical_training_data(),
        path,
        method=variant.method,
        network=variant.network,
        encoder=ENCODER if variant.network == "efficientnet" else None,
        learner=variant.learner,
        crop=CROP_SIZE,
        train_queries=TRAIN_QUERIES,
    )
    if label == REPAIRED:
        COMMITTED_POLICY.parent.mkdir(exist_ok=True)
        shutil.copy(path, COMMITTED_POLICY)
    return policy


@matplotlib.rc_context(STYLE)
def plot_learning_curves(policies: dict[str, Policy], path: Path) -> None:
    figure = Figure((8, 2.3), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, len(PLOTTED_COLUMNS)), PLOTTED_COLUMNS.items(), strict=True):
        for color, (label, policy) in zip(COLORS, policies.items(), strict=False):
            assert policy.training
            rows = [row for row in policy.training.log if getattr(row, column) is not None]
            queries, values = [row.queries for row in rows], [getattr(row, column) for row in rows]
            axes.plot(queries, values, color=color, label=label, marker="o", markersize=2, linewidth=1.2)
        axes.set(title=title, xlabel="Training queries", xlim=(0, TRAIN_QUERIES))
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata=METADATA["svg"])
