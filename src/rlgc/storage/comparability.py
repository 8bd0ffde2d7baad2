"""The settings that must be equal for the metrics of two runs to be comparable."""

from collections.abc import Sequence
from itertools import combinations

from rlgc.storage.summary import Settings


def describe_suite(settings: Settings) -> str:
    if settings.suite:
        return f"suite {settings.suite}, version {settings.suite_version}"
    return f"attacks {', '.join(sorted(settings.attacks))}"


def _get_conditions(settings: Settings) -> dict[str, object]:
    return {
        "suite": describe_suite(settings),
        "metric": settings.metric,
        "queries": settings.queries,
        "steps": settings.steps,
        "epsilon": settings.epsilons,
        "full budget": settings.full_budget,
        "through": settings.through,
        "backbone": settings.backbone,
        "train queries": sorted(filter(None, settings.train_queries.values())),
    }


def _have_different_attack_parameters(first: Settings, second: Settings) -> bool:
    """Only the parameters that both runs recorded are compared."""
    return any(
        second.parameters.get(attack, {}).get(name, value) != value
        for attack in first.attacks
        for name, value in first.parameters.get(attack, {}).items()
    )


def find_differing_settings(runs: Sequence[Settings]) -> list[str]:
    """Return the names of the evaluation settings that are not the same in all `runs`."""
    first, *others = map(_get_conditions, runs)
    names = [name for name in first if any(other[name] != first[name] for other in others)]
    if any(_have_different_attack_parameters(*pair) for pair in combinations(runs, 2)):
        names.append("attack parameters")
    return names
