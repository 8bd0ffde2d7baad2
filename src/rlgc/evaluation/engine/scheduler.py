"""Runs many tasks in one thread, and merges their requests into full detector calls.

A task is a generator. It yields a `Request` for predictions, or futures to wait for. The order of calls never depends
on timing, so a run repeats.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlgc.detectors.detector import CallPurpose, Detector
from rlgc.detectors.gradients import Logits, backpropagate_loss, get_gradient_tile_size
from rlgc.detectors.prediction import Predictions
from rlgc.errors import DetectorCrash


class GradientRequest(NamedTuple):
    """Both callbacks receive some rows of the request, with the detector's output for them."""

    compute_loss: Callable[[slice, Logits], Tensor]
    can_skip: Callable[[slice, Predictions], bool]
    """Whether those predictions make the backward pass needless."""


class Request(NamedTuple):
    images: Tensor
    """N×3×H×W uint8."""
    purpose: CallPurpose
    gradient: GradientRequest | None = None


class Reply(NamedTuple):
    predictions: Predictions
    gradients: Tensor | None
    errors: dict[int, str]
    """By row, for the images that crashed the detector. Their predictions are zeros."""


type Task[T] = Generator[Request | Sequence[Future[Any]], Any, T]


class QueueKey(NamedTuple):
    """Requests with equal keys can share a call."""

    height: int
    width: int
    gradients: bool


@dataclass(eq=False)
class PendingRequest:
    task: Task[None]
    request: Request
    parts: list[tuple[Predictions, Tensor | None]] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)

    def build_reply(self) -> Reply:
        gradients = [gradient for _, gradient in self.parts if gradient is not None]
        predictions = Predictions.concatenate([predictions for predictions, _ in self.parts])
        return Reply(predictions, _concatenate(gradients) if gradients else None, self.errors)


class Segment(NamedTuple):
    """Consecutive rows of one request, and their rows in a detector call."""

    pending: PendingRequest
    request_rows: slice
    call_rows: slice


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _split_segments(entries: Sequence[tuple[PendingRequest, int]]) -> list[Segment]:
    segments, start = [], 0
    for pending, group in groupby(entries, key=lambda entry: entry[0]):
        rows = [row for _, row in group]
        segments.append(Segment(pending, slice(rows[0], rows[-1] + 1), slice(start, start + len(rows))))
        start += len(rows)
    return segments


def wait_for_results[T](futures: Sequence[Future[T]]) -> Task[list[T]]:
    """Let a detector call overlap with `futures`, then return their results."""
    yield futures
    return [future.result() for future in futures]


class Scheduler:
    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._deferred: deque[Task[None]] = deque()
        self._waiting: list[tuple[Task[None], Sequence[Future[Any]]]] = []
        self._queues: dict[QueueKey, list[tuple[PendingRequest, int]]] = defaultdict(list)
        """One entry for each image that awaits a call: its request and its row there."""

    def start_task(self, task: Task[None]) -> None:
        self._resume_task(task, None)

    def defer_task(self, task: Task[None]) -> None:
        """Start `task` once there is capacity for it."""
        self._deferred.append(task)

    def run_step(self, capacity: int) -> None:
        """Make at most one detector call, with about `capacity` images in running tasks."""
        while self._deferred and self._count_images() < capacity:
            self.start_task(self._deferred.popleft())
        waiting, self._waiting = self._waiting, []
        if queues := {key: queue for key, queue in self._queues.items() if queue}:
            key = max(queues, key=lambda key: len(queues[key]) / self._get_batch_size(key))
            # The waiting tasks may fill a call that is less than half full.
            if not waiting or 2 * len(queues[key]) >= self._get_batch_size(key):
                self._serve_queue(key)
        for task, futures in waiting:
            wait(futures)
            self._resume_task(task, None)

    def _count_images(self) -> int:
        return sum(map(len, self._queues.values())) + sum(len(futures) for _, futures in self._waiting)

    def _get_batch_size(self, key: QueueKey) -> int:
        return self.detector.get_batch_size(key.height, key.width, gradients=key.gradients)

    def _resume_task(self, task: Task[None], reply: Reply | None) -> None:
        try:
            yielded = task.send(reply)
        except StopIteration:
            return
        if isinstance(yielded, Request):
            image_count, _, height, width = yielded.images.shape
            pending = PendingRequest(task, yielded)
            key = QueueKey(height, width, yielded.gradient is not None)
            self._queues[key] += [(pending, row) for row in range(image_count)]
        else:
            self._waiting.append((task, yielded))

    def _serve_queue(self, key: QueueKey) -> None:
        entries = self._queues[key][: self._get_batch_size(key)]
        del self._queues[key][: len(entries)]
        if not self._queues[key]:
            del self._queues[key]

        def call_detector(rows: slice) -> tuple[Predictions, Tensor | None]:
            return self._call_detector(_split_segments(entries[rows]), key.gradients)

        results = self.detector.map_batches(call_detector, len(entries), key.height, key.width, gradients=key.gradients)
        for rows, result in results:
            if isinstance(result, DetectorCrash):
                pending, row = entries[rows.start]
                pending.errors[row] = str(result)
                result = self._create_zero_result(key)
            predictions, gradients = result
            for segment in _split_segments(entries[rows]):
                segment_gradients = None if gradients is None else gradients[segment.call_rows]
                segment.pending.parts.append((predictions.select(segment.call_rows), segment_gradients))
        for pending, row in entries:
            if row == len(pending.request.images) - 1:
                self._resume_task(pending.task, pending.build_reply())

    def _create_zero_result(self, key: QueueKey) -> tuple[Predictions, Tensor | None]:
        zeros = partial(torch.zeros, device=self.detector.device)
        scores = zeros(1) if self.detector.capabilities.score else None
        gradients = zeros(1, 3, key.height, key.width) if key.gradients else None
        return Predictions(zeros(1, 1, key.height, key.width), scores), gradients

    def _call_detector(self, segments: list[Segment], gradients: bool) -> tuple[Predictions, Tensor | None]:
        detector = self.detector
        parts = [pending.request.images[rows].to(detector.device) for pending, rows, _ in segments]
        purposes = [pending.request.purpose for pending, rows, _ in segments for _ in range(rows.start, rows.stop)]
        if not gradients:
            return detector.call_model(_concatenate(parts), purposes), None

        inputs = _concatenate(parts).float().requires_grad_()
        predictions = detector.call_model(inputs, purposes, get_gradient_tile_size(detector))
        detached = predictions.detach()
        needed = [
            (request.compute_loss, request_rows, call_rows)
            for pending, request_rows, call_rows in segments
            if (request := pending.request.gradient) and not request.can_skip(request_rows, detached.select(call_rows))
        ]
        if not needed:
            return detached, inputs.new_zeros(()).expand_as(inputs)

        def sum_losses(logits: Logits) -> Tensor:
            losses = (loss(request_rows, logits.select(call_rows)).sum() for loss, request_rows, call_rows in needed)
            return torch.stack(list(losses))

        return detached, backpropagate_loss(inputs, predictions, sum_losses, detector.io_config.score_threshold)
