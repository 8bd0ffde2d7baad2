"""A self-contained HTML page for one run, or for a comparison of several."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from pathlib import Path

import jinja2
from PIL import Image

from rlgc.report import charts, diagnosis, tables
from rlgc.report.cells import Table
from rlgc.report.entries import Entry
from rlgc.report.footnotes import list_comparability_warnings
from rlgc.report.labels import get_metric_name, get_title
from rlgc.report.overview import Card, build_card
from rlgc.report.paper_tables import build_robustness_tables
from rlgc.storage.summary import AttackerGroup, GalleryEntry

EXAMPLES_PER_THREAT_MODEL = 3
EXAMPLES_OF_ONLY_THREAT_MODEL = 8
GALLERY_PANELS = ("Forgery", "Mask", "Clean prediction", "Attacked prediction", "Perturbation")


@dataclass(frozen=True)
class ThreatModelSection:
    title: str
    tables: list[Table]
    bar_charts: list[charts.BarChart]
    line_charts: list[charts.LineChart]
    gallery: list[tuple[GalleryEntry, str]]
    """Each example with the data URL of its visualization."""


@dataclass(frozen=True)
class RunSection:
    entry: Entry
    metric_name: str
    cards: list[Card]
    diagnosis_section: diagnosis.DiagnosisSection | None
    threat_models: list[ThreatModelSection]
    detail_tables: list[Table]


@dataclass(frozen=True)
class Introduction:
    """The findings and the chart that precede a comparison."""

    title: str
    paragraphs: Sequence[str]
    chart: charts.LineChart
    caption: str


def _encode_data_url(path: Path) -> str:
    content = io.BytesIO()
    with Image.open(path, formats=["PNG"]) as image:
        image.convert("RGB").save(content, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _select_examples(
    directory: Path, candidates: Sequence[GalleryEntry], max_count: int
) -> Iterator[tuple[GalleryEntry, str]]:
    """Take the outcomes round-robin, so that a rare one is shown too. Undetected forgeries come last."""
    paths = {example: directory / "gallery" / Path(example.picture).name for example in candidates}
    *detected, undetected = (
        [example for example in candidates if example.outcome == outcome and paths[example].is_file()]
        for outcome in ("hidden", "flooded", "degraded", "survived", "missed")
    )
    interleaved = [example for examples in zip_longest(*detected) for example in examples if example]
    for example in [*interleaved, *undetected][:max_count]:
        yield example, _encode_data_url(paths[example])


def _build_threat_model_section(entry: Entry, attacker: AttackerGroup, run_count: int) -> ThreatModelSection:
    summary = entry.summary
    groups = summary.get_attacker_scores(attacker)
    bar_charts, line_charts = [], []
    if summary.clean.found and attacker == "everyday":
        bar_charts = [charts.build_corruption_chart(summary, groups[-1])]
    elif summary.clean.found:
        line_charts = list(charts.iterate_attack_charts(summary, groups))
    candidates = [example for example in summary.gallery if example.attack in groups[-1].attacks]
    example_budget = EXAMPLES_PER_THREAT_MODEL if len(summary.headline) > 1 else EXAMPLES_OF_ONLY_THREAT_MODEL
    example_count = max(1, example_budget // run_count)
    return ThreatModelSection(
        get_title(attacker),
        tables=[tables.build_outcome_table(summary, group) for group in reversed(groups)],
        bar_charts=bar_charts,
        line_charts=line_charts,
        gallery=list(_select_examples(entry.directory, candidates, example_count)) if entry.directory else [],
    )


def _build_run_section(entry: Entry, run_count: int) -> RunSection:
    summary = entry.summary
    return RunSection(
        entry,
        get_metric_name(summary),
        cards=[build_card(summary, line) for line in summary.lines],
        diagnosis_section=diagnosis.build_diagnosis_section(summary),
        threat_models=[_build_threat_model_section(entry, attacker, run_count) for attacker in summary.headline],
        detail_tables=tables.build_detail_tables(summary),
    )


@cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("rlgc.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.globals.update(
        condition_colors=diagnosis.CONDITION_COLORS,
        spectrum_colors=diagnosis.SPECTRUM_COLORS,
        max_spectrum_ratio=diagnosis.MAX_SPECTRUM_RATIO,
    )
    return environment


def render_page(entries: Sequence[Entry], introduction: Introduction | None = None) -> str:
    has_several_datasets = len({entry.data for entry in entries}) > 1
    template = _create_environment().get_template("page.html")
    return template.render(
        runs=[_build_run_section(entry, len(entries)) for entry in entries],
        comparison=tables.build_comparison_table(entries) if len(entries) > 1 else None,
        robustness_tables=build_robustness_tables(entries) if has_several_datasets else [],
        comparability_warnings=list_comparability_warnings(entries, include_data=True),
        introduction=introduction,
        gallery_panels=GALLERY_PANELS,
    )


def render_notebook_view(entry: Entry) -> str:
    """Return an HTML fragment without a style sheet, so that it inherits the notebook's theme."""
    template = _create_environment().get_template("notebook.html")
    return template.render(entry=entry, tables=build_robustness_tables([entry]))
