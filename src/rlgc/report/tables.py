"""The tables of the HTML report and of the terminal output."""

from collections.abc import Iterator, Mapping, Sequence

from rlgc.report.cells import (
    EARLY_STOP_NOTE,
    EMPTY,
    Cell,
    Row,
    Table,
    build_table,
    format_estimate,
    format_upper_bound,
    has_upper_bound,
)
from rlgc.report.entries import Entry
from rlgc.report.labels import THREAT_MODELS, WORST_CASE, append_epsilon, get_metric_name, get_title
from rlgc.report.measurements import has_stopped_early
from rlgc.storage.summary import (
    AttackerScores,
    ImageLevel,
    Means,
    MonitorFlags,
    Scores,
    Subset,
    Summary,
    select_largest_subsets,
)

POST_PROCESSING_NAMES = {"jpeg95": "JPEG 95", "jpeg75": "JPEG 75", "half": "0.5× resize"}
MAX_SUBSET_ROWS = 30
PIXEL_METRICS = {"Kappa": "kappa", "F1": "f1", "IoU": "iou", "MCC": "mcc", "AUC": "auc"}
"""Fields of `Means`, by column heading."""


def build_outcome_table(summary: Summary, group: AttackerScores) -> Table:
    metric_name, worst_case = get_metric_name(summary), group.worst_case
    has_degraded = any(scores.degraded for scores in group.attacks.values())

    def build_row(name: str, scores: Scores) -> dict[str, Cell]:
        detected_means = scores.on_found
        row = {
            "Attack": Cell(name),
            f"Robust {metric_name}": format_estimate(scores.all.get_metric(summary.settings.metric), ".2f"),
            "ASR": format_estimate(scores.beaten, ".0%"),
            "Hidden": Cell(str(scores.hidden)),
        }
        if summary.checks.score and scores.image_level:
            row["Score evaded"] = Cell(str(scores.image_level.evaded))
        row["Flooded"] = Cell(str(scores.flooded))
        row["Degraded"] = Cell(str(scores.degraded)) if has_degraded else EMPTY
        row["Survived"] = Cell(str(scores.survived))
        row["Failed"] = Cell(str(scores.failed)) if summary.failures else EMPTY
        if group.attacker == "white-box":
            row["Gradients"] = format_estimate(detected_means.gradients, ".1f")
        elif group.attacker != "everyday":
            row["Queries"] = format_estimate(detected_means.queries, ".1f")
        row["PSNR"] = format_estimate(detected_means.psnr, ".1f")
        row["RMS in mask"] = format_estimate(detected_means.rms_in_mask, ".1f")
        return row

    caption = (
        f"Robust {metric_name} is the mean over all {worst_case.images - worst_case.failed} forgeries; the other "
        f"columns cover the {worst_case.found} detected ones. ASR (attack success rate) is the fraction whose "
        f"{metric_name} fell to {summary.settings.criterion.beaten} or less: hidden, or flooded with false positives. "
        "RMS in mask is the perturbation of forged pixels, in 8-bit values."
    )
    if summary.checks.score:
        caption += " Score evaded counts the hidden forgeries whose image-level score is negative too."
    rows = [build_row(name, scores) for name, scores in (*group.attacks.items(), (WORST_CASE, worst_case))]
    return build_table(append_epsilon(get_title(group.attacker), summary, group), caption, rows, emphasize_last=True)


def _build_means_row(summary: Summary, means: Means, stopped_early: bool) -> dict[str, Cell]:
    if stopped_early:
        row = {get_metric_name(summary, capitalize=True): format_upper_bound(means.get_metric(summary.settings.metric))}
    else:
        row = {heading: format_estimate(getattr(means, field), ".3f") for heading, field in PIXEL_METRICS.items()}
    costs = {
        "PSNR": (means.psnr, ".1f"),
        "SSIM": (means.ssim, ".4f"),
        "Queries": (means.queries, ".1f"),
        "Gradients": (means.gradients, ".1f"),
    }
    return row | {
        heading: format_estimate(estimate, format_spec) if estimate.value else EMPTY
        for heading, (estimate, format_spec) in costs.items()
    }


def build_means_table(summary: Summary) -> Table:
    """Return the means over all forgeries. The table has no rows if the run has no verdict."""
    rows = []
    if summary.clean.found:
        means = summary.attackers[0].worst_case.all
        clean = {name: format_estimate(getattr(means, f"clean_{key}"), ".3f") for name, key in PIXEL_METRICS.items()}
        rows.append({"Attack": Cell("no attack")} | clean)
        for group in summary.attackers:
            for attack, scores in group.attacks.items():
                row = _build_means_row(summary, scores.all, has_stopped_early(summary, group, attack))
                rows.append({"Attack": Cell(append_epsilon(attack, summary, group))} | row)
    caption = f"Means over all {summary.clean.images - summary.clean.failed} forgeries, detected or not."
    if any(has_upper_bound(row.values()) for row in rows):
        caption += f" {EARLY_STOP_NOTE}"
    return build_table("Pixel-level metrics", caption, rows)


def _build_image_level_row(name: str, scores: ImageLevel, stopped_early: bool = False) -> dict[str, Cell]:
    return {
        "Threat model": Cell(name),
        "AUC": EMPTY if scores.auc is None or stopped_early else Cell(f"{scores.auc:.3f}"),
        "TPR": format_estimate(scores.forgeries_flagged, ".0%"),
        "FPR": format_estimate(scores.untouched_flagged, ".0%"),
        "New false positives": Cell(f"{scores.framed} of {scores.clear}") if scores.clear else EMPTY,
    }


def build_image_level_table(summary: Summary) -> Table:
    rows = [_build_image_level_row("No attack", summary.clean.image_level)] if summary.clean.image_level else []
    for group in summary.attackers:
        if scores := group.worst_case.image_level:
            name = append_epsilon(get_title(group.attacker), summary, group)
            rows.append(_build_image_level_row(name, scores, has_stopped_early(summary, group)))
    criterion = summary.settings.criterion
    if summary.checks.score:
        rule = f"its score exceeds {criterion.score_threshold}"
    else:
        rule = f"more than {criterion.flagged_area:.0%} of its pixels are"
    caption = f"An image is predicted positive if {rule}. TPR is the true positive rate on forgeries."
    if summary.untouched.images:
        caption += " FPR is the false positive rate on authentic images."
        if any(has_stopped_early(summary, group) for group in summary.attackers):
            caption += " The AUC under attacks that stop early needs --full-budget."
    return build_table("Image-level metrics", caption, rows)


def build_authentic_table(summary: Summary) -> Table:
    scores = summary.untouched
    row = {
        "Images": Cell(str(scores.images)),
        "Pixel-level FPR": format_estimate(scores.false_alarm_area, ".2%"),
        "Image-level FPR": format_estimate(scores.false_alarm_rate, ".0%"),
    }
    return build_table("Authentic images", "False positive rates without an attack.", [row] if scores.images else [])


def build_subset_table(summary: Summary, kind: str, subsets: Mapping[str, Subset]) -> Table:
    metric_name = get_metric_name(summary)

    def build_row(name: str, scores: Subset) -> dict[str, Cell]:
        row = {
            kind.capitalize(): Cell(name),
            "Detected": Cell(f"{scores.found} of {scores.images}"),
            f"Clean {metric_name}": format_estimate(scores.clean, ".2f"),
        }
        for attacker, estimate in scores.robust.items():
            row[f"{get_title(attacker)} {metric_name}"] = format_estimate(estimate, ".2f")
        success_rates = {get_title(attacker): estimate for attacker, estimate in scores.beaten.items()}
        if len(success_rates) == 1 and len(scores.attacks) <= 8:  # There is room for a column per attack.
            success_rates = scores.attacks | success_rates
        return row | {f"{title} ASR": format_estimate(estimate, ".0%") for title, estimate in success_rates.items()}

    rows = [build_row(name, scores) for name, scores in select_largest_subsets(subsets, MAX_SUBSET_ROWS).items()]
    caption = "The worst case of each threat model, at the largest epsilon."
    if len(rows) < len(subsets):
        caption += f" These are the largest {len(rows)} of the {len(subsets)} groups in summary.json."
    return build_table(f"By {kind}", caption, rows)


def _format_monitor_flags(flags: MonitorFlags) -> list[Cell]:
    return [format_estimate(flags.ever, ".0%"), Cell(f"{flags.median_query:g}") if flags.median_query else EMPTY]


def build_monitor_table(summary: Summary) -> Table:
    rows = [
        Row([Cell(attack), *_format_monitor_flags(monitors.monitor), *_format_monitor_flags(monitors.blacklight)])
        for attack, scores in summary.attacks.items()
        if (monitors := scores.monitors) and monitors.sequences
    ]
    caption = "The fraction of query sequences that each monitor detects, and the median query at which it does."
    columns = ["Attack", "QueryMonitor", "Median query", "Blacklight", "Median query"]
    return Table("Stateful defenses", caption, columns, rows)


def build_post_processing_table(summary: Summary) -> Table:
    metric_name = get_metric_name(summary)
    rows = [
        {
            "Attack": Cell(attack),
            "Post-processing": Cell(POST_PROCESSING_NAMES[suffix]),
            f"Clean {metric_name}": format_estimate(processed.clean, ".2f"),
            f"Attacked {metric_name}": format_estimate(processed.attacked, ".2f"),
            "Comparable": Cell(str(processed.comparable)),
            "ASR": format_estimate(processed.still_beaten, ".0%"),
        }
        for attack, scores in summary.attacks.items()
        for suffix, processed in scores.survival.items()
    ]
    caption = (
        "Post-processing alone can defeat a detector, so this ASR covers only the comparable forgeries: those on "
        "which the attack succeeded, and whose clean image is still detected after the post-processing."
    )
    return build_table("Robustness of the attacks to post-processing", caption, rows)


def build_detail_tables(summary: Summary) -> list[Table]:
    """Return the non-empty tables that follow the sections of the threat models."""
    tables = (
        build_image_level_table(summary),
        build_authentic_table(summary),
        build_means_table(summary),
        build_subset_table(summary, "mask size", summary.mask_sizes),
        build_subset_table(summary, "inpainter", summary.inpainters),
        build_subset_table(summary, "subdirectory", summary.subfolders),
        build_monitor_table(summary),
        build_post_processing_table(summary),
    )
    return [table for table in tables if table.rows]


def _iterate_comparison_cells(summary: Summary) -> Iterator[tuple[tuple[int, bool, str], Cell]]:
    """Yield each cell of a run's column, keyed by its row: (section index, whether emphasized, heading)."""
    clean = summary.clean
    yield (0, False, "Forgeries detected"), Cell(f"{clean.found} of {clean.images}")
    yield (0, False, "Clean kappa"), format_estimate(clean.kappa, ".2f")
    yield (0, False, "Clean F1"), format_estimate(clean.f1, ".2f")
    yield (0, False, "Clean pixel-level FPR"), format_estimate(clean.false_alarm_area, ".2%")
    for attacker, group in summary.headline.items() if clean.found else ():
        name, section = get_title(attacker).lower(), 2 + list(THREAT_MODELS).index(attacker)
        robust = group.worst_case.all.get_metric(summary.settings.metric)
        yield (1, True, f"Robust {get_metric_name(summary)}, {name}"), format_estimate(robust, ".2f")
        for attack, scores in group.attacks.items():
            yield (section, False, f"ASR, {attack}"), format_estimate(scores.beaten, ".0%")
        yield (section, True, f"ASR, {name} {WORST_CASE}"), format_estimate(group.worst_case.beaten, ".0%")


def build_comparison_table(entries: Sequence[Entry]) -> Table:
    """Return a table with one column per run."""
    columns = [dict(_iterate_comparison_cells(entry.summary)) for entry in entries]
    keys = dict.fromkeys(key for column in columns for key, cell in column.items() if cell != EMPTY)
    rows = []
    for key in sorted(keys, key=lambda key: key[:2]):
        _, is_emphasized, heading = key
        cells = [Cell(heading), *(column.get(key, EMPTY) for column in columns)]
        rows.append(Row(cells, "emphasized" if is_emphasized else "normal"))
    caption = "At each run's largest epsilon. ASR is the attack success rate on the forgeries that each run detected."
    return Table("Comparison", caption, ["", *(entry.title for entry in entries)], rows)
