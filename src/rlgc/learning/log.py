"""The training log: a CSV file and, optionally, TensorBoard. docs/training.md defines the columns."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from rlgc.errors import import_extra
from rlgc.files import write_atomically
from rlgc.storage.headers import PolicyLogRow

CSV_MARKER = b"queries,episodes,seconds,"
"""An existing file is overwritten only if it contains this header."""


class TrainingLog:
    def __init__(self, path: Path, tensorboard_directory: Path | None) -> None:
        self.path = path
        self.summary_writer = None
        if tensorboard_directory:
            import_extra("tensorboard", "tensorboard")
            tensorboard = import_extra("torch.utils.tensorboard", "tensorboard")
            self.summary_writer = tensorboard.SummaryWriter(str(tensorboard_directory))

    def write_rows(self, rows: Sequence[PolicyLogRow]) -> None:
        """Rewrite the CSV file with all `rows`, and add the last row to TensorBoard."""
        records = [row.model_dump() for row in rows]
        text = io.StringIO()
        writer = csv.DictWriter(text, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
        write_atomically(self.path, text.getvalue().encode())
        if self.summary_writer:
            for column, value in records[-1].items():
                if value is not None:
                    self.summary_writer.add_scalar(column, value, rows[-1].queries)
            self.summary_writer.flush()
