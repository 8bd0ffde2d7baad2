"""The contribution of each part of the paired learner, on forgeries of the validation photos."""

from dataclasses import replace
from functools import partial
from typing import Any

from common import COST_COLUMNS, WORK, forge_validation_data, format_cost_cells, load_detector, print_table, run_audit

import rlgc
from rlgc.data.synthesis.embedded import build_training_forgeries
from rlgc.learning.paired.exploration import Exploration
from rlgc.learning.paired.learner import PairedLearner
from rlgc.learning.policy import PAIRED, Policy

DETECTOR = "zoo-unet"
TRAIN_QUERIES = 6000


def override_exploration(**overrides: Any) -> dict[str, PairedLearner]:
    return {"learner": PairedLearner(exploration=replace(PairedLearner().exploration, **overrides))}


VARIANTS: dict[str, dict[str, Any]] = {
    "The full learner": {},
    "From scratch": {"policy": Policy.untrained(PAIRED)},
    "Only independent noise": {"learner": PairedLearner(exploration=Exploration(pixel=0.7, pattern=0, feature=0))},
    "No feature projection noise": override_exploration(feature=0),
    "No pattern noise": override_exploration(pattern=0),
    "One feature projection per crop": override_exploration(feature_block=64),
    "No feature whitening": override_exploration(ridge=1e4),
    "No advantage normalization": {"learner": PairedLearner(normalise=False)},
    "No advantage averaging over neighbors": {"learner": PairedLearner(neighbourhood=1)},
}
"""The keywords of `rlgc.train_policy` for each variant."""


def evaluate_variant(label: str, options: dict[str, Any]) -> list[str]:
    detector, policy_path = load_detector(DETECTOR), WORK / f"{label}.safetensors"
    training_data = build_training_forgeries()
    policy = rlgc.train_policy(detector, training_data, policy_path, train_queries=TRAIN_QUERIES, **options)
    load_data = partial(forge_validation_data, "validation", count=60, seed=2)
    summary = run_audit(label, DETECTOR, load_data, attacks="rlgc", policy=policy)
    return format_cost_cells(summary.attacks["rlgc"])


def main() -> None:
    rows = ([title, *evaluate_variant(f"ablation-{index}", VARIANTS[title])] for index, title in enumerate(VARIANTS))
    print_table(f"Ablation on `{DETECTOR}`, {TRAIN_QUERIES} training queries", ["Variant", *COST_COLUMNS], rows)
