"""The evaluation settings and the warnings that accompany every table and figure."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from rlgc.report.entries import Entry
from rlgc.report.protocol import build_protocol_paragraph
from rlgc.storage.comparability import describe_suite, find_differing_settings
from rlgc.storage.summary import Summary


def describe_budget(summary: Summary) -> str:
    settings, attackers = summary.settings, summary.headline.keys()
    budgets, parts = [], []
    if attackers - {"everyday", "white-box"}:
        budgets.append(f"{settings.queries} queries")
    if "white-box" in attackers:
        budgets.append(f"{settings.steps} gradients")
    if budgets:
        parts.append(f"{' or '.join(budgets)} per image")
        parts.append(f"epsilon {', '.join(map(str, settings.epsilons))}")
        parts.append("full budget" if settings.full_budget else "early stopping on success")
    if train_queries := max(settings.train_queries.values(), default=0):
        qualifier = "" if summary.digests.get("fixed_training") else "up to "
        parts.append(f"{qualifier}{train_queries:,} training queries")
    if settings.through:
        parts.append(f"preprocessing {' and '.join(settings.through)}")
    return "; ".join(parts)


def describe_protocol(summary: Summary) -> str:
    parts = f"rlgc {summary.versions['rlgc']}", describe_suite(summary.settings), describe_budget(summary)
    return f"{'; '.join(filter(None, parts))}."


def list_comparability_warnings(entries: Sequence[Entry], include_data: bool = False) -> list[str]:
    """Return a warning if the runs differ in anything but the detector and, unless `include_data`, the dataset."""
    with_verdict = [entry for entry in entries if entry.summary.clean.found] or entries[:1]
    differences = find_differing_settings([entry.summary.settings for entry in with_verdict])
    if include_data and len({entry.data for entry in entries}) > 1:
        differences.insert(0, "data")
    if not differences:
        return []
    return [f"These runs differ in {', '.join(differences)}, so their metrics are not directly comparable."]


def list_run_warnings(summary: Summary) -> list[str]:
    """Return the run's warnings, after any verdict line that explains why metrics are absent."""
    absences = []
    if not summary.clean.found:
        absences = [summary.lines[0].text]
    elif summary.checks.gradients not in ("usable", "untried") and "white-box" not in summary.headline:
        absences = [line.text for line in summary.lines if line.who == "white-box"]
    return [*absences, *summary.warnings, *summary.notes]


def _merge_notes(entries: Sequence[Entry], list_notes: Callable[[Summary], Sequence[str]]) -> list[str]:
    """Return each distinct note once, prefixed with the runs that it applies to unless it applies to all."""
    runs_by_note = defaultdict(list)
    for entry in entries:
        for note in list_notes(entry.summary):
            runs_by_note[note].append(f"{entry.detector} on {entry.data}")
    return [note if len(runs) == len(entries) else f"{'; '.join(runs)}: {note}" for note, runs in runs_by_note.items()]


def list_warnings(entries: Sequence[Entry], all_entries: Sequence[Entry] = ()) -> list[str]:
    """`all_entries` are all runs of the report, if `entries` is a subset."""
    warnings = [*list_comparability_warnings(all_entries or entries), *_merge_notes(entries, list_run_warnings)]
    return [f"Warning. {warning}" for warning in warnings]


def _describe_dataset(entry: Entry) -> str:
    authentic_count = entry.summary.untouched.images
    authentic = f" and {authentic_count} authentic images" if authentic_count else ""
    return f"{entry.data}: {entry.summary.clean.images} forgeries{authentic}."


def list_protocol_paragraphs(entries: Sequence[Entry]) -> list[str]:
    """A run without a verdict has fewer attacks, and no results that a protocol would describe."""
    with_verdict = [entry for entry in entries if entry.summary.clean.found]
    return _merge_notes(with_verdict, lambda summary: [build_protocol_paragraph(summary)])


def list_footnotes(entries: Sequence[Entry]) -> list[str]:
    protocols = _merge_notes(entries, lambda summary: [describe_protocol(summary)])
    datasets = " ".join(dict.fromkeys(map(_describe_dataset, entries)))
    return [*protocols, datasets]
