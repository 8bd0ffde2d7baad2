"""The trade-off of a hardening between clean and robust kappa, as findings and as a chart."""

from collections.abc import Iterator, Sequence

from rlgc.report.charts import GUIDE_COLOR, Axis, LineChart, Marker, Series
from rlgc.report.labels import COLORS
from rlgc.report.page import Introduction
from rlgc.storage.headers import AcceptanceTest, DetectorHeader, HardeningLogRow
from rlgc.storage.summary import Summary
from rlgc.threat_model import ATTACKERS, Attacker

MIN_GAIN = 0.05
"""The smallest gain in robust kappa that counts as an improvement."""
MIN_STEPS = 100
MIN_LABEL_DISTANCE = (0.16, 0.06)
"""The horizontal and vertical distance between two labels, as fractions of the axes."""
CAPTION = (
    "The checkpoints of the training, on validation images that the audits did not use. A label is a step or, for the "
    "final weights interpolated with the original ones, the percentage of the update that remains. Robust kappa is "
    "measured here with only a few PGD steps. The red checkpoint was selected. Hollow ones exceeded a tolerance: for "
    "clean kappa, which is the dashed line plus a margin for sampling error, or for another metric."
)


def _get_selected_row(log: Sequence[HardeningLogRow]) -> HardeningLogRow:
    return [row for row in log if row.kept][-1]


def _format_label(row: HardeningLogRow) -> str:
    return str(row.step or "original") if row.blend == 1 else f"{row.blend:.0%}"


def _describe_selection(log: Sequence[HardeningLogRow]) -> str:
    selected = _get_selected_row(log)
    if selected.blend == 1:
        return f"Validation selected the weights of step {selected.step}."
    final = next(row for row in log if row.step == selected.step)
    return (
        f"The final weights exceeded the tolerance in {' and '.join(final.lost)}, so they were interpolated with the "
        f"original ones. {selected.blend:.0%} of the update remains."
    )


def get_robust_kappa(summary: Summary, attacker: Attacker) -> float:
    group = summary.headline.get(attacker)
    return (group.worst_case.all.kappa.value or 0) if group else 0


def get_robust_score_rate(summary: Summary, attacker: Attacker) -> float:
    """Return the true positive rate of the image-level score under attack, or 0 without a score."""
    group = summary.headline.get(attacker)
    image_level = group.worst_case.image_level if group and summary.checks.score else None
    return (image_level.forgeries_flagged.value or 0) if image_level else 0


def _explain_small_gain(log: Sequence[HardeningLogRow], tolerance: float) -> str:
    selected_kappa = _get_selected_row(log).robust_kappa or 0
    most_robust = max(log, key=lambda row: row.robust_kappa or 0)
    if most_robust.lost and (most_robust.robust_kappa or 0) > selected_kappa + MIN_GAIN / 2:
        return (
            f"The checkpoint of step {most_robust.step} was more robust, but exceeded the tolerance in "
            f"{' and '.join(most_robust.lost)}. Raise --clean-allowance from {tolerance:g}."
        )
    if log[-1].step < MIN_STEPS:
        return f"{log[-1].step} steps are few. Raise --steps."
    if selected_kappa - (log[0].robust_kappa or 0) >= MIN_GAIN:
        return "The detector resists a few gradient steps, but not the full attacks. Raise --steps or --attack-steps."
    return (
        "No checkpoint resisted even a few gradient steps. A network whose first layers amplify noise residuals may "
        "never do so. Try a smaller --epsilon, more --steps, or another architecture."
    )


def _describe_clean_drop(test: AcceptanceTest, tolerance: float) -> str:
    return (
        f"On {test.images} held-out forgeries, clean kappa went from {test.kappa_before:.2f} to "
        f"{test.kappa_after:.2f}. With 95% confidence it drops by at most {max(0, test.max_kappa_drop):.3f}, within "
        f"--clean-allowance {tolerance:g}."
    )


def describe_acceptance(header: DetectorHeader, tolerance: float) -> list[str]:
    """Return the findings of a hardening without audits."""
    test = header.acceptance
    assert test
    gains = {"kappa": test.robust_kappa, "the score's true positive rate": test.robust_score}
    return [
        _describe_selection(header.log),
        _describe_clean_drop(test, tolerance),
        *(
            f"Under a short PGD attack, {name} went from {gain.before:.2f} to {gain.after:.2f}."
            for name, gain in gains.items()
            if gain
        ),
        "This test gives no verdict, because the attacks of an audit are stronger. To add the audits, repeat the "
        "command without --no-audits.",
    ]


def _list_findings(before: Summary, after: Summary, log: Sequence[HardeningLogRow], tolerance: float) -> Iterator[str]:
    clean_after = after.clean.kappa.value or 0
    unimproved = []
    for attacker in ATTACKERS:
        robust_before, robust_after = get_robust_kappa(before, attacker), get_robust_kappa(after, attacker)
        threat = "Under corruptions" if attacker == "everyday" else f"Against the {attacker} attacker"
        yield f"{threat}, robust kappa went from {robust_before:.2f} to {robust_after:.2f}."
        is_vulnerable = robust_after < clean_after - 2 * MIN_GAIN
        if attacker != "everyday" and is_vulnerable and robust_after - robust_before < MIN_GAIN:
            unimproved.append(attacker)
    if unimproved:
        explanation = _explain_small_gain(log, tolerance)
        yield f"Little was gained against the {' or the '.join(unimproved)} attacker. {explanation}"


def _build_chart(log: Sequence[HardeningLogRow], tolerance: float) -> LineChart:
    points = [(row.kappa or 0, row.robust_kappa or 0) for row in log]
    min_clean_kappa = max(0, points[0][0] - tolerance)
    clean_kappas = [min_clean_kappa, *(x for x, _ in points)]
    x_axis = Axis.from_values("Clean kappa", [max(0, min(clean_kappas) - 0.01), max(clean_kappas) + 0.01], 0.01)
    y_axis = Axis.from_values("Robust kappa", [0, 0.3, *(y for _, y in points)], 0.01)
    selected = _get_selected_row(log)
    markers: list[Marker] = []
    labeled_positions: list[tuple[float, float]] = []
    for row in (selected, *(row for row in log if row is not selected)):
        x, y = row.kappa or 0, row.robust_kappa or 0
        position = x_axis.normalize_value(x), y_axis.normalize_value(y)
        has_room = all(
            abs(position[0] - other_x) > MIN_LABEL_DISTANCE[0] or abs(position[1] - other_y) > MIN_LABEL_DISTANCE[1]
            for other_x, other_y in labeled_positions
        )
        if has_room:
            labeled_positions.append(position)
        label = _format_label(row) if has_room else ""
        markers.append(Marker(x, y, label, COLORS[0] if row is selected else COLORS[1], is_hollow=bool(row.lost)))
    tolerance_line = [(min_clean_kappa, 0), (min_clean_kappa, y_axis.ticks[-1])]
    series = [
        Series("", "#ccc", points, has_markers=False),
        Series("clean tolerance", GUIDE_COLOR, tolerance_line, is_dashed=True),
    ]
    return LineChart("Robust against clean kappa", x_axis, y_axis, series, markers[::-1])


def build_introduction(before: Summary, after: Summary, header: DetectorHeader, tolerance: float) -> Introduction:
    """`tolerance` is the value of `--clean-allowance`."""
    assert header.acceptance
    findings = [
        _describe_selection(header.log),
        _describe_clean_drop(header.acceptance, tolerance),
        *_list_findings(before, after, header.log, tolerance),
    ]
    return Introduction("The effect of hardening", findings, _build_chart(header.log, tolerance), CAPTION)
