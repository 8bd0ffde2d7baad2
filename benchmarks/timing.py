"""Measurements of wall time and peak memory."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

# A child's peak memory includes its parent's at the time of the fork, so a small process starts the measured one.
LAUNCHER_SOURCE = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""


class ProcessCost(NamedTuple):
    seconds: float
    peak_gib: float

    def format_cells(self) -> list[str]:
        return [f"{self.seconds:.0f}", f"{self.peak_gib:.2f}"]


class TimedModule(nn.Module):
    """Accumulates the wall time of the forward passes of `network`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.seconds = 0.0

    def forward(self, images: Tensor) -> Tensor:
        start_time = time.perf_counter()
        maps = self.network(images)
        self.seconds += time.perf_counter() - start_time
        return maps


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def measure_python_process(*arguments: object) -> ProcessCost:
    command = [sys.executable, "-c", LAUNCHER_SOURCE, sys.executable, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return ProcessCost(*map(float, output.split()))


def measure_command(*arguments: object) -> ProcessCost:
    """Run the `rlgc` command with `arguments`."""
    return measure_python_process("-m", "rlgc", *arguments)
