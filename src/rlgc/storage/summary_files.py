"""Writing summary.json, without importing the image libraries that a running audit needs."""

from pathlib import Path

from rlgc.files import write_atomically
from rlgc.storage.summary import Summary

JUNIT_FILE_NAME = "junit.xml"


def save_summary(directory: Path, summary: Summary) -> None:
    """Also delete the JUnit file, whose gate results belong to the previous summary."""
    write_atomically(directory / "summary.json", summary.model_dump_json(indent=1).encode())
    (directory / JUNIT_FILE_NAME).unlink(missing_ok=True)
