"""A detector in another environment: a subprocess that receives image paths and saves probability maps."""

import math
import os
import queue
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np

from rlgc.detectors.prediction import Prediction
from rlgc.errors import DetectorCrash, RlgcError

PREFIX = "command:"
REPLY_PATTERN = re.compile(r"done(?:\s+(?P<score>(?i:[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))))?")
STARTUP_TIMEOUT = 300.0
"""The default timeout for a process's first reply, which includes loading the model. All timeouts are in seconds."""
MIN_TIMEOUT = 30.0
TIMEOUT_FACTOR = 20
"""By default, a later reply may take this many times as long as the slowest so far."""
EXIT_TIMEOUT = 2
MAX_CONSECUTIVE_TIMEOUTS = 2
MAX_FAILED_STARTS = 3
MAX_LOG_LINES = 5000
QUOTED_LOG_LINES = 12
FALLBACK_TEMPORARY_DIRECTORY = "/tmp"
"""Used if the path of the default one is not valid in the protocol, which can happen only on POSIX systems."""
WATCHDOG_SCRIPT = "import os, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), 9)"
"""Kills the worker's process group once rlgc closes the watchdog's stdin, or dies."""

_running_workers: set[Worker] = set()


class _WorkerProcess:
    def __init__(self, arguments: list[str], directory: Path, log: deque[str]) -> None:
        pipe, environment = subprocess.PIPE, os.environ | {"PYTHONUNBUFFERED": "1"}
        self.popen = subprocess.Popen(
            arguments, stdin=pipe, stdout=pipe, stderr=pipe, cwd=directory, env=environment, start_new_session=True
        )
        self._watchdog = None
        if os.name == "posix":
            command = [sys.executable, "-IS", "-c", WATCHDOG_SCRIPT, str(self.popen.pid)]
            self._watchdog = subprocess.Popen(command, stdin=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
        self._log = log
        self.replies = queue.SimpleQueue[re.Match[str] | None]()
        """None means that the process has exited."""
        streams = self.popen.stdout, self.popen.stderr
        self._readers = [threading.Thread(target=self._read_stream, args=(stream,), daemon=True) for stream in streams]
        for thread in (*self._readers, threading.Thread(target=self._report_exit, daemon=True)):
            thread.start()

    def _read_stream(self, stream: IO[bytes]) -> None:
        with stream:
            for line in iter(lambda: stream.readline(2**16), b""):
                text = line.decode(errors="replace").rstrip()
                last_line = text.rpartition("\r")[2]  # A progress bar ends its line with a carriage return.
                if stream is self.popen.stdout and (reply := REPLY_PATTERN.fullmatch(last_line)):
                    self.replies.put(reply)
                else:
                    self._log.append(text[-1000:])

    def _report_exit(self) -> None:
        """Wait for the process, not for the end of its stdout, which a child that it started may keep open."""
        self.popen.wait()
        self._readers[0].join(EXIT_TIMEOUT)  # Its last reply may still be in the pipe.
        self.replies.put(None)

    def send_request(self, image_path: Path, map_path: Path) -> None:
        assert self.popen.stdin
        with suppress(OSError):  # `_report_exit` reports a dead process.
            self.popen.stdin.write(b"%b\t%b\n" % (bytes(image_path), bytes(map_path)))
            self.popen.stdin.flush()

    def stop(self) -> None:
        assert self.popen.stdin
        with suppress(OSError, subprocess.TimeoutExpired):
            self.popen.stdin.close()
            self.popen.wait(EXIT_TIMEOUT)
        if self._watchdog:
            self._watchdog.communicate()
        self.popen.kill()
        self.popen.wait()
        for reader in self._readers:
            reader.join(EXIT_TIMEOUT)


@contextmanager
def _ensure_valid_path(path: Path) -> Iterator[Path]:
    """Yield `path` or, if it holds a tab or a line break, which delimit requests, a temporary copy of the file."""
    if "\t" not in str(path) and len(str(path).splitlines()) == 1:
        yield path
        return
    with tempfile.TemporaryDirectory(dir=FALLBACK_TEMPORARY_DIRECTORY) as directory:
        yield Path(shutil.copy(path, directory))


class Worker:
    """Maps the path of an image to a `Prediction`. The process starts at the first call, and again after a failure."""

    def __init__(self, command: str, directory: Path, timeout: float | None = None) -> None:
        try:
            self.arguments = shlex.split(command, posix=os.name == "posix")
        except ValueError as error:
            raise RlgcError(f"--detector {PREFIX}{command}: {error}.") from error
        if not self.arguments:
            raise RlgcError(f'--detector {PREFIX} needs a command, as in "{PREFIX}python worker.py".')
        self.command, self.directory, self.timeout = command, directory.resolve(), timeout
        self.log: deque[str] = deque(maxlen=MAX_LOG_LINES)
        self._process: _WorkerProcess | None = None
        self._max_latency: float | None = None
        self._max_file_size = self._consecutive_timeouts = self._failed_starts = 0
        self._has_score: bool | None = None
        """None until the first valid reply."""
        self._last_error_message = ""

    def __reduce__(self) -> tuple[type[Worker], tuple[str, Path, float | None]]:
        return Worker, (self.command, self.directory, self.timeout)

    @property
    def module_name(self) -> str | None:
        """The module in a command such as `python -m package.worker`."""
        return next((value for option, value in pairwise(self.arguments) if option == "-m"), None)

    def list_script_files(self) -> list[Path]:
        """Return the first argument that names a file, or else the program, and every other Python file."""
        paths = [self.directory / argument for argument in self.arguments]
        files = [path for path in paths[1:] if os.path.isfile(path)]  # noqa: PTH113 (an argument may be too long)
        if not files and not self.module_name and paths[0].is_file():
            return paths[:1]
        return [path for index, path in enumerate(files) if index == 0 or path.suffix == ".py"]

    def stop(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None

    def reset_failure_counts(self) -> None:
        self._consecutive_timeouts = self._failed_starts = 0

    def __call__(self, image: str) -> Prediction:
        if self._consecutive_timeouts >= MAX_CONSECUTIVE_TIMEOUTS or self._failed_starts >= MAX_FAILED_STARTS:
            raise DetectorCrash(self._last_error_message)
        with _ensure_valid_path(Path(image)) as image_path:
            map_path = image_path.with_name("prediction.npy")
            reply = self._send_query(image_path, map_path)
            try:
                values = np.load(map_path, allow_pickle=False).astype(np.float32, casting="same_kind", copy=False)
            except (OSError, ValueError, EOFError, TypeError, AttributeError) as error:
                raise self._record_failure(f"saved something other than an array of numbers: {error}") from error
        score = None if reply["score"] is None else float(reply["score"])
        if not math.isfinite(score or 0) or self._has_score not in (None, score is not None):
            raise self._record_failure(
                f"printed `{reply[0]}`. It must give a finite score for every image, or for none."
            )
        self._has_score, self._consecutive_timeouts = score is not None, 0
        return Prediction(values, score)

    def _record_failure(self, description: str) -> DetectorCrash:
        """Stop the process, and return the exception to raise, which quotes the end of its log."""
        self.stop()
        self._failed_starts += self._has_score is None
        lines = [f"The worker `{self.command}` {description}"]
        if self.log:
            lines += ["Its last output:", *(f"  {line}" for line in list(self.log)[-QUOTED_LOG_LINES:])]
        self._last_error_message = "\n".join(lines)
        return DetectorCrash(self._last_error_message)

    def _compute_timeout(self, file_size: int, is_starting: bool) -> float:
        if self.timeout or is_starting or self._max_latency is None:
            return self.timeout or STARTUP_TIMEOUT
        return max(MIN_TIMEOUT, TIMEOUT_FACTOR * self._max_latency * max(1, file_size / self._max_file_size))

    def _send_query(self, image_path: Path, map_path: Path) -> re.Match[str]:
        is_starting, file_size = self._process is None, image_path.stat().st_size
        try:
            process = self._process = self._process or _WorkerProcess(self.arguments, self.directory, self.log)
        except OSError as error:
            raise RlgcError(f"The worker `{self.command}` cannot be started: {error}.") from error
        _running_workers.add(self)
        start_time = time.monotonic()
        try:
            process.send_request(image_path, map_path)
            reply = self._wait_for_reply(process, map_path, self._compute_timeout(file_size, is_starting))
        except BaseException:  # After an interrupt, a late reply would be taken for that to the next image.
            self.stop()
            raise
        if not is_starting:
            self._max_latency = max(self._max_latency or 0, time.monotonic() - start_time)
            self._max_file_size = max(self._max_file_size, file_size)
        return reply

    def _wait_for_reply(self, process: _WorkerProcess, map_path: Path, timeout: float) -> re.Match[str]:
        """Return the first `done` that is read once `map_path` exists. One that is read earlier goes to the log."""
        deadline = time.monotonic() + timeout
        timeout_description = (
            f"did not reply within {timeout:.0f} s. After saving each map it must print `done`, in lower case on a "
            "line of its own, and flush. If it needs longer, pass a larger --timeout."
        )
        while True:
            try:
                reply = process.replies.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                self._consecutive_timeouts += 1
                raise self._record_failure(timeout_description) from None
            if reply is None:
                status = process.popen.returncode
                cause = f"was killed by signal {-status}." if status < 0 else f"exited with status {status}."
                raise self._record_failure(cause)
            if map_path.exists():
                return reply
            self.log.append(reply[0])
            timeout_description = "printed `done`, but saved no map at the path that it was sent."
            if not self.timeout and self._has_score is None:  # This mistake should not take STARTUP_TIMEOUT to report.
                deadline = min(deadline, time.monotonic() + MIN_TIMEOUT)


@contextmanager
def stop_workers_on_exit() -> Iterator[None]:
    """Stop the workers that were started within the block."""
    previous_workers = set(_running_workers)
    try:
        yield
    finally:
        for worker in _running_workers - previous_workers:
            _running_workers.discard(worker)
            worker.stop()
            worker.reset_failure_counts()
