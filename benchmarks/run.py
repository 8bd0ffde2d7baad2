"""Measures the figures in docs/: python benchmarks/run.py [SECTION…]"""

import os
import subprocess
import sys
from pathlib import Path

SECTIONS = (
    "verdicts",
    "white_box",
    "black_box",
    "adaptation",
    "surrogate",
    "diffusion",
    "hardening",
    "hardened_detector",
    "bounded_yardstick",
    "monitors",
    "engine",
    "speed",
    "overheads",
    "paper",
    "ablation",
)
MULTITHREADED_SECTIONS = ("engine", "overheads")
"""These use PyTorch's default thread count. The others use one thread."""


def run_section(section: str) -> int:
    """Run `section` in a new process, whose subprocesses inherit its thread count, and return its exit status."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    if section not in MULTITHREADED_SECTIONS:
        environment["OMP_NUM_THREADS"] = "1"
    import_paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    return subprocess.run([sys.executable, "-c", f"import {section}; {section}.main()"], env=environment).returncode


def main() -> None:
    sections = sys.argv[1:] or SECTIONS
    if unknown_sections := [section for section in sections if section not in SECTIONS]:
        sys.exit(f"Unknown section {unknown_sections[0]!r}. The sections are: {', '.join(SECTIONS)}.")
    for section in sections:
        if exit_status := run_section(section):
            sys.exit(f"Section {section} failed with exit status {exit_status}.")


if __name__ == "__main__":
    main()
