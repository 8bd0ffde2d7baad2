"""Tables as LaTeX floats, for \\input in a document that loads booktabs."""

import hashlib
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from rlgc.report.cells import Cell, Table

MARKER = "% Written by rlgc report, which replaces this file. It needs \\usepackage{booktabs}."
ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': "''", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"≤": r"$\le$", "≥": r"$\ge$", "×": r"$\times$", "ε": r"$\epsilon$", "∞": r"$\infty$", "–": "--", "—": "---"}
    | {"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}", "æ": r"\ae{}", "Æ": r"\AE{}"}
)
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
"""The accent commands of LaTeX's default font encoding, by combining character."""
NON_LATIN_TEXT = re.compile(r"[^\x00-\x7f]+(?: [^\x00-\x7f]+)*")
OUTLINE_MACROS = r"""% pdfLaTeX lacks fonts for some text below, and draws its outlines. Other engines set the text.
\ifdefined\pdfliteral
  \long\def\rlgctext#1#2{\csname rlgc:#1\endcsname}
\else
  \long\def\rlgctext#1#2{#2}
\fi
\def\rlgcoutline#1#2{\makebox[\dimexpr\csname f@size\endcsname pt*#1/1000\relax][l]{\pdfliteral{q
  \csname f@size\endcsname\space 0 0 \csname f@size\endcsname\space 0 0 cm .001 0 0 .001 0 0 cm #2 f Q}}}"""


def _escape_character(character: str) -> str:
    decomposed = unicodedata.normalize("NFD", character)
    letter, accent = decomposed[0], decomposed[1:]
    if letter.isascii() and letter.isalpha() and accent in ACCENTS:
        return f"\\{ACCENTS[accent]}{{{r'\i' if letter == 'i' else letter}}}"
    return ESCAPES.get(character, character if character.isprintable() else "")


def escape_text(text: str) -> str:
    """Escape LaTeX's special characters and Latin accents. `_embed_outlines` handles the other non-ASCII text."""
    normalized = unicodedata.normalize("NFC", " ".join(text.split()))
    # An empty group between two hyphens prevents the dash ligature.
    return "{}".join("".join(map(_escape_character, part)) for part in re.split("(?<=-)(?=-)", normalized))


def _embed_outlines(body: str) -> str:
    """Make `body` compile under pdfLaTeX, whose default fonts cover only Latin, without any further package."""
    texts = NON_LATIN_TEXT.findall(body)
    if not texts:
        return body
    from rlgc.report.fonts import trace_text  # This imports Matplotlib.

    # A document may include several of these files, so the macro names depend on the text alone.
    keys = {text: hashlib.sha256(text.encode()).hexdigest()[:8] for text in texts}
    definitions = []
    for text, key in keys.items():
        path, width = trace_text(text)
        outline = f"\\rlgcoutline{{{1000 * width:.0f}}}{{{textwrap.fill(path, 110, break_on_hyphens=False)}}}"
        definitions.append(f"\\expandafter\\def\\csname rlgc:{key}\\endcsname{{{outline}}}")
    body = NON_LATIN_TEXT.sub(lambda match: f"\\rlgctext{{{keys[match[0]]}}}{{{match[0]}}}", body)
    return "\n".join([OUTLINE_MACROS, *definitions, "", body])


def _render_column_heading(heading: str) -> str:
    lines = [escape_text(word) for word in heading.split()]
    return f"\\shortstack[r]{{{r'\\'.join(lines)}}}" if len(lines) > 1 else escape_text(heading)


def _render_header(table: Table) -> Iterator[str]:
    headings, rules, first_column = [], [], 2
    for name, span in table.column_groups:
        headings.append(f" & \\multicolumn{{{span}}}{{c}}{{{escape_text(name)}}}")
        rules.append(f"\\cmidrule(l){{{first_column}-{first_column + span - 1}}}")
        first_column += span
    yield "".join(headings) + r" \\"
    yield " ".join(rules)
    yield " & ".join(map(_render_column_heading, table.columns)) + r" \\"


def _render_notes(notes: Sequence[str]) -> list[str]:
    return [f"{escape_text(note)}\\par" for note in notes]


def _render_intervals(cells: Sequence[Cell]) -> str:
    """Return a second line for a row, with each confidence interval below its value."""
    intervals = (escape_text(cell.interval).replace(" ", r"\,") for cell in cells)
    return " & ".join(interval and f"{{\\scriptsize {interval}}}" for interval in intervals)


def _render_table(table: Table, label: str) -> Iterator[str]:
    column_count = len(table.columns)
    yield from (r"\begin{table*}[tp]", r"\centering\footnotesize\setlength{\tabcolsep}{3pt}")
    yield from (f"\\caption{{{escape_text(table.caption)}}}", f"\\label{{{label}}}\\smallskip")
    yield from (f"\\begin{{tabular}}{{l{'r' * (column_count - 1)}}}", r"\toprule")
    yield from _render_header(table)
    for row in table.rows:
        cells = " & ".join(escape_text(cell.text) for cell in row.cells)
        if row.style == "heading":
            yield from (r"\midrule", f"\\multicolumn{{{column_count}}}{{l}}{{\\textbf{{{cells}}}}} \\\\")
        elif any(cell.interval for cell in row.cells):
            yield from (cells + r" \\[-2pt]", _render_intervals(row.cells) + r" \\[1pt]")
        else:
            yield cells + r" \\"
    yield from (r"\bottomrule", r"\end{tabular}", r"\par\smallskip{\scriptsize\raggedright")
    yield from (*_render_notes(table.notes), "}", r"\end{table*}", "")


def render_latex(tables: Sequence[Table], paragraphs: Sequence[str]) -> str:
    lines = [*_render_notes(paragraphs), ""]
    part_counts = Counter[str]()
    for table in tables:
        part_counts[table.key] += 1
        suffix = f"-{part_counts[table.key]}" if part_counts[table.key] > 1 else ""
        lines += _render_table(table, f"tab:rlgc-{table.key}{suffix}")
    body = "\n".join(lines)
    return f"{MARKER}\n\n{_embed_outlines(body)}"
