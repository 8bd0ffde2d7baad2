"""Named, versioned sets of attacks, so that results are comparable."""

import copy
from dataclasses import dataclass, replace

from rlgc.arguments import require_known
from rlgc.attacks import ATTACKS
from rlgc.attacks.base import Attack, CorruptionAttack
from rlgc.data.corruptions import CORRUPTION_TYPES, parse_corruption, to_imdlbenco_variant

DEFAULT_STEPS = 80


@dataclass(frozen=True)
class Suite:
    version: int
    """Incremented by any change, to the list or to an attack, that could alter a result."""
    attacks: tuple[str, ...]
    full_budget: bool = False
    steps: int = DEFAULT_STEPS
    imdlbenco_variants: bool = False
    """Whether its corruptions reproduce IMDLBenCo's pixels."""


def _name_levels(kind: str, *levels: int) -> tuple[str, ...]:
    return tuple(f"{kind}-{level}" for level in levels)


SUITES = {
    "standard": Suite(
        4,
        (
            *_name_levels("jpeg", 95, 90, 75, 50),
            *_name_levels("resize", 75, 50),
            *_name_levels("blur", 3, 7),
            *_name_levels("gaussian", 3, 23),
            *("rlgc", "rlgc-flood", "noise", "stripes", "pgd", "pgd-hide"),
        ),
    ),
    "paper": Suite(
        4,
        ("rlgc-paper", "noise", "stripes", "square", "surfree", "learned-noise", "transfer", "fgsm", "ifgsm"),
        full_budget=True,
        steps=10,
    ),
    "sweep": Suite(
        2,
        _name_levels("jpeg", *range(100, 49, -10))
        + _name_levels("blur", *range(3, 24, 4))
        + _name_levels("gaussian", *range(3, 24, 4)),
        imdlbenco_variants=True,
    ),
}


def _replace_registered_name(attack: Attack) -> Attack:
    """Rename an attack that has a registered attack's name but another type, because gates require attacks by name."""
    registered = ATTACKS.get(attack.name)
    if registered is None or type(attack) is type(registered):
        return attack
    name = type(attack).__name__ if isinstance(attack, type(registered)) else f"custom-{attack.name}"
    renamed = copy.copy(attack)  # `replace` would call the subclass's constructor, whose parameters are unknown.
    object.__setattr__(renamed, "name", name)
    return renamed


def find_attack(attack: str | Attack, seed: int, imdlbenco_variants: bool = False) -> Attack:
    if isinstance(attack, Attack):
        return _replace_registered_name(attack)
    if corruption := parse_corruption(attack, seed):
        return CorruptionAttack(corruption.name, to_imdlbenco_variant(corruption) if imdlbenco_variants else corruption)
    require_known("--attack", [attack], [*ATTACKS, *(f"{kind}-LEVEL" for kind in CORRUPTION_TYPES)])
    return replace(ATTACKS[attack], name=attack)
