"""Measuring at which query the stateful defenses would notice a black-box attack."""

from typing import Any

from rlgc.data.sample import Pixels
from rlgc.monitors.blacklight import Blacklight
from rlgc.monitors.monitor import Monitor, QueryMonitor

MAX_BUFFERED_BYTES = 2**23


class MonitorReplay:
    """Buffers one attack's queries, so that a worker thread can show them to the monitors after the attack."""

    def __init__(self, clean_image: Pixels, budget: int, seed: int) -> None:
        self._monitors: dict[type, Monitor[Any]] = {kind: kind(budget, seed) for kind in (QueryMonitor, Blacklight)}
        self._buffer = [clean_image]
        self._replayed_count = 0
        self._first_alerts: dict[type, int] = {}

    def add_query(self, image: Pixels) -> None:
        self._buffer.append(image)
        if len(self._buffer) * image.nbytes > MAX_BUFFERED_BYTES:
            self._replay_buffer()

    def _replay_buffer(self) -> None:
        for image in self._buffer:
            self._replayed_count += 1
            for kind, monitor in self._monitors.items():
                if kind not in self._first_alerts and monitor.observe(image):
                    self._first_alerts[kind] = self._replayed_count
        self._buffer.clear()

    def find_first_alerts(self) -> tuple[int | None, int | None]:
        """Return the number of the first query that `QueryMonitor` flags, and that of `Blacklight`."""
        if self._replayed_count + len(self._buffer) > 1:
            self._replay_buffer()
        return self._first_alerts.get(QueryMonitor), self._first_alerts.get(Blacklight)
