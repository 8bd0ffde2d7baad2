"""The runs of a report, with their display names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlgc.arguments import require_known
from rlgc.errors import RlgcError, format_list
from rlgc.storage.comparability import describe_suite
from rlgc.storage.summary import Summary


@dataclass(frozen=True)
class Entry:
    """One run of a report. The pair (`detector`, `data`) is unique within the report, and so is `title`."""

    summary: Summary
    directory: Path | None
    label: str
    """The name of the run directory."""
    detector: str
    data: str
    title: str
    """The heading in a comparison: the name that the user gave the detector, or else `label`."""


def _build_labels(directories: Sequence[Path | None]) -> list[str]:
    """Return the directory names, or the paths if the names are not unique."""
    resolved = [directory.resolve() for directory in directories if directory]
    if not directories or len(set(resolved)) < len(resolved):
        raise RlgcError("Pass one run directory, or several different ones.")
    names = [path.resolve().name if path else f"run {number}" for number, path in enumerate(directories, 1)]
    if len(set(names)) == len(names):
        return names
    return [str(directory or name) for directory, name in zip(directories, names, strict=True)]


def _disambiguate_names(entries: Sequence[Entry]) -> list[Entry]:
    pair_counts = Counter((entry.detector, entry.data) for entry in entries)
    title_counts = Counter(entry.title for entry in entries)
    unique = []
    for entry in entries:
        detector, title = entry.detector, entry.title
        if pair_counts[entry.detector, entry.data] > 1:
            detector = f"{detector} ({entry.label})"
        if title_counts[entry.title] > 1:
            title = f"{title} ({entry.label})"
        unique.append(replace(entry, detector=detector, title=title))
    return unique


def build_entries(runs: Sequence[tuple[Summary, Path | None]], names: Mapping[str, str]) -> list[Entry]:
    """`names` maps recorded names of detectors and datasets to new ones. A run directory identifies its detector."""
    labels = _build_labels([directory for _, directory in runs])
    entries, known_names = [], []
    data_names_by_digest: dict[str, str] = {}
    for label, (summary, directory) in zip(labels, runs, strict=True):
        settings = summary.settings
        detector_keys = list(filter(None, (str(directory or ""), label, settings.name, settings.detector)))
        data_keys = list(filter(None, (settings.data_name, settings.data)))
        known_names += detector_keys + data_keys
        name = next((names[key] for key in detector_keys if key in names), settings.name)
        data = next((names[key] for key in data_keys if key in names), settings.data_name or settings.data)
        # Dataset names and digests correspond one to one.
        if data in data_names_by_digest.values():
            data = f"{data} ({label})"
        data = data_names_by_digest.setdefault(str(summary.digests["data"]), data)
        entries.append(Entry(summary, directory, label, name or settings.detector, data, title=name or label))
    require_known("--name", names, dict.fromkeys(known_names))
    return _disambiguate_names(entries)


def require_same_suite(entries: Sequence[Entry]) -> None:
    if len({describe_suite(entry.summary.settings) for entry in entries}) > 1:
        suites = [f"{entry.label}: {describe_suite(entry.summary.settings)}" for entry in entries]
        fix = "Audit them with the same attacks, or pass --mixed-suites to show them together with a warning."
        raise RlgcError(format_list("These runs used different attacks, so they are not comparable:", [*suites, fix]))
