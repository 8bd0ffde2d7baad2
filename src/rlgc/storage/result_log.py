"""The append-only log of finished images, from which an interrupted run resumes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import ConfigDict, ValidationError

from rlgc import distributed
from rlgc.storage.base import Record
from rlgc.storage.results import Result


class ResultLogEntry(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    rows: list[Result]
    calls: dict[str, int]


def is_complete(rows: Sequence[Result]) -> bool:
    return bool(rows) and all(row.outcome != "failed" for row in rows)


class ResultLog:
    """Each process appends to a file of its own."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"{distributed.append_rank('journal')}.jsonl"
        self.mark_verified()

    def append_entry(self, rows: Sequence[Result], calls: Mapping[str, int]) -> None:
        line = ResultLogEntry(rows=list(rows), calls=dict(calls)).model_dump_json(exclude_none=True)
        with self._path.open("ab") as file:
            file.write(b"\n" + line.encode())  # The leading newline ends any line that a crash truncated.

    def mark_verified(self) -> None:
        self._verified_size = self._path.stat().st_size if self._path.exists() else 0

    def discard_unverified(self) -> None:
        """Discard the results since the detector last passed the determinism check."""
        with self._path.open("ab") as file:
            file.truncate(self._verified_size)

    def _iterate_entries(self) -> Iterator[ResultLogEntry]:
        for path in sorted(self._path.parent.glob("journal-*.jsonl")):
            with path.open("rb") as file:
                for line in file:
                    try:
                        yield ResultLogEntry.model_validate_json(line)
                    except ValidationError:
                        continue

    def read_results(self) -> tuple[dict[str, list[Result]], Counter[str]]:
        """Return each image's latest complete rows, or else its failed ones, and the detector calls by purpose."""
        rows_by_image: dict[str, list[Result]] = {}
        calls: Counter[str] = Counter()
        for entry in self._iterate_entries():
            calls.update(entry.calls)
            entry_rows = defaultdict(list)
            for row in entry.rows:
                entry_rows[row.image].append(row)
            for name, rows in entry_rows.items():
                if is_complete(rows) or not is_complete(rows_by_image.get(name, [])):
                    rows_by_image[name] = rows
        return rows_by_image, calls
