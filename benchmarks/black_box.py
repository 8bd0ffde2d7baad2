"""The attack success rate, query cost and distortion of `rlgc`, beside baseline attacks."""

from collections.abc import Iterator

from art_square import QUERY_BUDGET, format_art_cells
from common import COST_COLUMNS, format_cost_cells, print_table, run_audit

DETECTORS = ("sturdy", "hardened")
ATTACKS = ("rlgc", "square", "noise", "pgd-hide")
IFGSM_STEPS = QUERY_BUDGET - 1
"""As many as the queries that a black-box attack has left after the clean image."""


def iterate_attack_rows(name: str) -> Iterator[list[str]]:
    adapted = run_audit(f"peers-{name}", name, attacks=ATTACKS)
    for attack, scores in adapted.attacks.items():
        yield [f"`{attack}`", *format_cost_cells(scores)]
    untrained = run_audit(f"untrained-{name}", name, attacks=["rlgc", "ifgsm-mask"], train_queries=0, steps=IFGSM_STEPS)
    yield ["`rlgc`, with no training queries", *format_cost_cells(untrained.attacks["rlgc"])]
    yield ["`ifgsm-mask`", *format_cost_cells(untrained.attacks["ifgsm-mask"])]
    yield ["ART's Square Attack", *format_art_cells(name)]


def main() -> None:
    for name in DETECTORS:
        print_table(f"Against `{name}`", ["Attack", *COST_COLUMNS], iterate_attack_rows(name))
