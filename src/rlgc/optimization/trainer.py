"""The training loop that detectors, surrogate models and attack policies share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from rlgc.devices import seed_torch
from rlgc.distributed import derive_step_seed
from rlgc.optimization.checkpoints import Checkpoint
from rlgc.optimization.optimizer import Optimizer
from rlgc.progress import Progress, ignore_progress
from rlgc.storage.base import Fingerprint


@dataclass
class TrainerState:
    """What a checkpoint stores besides tensors. Field names are JSON keys, and every field needs a default."""

    step: int = 0
    """The number of completed steps, which is also the index of the next one."""
    seconds: float = 0.0
    """The elapsed training time, summed over resumed runs."""


class Trainer[State: TrainerState](ABC):
    """Runs seeded steps until `is_finished`. A subclass defines `train_step` and overrides the hooks that it needs.

    Args:
        state: The initial trainer state.
        stage: The stage name that is passed to `progress`.
        total: The length of the training, in the unit of `count_completed`: steps by default.
        seed: The base seed. Each step derives its own from it, so a resumed run repeats an uninterrupted one.
    """

    def __init__(self, state: State, *, stage: str, total: int, seed: int) -> None:
        self.state = state
        self.stage = stage
        self.total = total
        self.seed = seed
        self._checkpoint: Checkpoint[State] | None = None
        self._start_time = time.monotonic()

    def train(self, progress: Progress = ignore_progress) -> None:
        """Run the remaining steps. Under torchrun every rank calls this."""
        state = self.state
        self._start_time = time.monotonic() - state.seconds
        progress(self.stage, self.count_completed(), self.total)
        self.on_train_start()

        while not self.is_finished():
            step_seed = derive_step_seed(self.seed, state.step)
            with seed_torch(step_seed):
                self.train_step(step_seed)
            state.step += 1

            if self.is_validation_due():
                self.run_validation()

            state.seconds = self.elapsed_seconds
            if self._checkpoint and self._checkpoint.is_due():
                self._checkpoint.save(state)
            progress(self.stage, self.count_completed(), self.total)

        self.on_train_end()
        state.seconds = self.elapsed_seconds

    @abstractmethod
    def train_step(self, seed: int) -> None:
        """Run step number `state.step`. PyTorch is already seeded with `seed`; other generators should use it too.

        With asynchronous workers, a step submits work to the idle workers and waits for one result.
        """

    def count_completed(self) -> int:
        """Return how much of `total` is done."""
        return self.state.step

    def is_finished(self) -> bool:
        return self.count_completed() >= self.total

    def is_validation_due(self) -> bool:
        """Return whether `run_validation` follows the step that just ended."""
        return False

    def run_validation(self) -> None:  # noqa: B027
        """Evaluate the current weights, and record the result in `state`."""

    def on_train_start(self) -> None:  # noqa: B027
        """Called before the first step, in a resumed run too."""

    def on_train_end(self) -> None:  # noqa: B027
        """Called after the last step."""

    @property
    def elapsed_seconds(self) -> float:
        """The training time so far, including that of earlier runs."""
        return time.monotonic() - self._start_time

    def enable_checkpoints(
        self, output_path: Path, fingerprint: Fingerprint, components: Mapping[str, nn.Module | Optimizer]
    ) -> None:
        """Save `components` and `state` periodically next to `output_path`, and load both if a checkpoint exists."""
        self._checkpoint = Checkpoint(output_path, fingerprint, components, type(self.state))
        self.state = self._checkpoint.restore()

    def save_checkpoint(self) -> None:
        """Save now, whether or not a periodic checkpoint is due."""
        self.state.seconds = self.elapsed_seconds
        if self._checkpoint:
            self._checkpoint.save(self.state)

    def remove_checkpoint(self) -> None:
        """Delete the checkpoint. Call this once the output file is written."""
        if self._checkpoint:
            self._checkpoint.remove()
