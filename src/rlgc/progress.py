"""Progress callbacks, time estimates and logging for long jobs."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("rlgc")
"""Receives notices such as skipped files or reused results. The command line prints them."""

Progress = Callable[[str, int, int], None]
"""Called with the name of the stage, the number of completed units and the total number."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Discard a progress update."""


def format_duration(seconds: float) -> str:
    """Format an estimate, rounded to seconds, minutes or tenths of an hour."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class CallCounter:
    calls = 0
    """The number of images sent to any detector in this process. It shows activity between progress updates."""


class ProgressTracker:
    """A `Progress` callback whose `str` is a status line with the current ETA."""

    def __init__(self) -> None:
        self.stage, self.done, self.total = "Starting", 0, 0
        self._start_time = self._stage_start_time = self._update_time = time.monotonic()
        self._initial_done = self._max_increment = 0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self.stage or done < self.done:
            self._stage_start_time, self._initial_done, self._max_increment = now, done, 0
        elif done > self.done:
            self._update_time, self._max_increment = now, max(self._max_increment, done - self.done)
        self.stage, self.done, self.total = stage, done, total

    def estimate_remaining_seconds(self) -> float | None:
        """Return the stage's ETA. It counts down between updates, and rises again while an update is overdue."""
        completed, total = self.done - self._initial_done, self.total - self._initial_done
        if not 0 < completed < total:
            return None
        elapsed = time.monotonic() - self._stage_start_time
        measured_seconds_per_unit = (self._update_time - self._stage_start_time) / completed
        # At most one more increment can have been completed without an update, and the stage is not finished.
        min_seconds_per_unit = elapsed / min(completed + self._max_increment, total - 0.5)
        return max(measured_seconds_per_unit, min_seconds_per_unit) * total - elapsed

    def __str__(self) -> str:
        parts = [f"{self.done:,} of {self.total:,}"] if self.total > 1 else []
        if (remaining := self.estimate_remaining_seconds()) is not None:
            parts.append(f"about {format_duration(remaining)} left")
        parts.append(f"{format_duration(time.monotonic() - self._start_time)} since the start")
        return f"{self.stage}: {', '.join(parts)}"


@contextmanager
def run_periodically(callback: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `callback` every `seconds` in a background thread, so that a slow detector does not delay it."""
    stopped = threading.Event()

    def repeat_callback() -> None:
        while not stopped.wait(seconds):
            callback()

    thread = threading.Thread(target=repeat_callback, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@contextmanager
def forward_log_records(emit: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """Pass rlgc's log records of level INFO and above to `emit`."""
    handler, previous_level = logging.Handler(), logger.level
    handler.emit = emit  # type: ignore[method-assign, assignment]
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
