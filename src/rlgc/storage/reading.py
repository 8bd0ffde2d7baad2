"""Reading a finished run of any format version."""

import json
from pathlib import Path

from pydantic import TypeAdapter

from rlgc.errors import RlgcError
from rlgc.files import StrPath
from rlgc.storage.base import FORMAT_VERSION
from rlgc.storage.migrations import upgrade_row, upgrade_summary
from rlgc.storage.results import Result, read_csv
from rlgc.storage.summary import Summary

READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def read_summary(directory: StrPath) -> Summary:
    try:
        stored = json.loads(Path(directory, "summary.json").read_bytes())
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise RlgcError(f"{directory} has format version {version}. Upgrade rlgc to open it.")
        return Summary.model_validate(upgrade_summary(stored))
    except READ_ERRORS as error:
        raise RlgcError(
            f"{directory} is not a finished run: summary.json is missing or corrupt. Run its audit again."
        ) from error


def read_results(path: Path, summary: Summary) -> list[Result]:
    try:
        rows = [upgrade_row(cells, summary.format_version, summary.settings.epsilon) for cells in read_csv(path)]
        return TypeAdapter(list[Result]).validate_python(rows)
    except READ_ERRORS as error:
        raise RlgcError(f"{path} is missing or corrupt. Run its audit again.") from error
