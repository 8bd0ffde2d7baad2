"""Font fallback for names in non-Latin scripts, in figures and in LaTeX."""

from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath, text_to_path

from rlgc.progress import logger

DEFAULT_FAMILY = "DejaVu Sans"
PLACEHOLDER_FAMILY = "Last Resort"
"""Matplotlib's font of boxes, which claims every code point."""
OUTLINE_UNITS = 1000
"""Glyph outlines are in thousandths of an em."""


@cache
def _find_family(character: str) -> str | None:
    """Return an installed font family that has a glyph for `character`, preferring the default one."""
    fonts = [font for font in font_manager.fontManager.ttflist if not font.name.startswith(PLACEHOLDER_FAMILY)]
    fonts.sort(key=lambda font: (font.name != DEFAULT_FAMILY, font.style != "normal", font.weight != 400, font.name))
    for font in fonts:
        if font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    logger.warning(f"No installed font has a glyph for U+{ord(character):04X}, so the code point is printed instead.")
    return None


def replace_missing_glyphs(text: str) -> str:
    """Return `text` on one line, with the code point in place of each character that no installed font has."""
    characters = " ".join(text.split())
    return "".join(char if _find_family(char) else f"[U+{ord(char):04X}]" for char in characters)


def find_families(text: str) -> list[str]:
    """Return the font families that together cover `text`, in fallback order."""
    families = (_find_family(character) for character in dict.fromkeys(text) if not character.isspace())
    return list(dict.fromkeys([DEFAULT_FAMILY, *filter(None, families)]))


def trace_text(text: str) -> tuple[str, float]:
    """Return the outline of `text` as PDF path operators, and its width in em."""
    text = replace_missing_glyphs(text)
    font = FontProperties(family=find_families(text), size=OUTLINE_UNITS)
    operators = []
    segments: Any = TextPath((0, 0), text, prop=font).iter_bezier()  # The stub omits the path codes.
    for curve, code in segments:
        points = curve.control_points
        if code == Path.CURVE3:  # PDF has only cubic Bézier curves.
            points = (points[[0, 0, 2, 2]] + 2 * points[[0, 1, 1, 2]]) / 3
        operands = points if code == Path.MOVETO else points[1:]
        operator = "m" if code == Path.MOVETO else "l" if len(operands) == 1 else "c"
        operators.append(f"{' '.join(f'{value:.0f}' for value in operands.flat)} {operator}")
    width, _, _ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
    return "\n".join(operators), width / OUTLINE_UNITS
