"""Runs one audit through the documented API, and prints its timings as JSON. It runs on earlier releases too.

Usage: python timed_audit.py '{"detector": SPEC, "data": DIRECTORY, "latency": SECONDS, "options": {...}}'
"""

import json
import math
import resource
import sys
import tempfile
import time

import torch
from torch import nn

import rlgc

SIMULATED_BATCH_SIZE = 64


class InstrumentedModule(nn.Module):
    """Records the size of each call. Its output varies by up to 1e-6 with the batch size, as a GPU's does."""

    def __init__(self, network: nn.Module, latency: float) -> None:
        super().__init__()
        self.network = network
        self.latency = latency
        self.batch_sizes: dict[bool, list[int]] = {False: [], True: []}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        deadline = time.perf_counter() + self.latency * math.ceil(len(images) / SIMULATED_BATCH_SIZE)
        self.batch_sizes[images.requires_grad].append(len(images))
        maps = self.network(images) * (1 - 1e-6 / len(images))
        time.sleep(max(0, deadline - time.perf_counter()))
        return maps


def main() -> None:
    job = json.loads(sys.argv[1])
    device = job["options"].get("device", "cpu")
    model = rlgc.load_detector(job["detector"], device=device).network
    if job.get("latency") is not None:
        model = InstrumentedModule(model, job["latency"])
    audit = rlgc.audit  # Imports are not timed.
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        run = audit(model, job["data"], directory, **{"device": device} | job["options"])
        seconds = time.perf_counter() - start_time
    batch_sizes = getattr(model, "batch_sizes", {})
    result = {
        "seconds": seconds,
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "calls": run.record.detector_calls,
        "forward_batch_sizes": batch_sizes.get(False),
        "gradient_batch_sizes": batch_sizes.get(True),
        "clean_kappa": run.record.clean.kappa.value,
        "robust_kappas": {name: group.worst_case.all.kappa.value for name, group in run.record.headline.items()},
        "success_rates": {name: group.worst_case.beaten.value for name, group in run.record.headline.items()},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
