"""Upgrading records of earlier formats in memory. No other module knows those formats, and files are never changed."""

from typing import Any

from rlgc.storage.base import FORMAT_VERSION
from rlgc.storage.results import NO_ATTACK

type Json = dict[str, Any]

POOLED_ATTACKS = "any"
FORMAT_1_FLAGGED_AREA = 0.01
FORMAT_1_NOTE = (
    "This run has format version 1: its outcomes are defined by F1 instead of kappa, it counts degraded forgeries as "
    "survived, and it takes one worst case over all its attacks."
)


def _upgrade_attack_from_1(scores: Json) -> Json:
    curve = [{"spent": point["query"], "value": point["f1"], "psnr": point["psnr"]} for point in scores["curve"]]
    survival = {name: _add_clean_and_attacked(after) for name, after in scores["survival"].items()}
    return scores | {"curve": curve, "survival": survival}


def _upgrade_subset_from_1(scores: Json) -> Json:
    return scores | {"clean": scores["clean_f1"], "robust": {}, "beaten": {POOLED_ATTACKS: scores["beaten"]}}


def _add_clean_and_attacked(scores: Json) -> Json:
    return scores | {"clean": scores["clean_f1"], "attacked": scores["f1"]}


def _upgrade_summary_from_1(summary: Json) -> Json:
    """Format 1 defined outcomes by F1, and took one worst case over all attacks."""
    settings, worst_case = summary["settings"], summary["worst_case"]
    criterion = {"found": settings["found_f1"], "beaten": settings["beaten_f1"]}
    attacks = {name: _upgrade_attack_from_1(scores) for name, scores in summary["attacks"].items()}
    clean = {"f1": worst_case["all"]["clean_f1"], "false_alarm_area": worst_case["all"]["clean_false_alarm_area"]}
    pooled = {"attacker": POOLED_ATTACKS, "epsilon": settings["epsilon"], "worst_case": worst_case, "attacks": attacks}
    return summary | {
        "settings": settings | {"epsilons": [settings["epsilon"]], "metric": "f1", "criterion": criterion},
        "clean": worst_case | clean | {"kappa": {}, "image_level": None},
        "attackers": [pooled],
        "subfolders": {name: _upgrade_subset_from_1(scores) for name, scores in summary["subfolders"].items()},
        "gallery": [_add_clean_and_attacked(entry) for entry in summary["gallery"]],
        "lines": [{"who": POOLED_ATTACKS, "text": summary["verdict"]}],
        "notes": [FORMAT_1_NOTE],
    }


def _upgrade_summary_from_2(summary: Json) -> Json:
    """Up to format 2, a worst case took IoU, MCC and AUC from the successful attack with the least distortion."""
    return summary | {"attackers": [scores | {"per_metric_minimum": False} for scores in summary["attackers"]]}


def _upgrade_summary_from_3(summary: Json) -> Json:
    """Up to format 3, the outcome `hidden` put no bound on the rise of the false positive rate."""
    settings = summary["settings"]
    return summary | {"settings": settings | {"criterion": settings["criterion"] | {"false_positive_tolerance": 1.0}}}


SUMMARY_UPGRADES = {1: _upgrade_summary_from_1, 2: _upgrade_summary_from_2, 3: _upgrade_summary_from_3}


def upgrade_summary(summary: Json) -> Json:
    """Return `summary` in the current schema. Its metrics, its verdict and its `format_version` are unchanged."""
    for version in range(summary["format_version"], FORMAT_VERSION):
        summary = SUMMARY_UPGRADES[version](summary)
    return summary


def upgrade_row(cells: Json, format_version: int, epsilon: int) -> Json:
    """Return a row of results.csv or untouched.csv in the current schema."""
    if format_version > 1:
        return cells
    if "attack" in cells:
        return cells | {"attacker": POOLED_ATTACKS, "epsilon": epsilon}
    if cells["outcome"] == "failed":
        return cells | {"attack": NO_ATTACK}
    is_false_positive = float(cells["clean_false_alarm_area"]) > FORMAT_1_FLAGGED_AREA
    return cells | {"attack": NO_ATTACK, "outcome": "false-alarm" if is_false_positive else "clear", "queries": 1}
