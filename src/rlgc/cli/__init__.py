"""The command line: option parsing, progress and messages."""

import io
import sys
import warnings

from rlgc.allocator import retain_freed_memory
from rlgc.cli import audits, forge, reports, trainings  # noqa: F401  Importing them registers their commands.
from rlgc.cli.app import app


def main() -> None:
    retain_freed_memory()
    warnings.filterwarnings("ignore", message=".*decompression bomb.*")  # rlgc enforces its own pixel limit.
    warnings.filterwarnings("ignore", message=".*local_dir_use_symlinks.*")  # From diffusers, about its own call.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # On Windows, redirected output uses a legacy code page.
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="rlgc")
