"""Progress and log messages in a Jupyter notebook, without a widget extension."""

import html
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rlgc.progress import Progress, ProgressTracker, forward_log_records, run_periodically

MIN_REFRESH_SECONDS, MAX_REFRESH_SECONDS = 0.5, 5


def is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Show the log messages above a progress bar. The bar is removed on exit."""
    tracker, messages, last_refresh = ProgressTracker(), list[str](), 0.0
    output = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def refresh_output(with_bar: bool = True) -> None:
        nonlocal last_refresh
        lines = [html.escape(message) for message in messages]
        if with_bar:
            bar = f'<progress value="{tracker.done}" max="{max(tracker.total, 1)}"></progress>'
            lines.append(f"{bar} {html.escape(str(tracker))}")
        output.update({"text/html": "<br>".join(lines), "text/plain": "\n".join(messages)}, raw=True)
        last_refresh = time.monotonic()

    def update_progress(stage: str, done: int, total: int) -> None:
        tracker(stage, done, total)
        if time.monotonic() > last_refresh + MIN_REFRESH_SECONDS:
            refresh_output()

    def append_message(record: logging.LogRecord) -> None:
        messages.append(record.getMessage())
        refresh_output()

    try:
        with forward_log_records(append_message), run_periodically(refresh_output, MAX_REFRESH_SECONDS):
            yield update_progress
    finally:
        refresh_output(with_bar=False)
