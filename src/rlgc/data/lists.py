"""Data sets given as a CSV, JSON or text list."""

import codecs
import csv
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlgc.data.directories import pair_listed_images
from rlgc.data.images import is_data_file
from rlgc.data.pairs import Pair, Pairing
from rlgc.errors import RlgcError
from rlgc.files import make_absolute

LIST_SUFFIXES = {".csv", ".tsv", ".txt", ".json"}
COLUMN_PATTERNS = {
    "image": re.compile(
        r"(image|img|fake|forged|forgery|tampered|tp|probe|file)s?([ _-]?(path|file|name|filename))?|path"
    ),
    "mask": re.compile(r"(probe)?(mask|gt|ground[ _-]?truth)s?([ _-]?(path|file|name|filename))?"),
    "authentic": re.compile(r"real|authentic|original|pristine"),
    "source": re.compile(r"source[ _-]?photo|photo[ _-]?id"),
    "inpainter": re.compile(r"inpainter"),
    "label": re.compile(r"labels?|class|target|is[ _-]?(fake|forged|tampered|target)"),
}
FILE_EXTENSION = re.compile(r"\.[A-Za-z]{3,4}$")
NO_MASK = {"negative", "none"}
AUTHENTIC_LABEL = re.compile(r"0([.,]0+)?(e\+0+)?|false|no?|negative|real|au|authentic|original|pristine")
FORGED_LABEL = re.compile(r"[12]([.,]0+)?(e\+0+)?|true|y(es)?|positive|fake|tp|forged|tampered")
UNSUPPORTED_LABEL = re.compile(
    r"-1([.,]0+)?(e\+0+)?|wahr|falsch|vrai|faux|verdadero|verdadeiro|vero|falso|waar|onwaar|истина|ложь|ja|nein|oui|non"
)
"""Values that identify a binary label column, but are not interpreted, such as a spreadsheet's localized booleans."""
CLASS_INDEX = re.compile(r"[0-9]+([.,]0+)?")


@dataclass(frozen=True)
class Entry:
    """One image of a list, with its paths as written. If `mask` is None, the mask is looked up by name."""

    image: str
    mask: str | None
    source: str | None = None
    inpainter: str | None = None
    label: str = ""
    row_number: int = field(default=0, compare=False)

    @property
    def labeled_forged(self) -> bool | None:
        """A class name, such as an inpainter's, counts as forged. `_find_label_errors` rejects other unknown labels."""
        return not AUTHENTIC_LABEL.fullmatch(self.label.casefold()) if self.label else None


def _is_file_name(cell: str) -> bool:
    return is_data_file(Path(cell))


def _is_known_label(label: str) -> bool:
    return any(pattern.fullmatch(label.casefold()) for pattern in (AUTHENTIC_LABEL, FORGED_LABEL))


def _is_class_column(labels: set[str], all_have_masks: bool) -> bool:
    """Return whether the case-folded `labels` are class indices or names, such as inpainters, and not binary."""
    if all(map(CLASS_INDEX.fullmatch, labels)):
        return True
    # SID-Set's class names are real, tampered and full_synthetic.
    if any(FORGED_LABEL.fullmatch(label) or UNSUPPORTED_LABEL.fullmatch(label) for label in labels - {"tampered"}):
        return False
    return len(labels) > 2 or all_have_masks or any(map(AUTHENTIC_LABEL.fullmatch, labels))


def _find_label_errors(entries: Sequence[Entry], pairs: Sequence[Pair], path: Path) -> list[str]:
    all_have_masks = all(pair.mask for pair in pairs if pair.labeled_forged)
    if _is_class_column({entry.label.casefold() for entry in entries if entry.label}, all_have_masks):
        return []
    return [
        f"{path}, row {entry.row_number}: the label {entry.label!r} is unknown. Use 0 for authentic and 1 for forged."
        for entry in entries
        if entry.label and not _is_known_label(entry.label)
    ]


def _parse_header(cells: Sequence[str]) -> dict[str, int]:
    """Return the column index of each role, or an empty dictionary if the row is not a header."""
    columns: dict[str, int] = {}
    for index, cell in enumerate(cells):
        for role, pattern in COLUMN_PATTERNS.items():
            if pattern.fullmatch(cell.casefold()):
                columns.setdefault(role, index)
    return columns if "image" in columns else {}


def _parse_named_columns(cells: Sequence[str], columns: dict[str, int], path: Path) -> list[Entry]:
    values = {role: cells[index] if index < len(cells) else "" for role, index in columns.items()}
    if "mask" not in values and sum(map(_is_file_name, cells)) > sum(map(_is_file_name, values.values())):
        raise RlgcError(f"{path}: the header has no column 'mask'. Name the columns 'image' and 'mask'.")
    original = values["authentic"] if _is_file_name(values.get("authentic", "")) else None
    source = values.get("source") or original
    mask, inpainter = values.get("mask") or None, values.get("inpainter") or None
    entry = Entry(values["image"], mask, source, inpainter, values.get("label", ""))
    return [entry, Entry(original, "negative", source)] if original else [entry]


def _parse_positional_columns(cells: Sequence[str], has_unknown_header: bool, path: Path) -> Entry:
    """Parse `image [mask] [label]`, or CAT-Net's `image mask jpeg_copy label`."""
    files = [cell for cell in cells if _is_file_name(cell) or cell.casefold() in NO_MASK]
    if cells[0] not in files and FILE_EXTENSION.search(cells[0]):
        files.insert(0, cells[0])  # An unsupported format is reported when it is read. Its mask must not replace it.
    last_cell = next(filter(None, reversed(cells)))
    is_label = _is_known_label(last_cell) or UNSUPPORTED_LABEL.fullmatch(last_cell.casefold())
    label = last_cell if is_label and last_cell.casefold() not in NO_MASK else ""
    if len(files) == 3 and (label or files[2] == files[0]):
        files.pop()
    if len(files) > 2 or (has_unknown_header and len(files) == 2):
        raise RlgcError(f"{path}: the columns are ambiguous. Add a header that names them 'image' and 'mask'.")
    return Entry(files[0], files[1] if len(files) == 2 else None, label=label)


def _parse_entries(rows: Sequence[Sequence[str]], path: Path, pairing: Pairing) -> list[Entry]:
    """A row without an image is added to `pairing`: as skipped above the table, and as an error inside it."""
    entries: list[Entry] = []
    columns: dict[str, int] = {}
    has_unknown_header = False
    for row_number, row in enumerate(rows, 1):
        cells = [cell.strip() for cell in row]
        location, text = f"{path}, row {row_number}", ", ".join(filter(None, cells))
        if not text:
            continue
        if cells[0].startswith("#") and not (path.parent / cells[0]).exists() and not _parse_header(cells):
            pairing.skipped.append(f"{location}: a comment: {text}")
        elif any(map(_is_file_name, cells)):
            if columns:
                row_entries = _parse_named_columns(cells, columns, path)
            else:
                row_entries = [_parse_positional_columns(cells, has_unknown_header, path)]
            entries += [replace(entry, row_number=row_number) for entry in row_entries]
        elif header := _parse_header(cells):
            columns = header
        elif entries or columns:
            pairing.errors.append(f"{location}: names no image file: {text}. Correct or remove the row.")
        else:
            pairing.skipped.append(f"{location}: treated as a title, since it names no image file: {text}")
            has_unknown_header = sum(map(bool, cells)) > 1
    return entries


def _format_json_cell(value: object) -> str:
    if isinstance(value, list | dict):  # Such as a bounding box, which is not used.
        return "…"
    return "negative" if value is None else str(value)


def _parse_json_rows(text: str, path: Path) -> list[list[str]]:
    items = json.loads(text)
    if not isinstance(items, list):
        raise RlgcError(f'{path}: expected a list such as [["a.png", "a_mask.png"], ["b.png", "Negative"]].')
    rows: list[list[str]] = []
    for item in items:
        if isinstance(item, dict):
            # A null mask marks an authentic image. Any other null is a missing value.
            item = {
                key: value
                for key, value in item.items()
                if value is not None or COLUMN_PATTERNS["mask"].fullmatch(key.casefold())
            }
            rows += [list(item), [_format_json_cell(value) for value in item.values()]]
        else:
            rows.append([_format_json_cell(value) for value in (item if isinstance(item, list) else [item])])
    return rows


def _parse_delimited_rows(text: str) -> list[list[str]]:
    """Split at the delimiter that yields the most file names."""

    def count_file_names(rows: list[list[str]]) -> int:
        return sum(_is_file_name(cell.strip()) for row in rows for cell in row)

    lines = text.splitlines()
    tables = (list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)) for delimiter in "\t;|, ")
    return max(tables, key=count_file_names)


def _read_rows(path: Path) -> list[list[str]]:
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode Text".
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        return _parse_json_rows(text, path) if path.suffix.lower() == ".json" else _parse_delimited_rows(text)
    except UnicodeDecodeError as error:
        raise RlgcError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').") from error
    except (json.JSONDecodeError, csv.Error) as error:
        raise RlgcError(f"{path} is not a valid list: {error}.") from error
    except RecursionError as error:
        raise RlgcError(f"{path} is nested too deeply. Expected a flat list of [image, mask] pairs.") from error


def _resolve_path(cell: str, directory: Path) -> Path:
    """Resolve `cell` against `directory` or, if it exists only there, against the working directory.

    Editors and file systems differ in their Unicode normalization, and spreadsheets insert non-breaking spaces.
    """
    name = cell.replace("\\", "/")
    spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD", "NFKC"))]
    candidates = (base / spelling for base in (directory, Path.cwd()) for spelling in spellings)
    return next(filter(Path.exists, candidates), directory / name)


def pair_list(path: Path, masks_directory: Path | None) -> Pairing:
    root = path.parent
    pairing = Pairing(root)
    without_mask: dict[Path, Entry] = {}
    self_paired = []
    entries = list(dict.fromkeys(_parse_entries(_read_rows(path), path, pairing)))
    for entry in entries:
        image = _resolve_path(entry.image, root)
        if entry.mask is None:
            without_mask[image] = entry
            continue
        mask = None if entry.mask.casefold() in NO_MASK else _resolve_path(entry.mask, masks_directory or root)
        if mask and make_absolute(mask) == make_absolute(image):
            self_paired.append(entry.image)
        else:
            pairing.pairs.append(Pair(image, mask, entry.source, entry.inpainter, entry.labeled_forged))
    if self_paired:
        pairing.errors.append(
            f"{path}: in {len(self_paired)} row(s), the image and mask columns name the same file, such as "
            f"{self_paired[0]}. Pass the directory that contains the masks as --masks."
        )

    labeled = {image for image, entry in without_mask.items() if entry.labeled_forged is not None}
    by_name = pair_listed_images(list(without_mask), root, masks_directory, optional_masks=labeled)
    pairing.errors += by_name.errors
    for pair in by_name.pairs:
        entry = without_mask[pair.image]
        pairing.pairs.append(
            replace(pair, source=entry.source, inpainter=entry.inpainter, labeled_forged=entry.labeled_forged)
        )
    pairing.errors += _find_label_errors(entries, pairing.pairs, path)
    return pairing
