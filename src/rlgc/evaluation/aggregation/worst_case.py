"""Selecting the strongest of several attacks on each image."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

from rlgc.storage.results import Result
from rlgc.threat_model import SUCCESS_OUTCOMES

CONCLUSIVE_OUTCOMES = (*SUCCESS_OUTCOMES, "missed", "framed")
"""The outcomes that a stronger attack could not make worse."""


def group_results[Key: Hashable](results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


def group_by_image(results: Iterable[Result]) -> Iterable[list[Result]]:
    return group_results(results, attrgetter("image")).values()


def get_image_level_score(row: Result, clean: bool = False) -> float:
    """Return the detector's image-level score or, without one, its predicted positive fraction."""
    score, positive_fraction = (row.clean_score, row.clean_flagged_area) if clean else (row.score, row.flagged_area)
    return (positive_fraction or 0.0) if score is None else score


def _rank_attack(row: Result) -> tuple[float, ...]:
    """Return a sort key that is lowest for the strongest attack.

    On a forgery: hidden from the score too, hidden, flooded (each by distortion), then by kappa. On an authentic
    image: by descending image-level score.
    """
    if row.kappa is None:
        return (-get_image_level_score(row),)
    if row.outcome in SUCCESS_OUTCOMES:
        positive_by_score = bool(row.flagged) and row.score is not None
        return 0, row.outcome == "flooded", positive_by_score, row.mse or 0
    return 1, max(row.kappa, 0), row.mse or 0


def select_strongest(rows: Sequence[Result]) -> Result:
    """Return the strongest attack on one image. If one failed and no other is conclusive, return the failure."""
    evaluated = [row for row in rows if row.outcome != "failed"]
    if len(evaluated) < len(rows) and not any(row.outcome in CONCLUSIVE_OUTCOMES for row in evaluated):
        return next(row for row in rows if row.outcome == "failed")
    return min(evaluated, key=_rank_attack)


def _merge_attacks(rows: Sequence[Result]) -> Result:
    if len(rows) == 1:
        return rows[0]
    strongest = select_strongest(rows)
    if strongest.kappa is None:
        return strongest
    evaluated = [row for row in rows if row.kappa is not None]
    lowest_scoring = min(evaluated, key=get_image_level_score)
    return replace(
        strongest,
        kappa=min(row.kappa or 0 for row in evaluated),
        f1=min(row.f1 or 0 for row in evaluated),
        iou=min(row.iou or 0 for row in evaluated),
        mcc=min(row.mcc or 0 for row in evaluated),
        auc=min((row.auc for row in evaluated if row.auc is not None), default=None),
        score=lowest_scoring.score,
        flagged=lowest_scoring.flagged,
        flagged_area=lowest_scoring.flagged_area,
    )


def select_worst_case(rows: Iterable[Result]) -> list[Result]:
    """Return each image's strongest row. For a forgery, each metric is replaced by its minimum over the attacks."""
    return [_merge_attacks(image_rows) for image_rows in group_by_image(rows)]
