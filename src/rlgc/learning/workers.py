"""A3C: worker processes that update one shared network asynchronously and without locks."""

import copy
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.multiprocessing
from torch import Tensor

from rlgc.data.corruptions import Corruption
from rlgc.detectors.detector import Detector
from rlgc.detectors.loading import load_detector
from rlgc.devices import disable_tf32
from rlgc.errors import RlgcError
from rlgc.learning.rollout import Episode, EpisodeResult, RolloutConfig, RolloutWorker
from rlgc.optimization.optimizer import Optimizer
from rlgc.storage.summary import Capabilities

type Connection = Any
"""One end of a `multiprocessing.Pipe`. Its class depends on the operating system."""


def _run_worker(
    connection: Connection, config: RolloutConfig, build_detector: Callable[[], Detector], optimizer: Optimizer
) -> None:
    """Run each episode that arrives on `connection`, and reply with its result or with an error message."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process terminates the workers.
    torch.set_num_threads(1)
    try:
        detector = build_detector()
        shared_network = optimizer.network
        local_network = copy.deepcopy(shared_network).to(detector.device)

        def minimize_loss(loss: Tensor, learning_rate: float) -> None:
            local_network.zero_grad()
            loss.backward()
            for local, shared in zip(local_network.parameters(), shared_network.parameters(), strict=True):
                shared.grad = None if local.grad is None else local.grad.cpu()
            optimizer.apply_gradients(learning_rate)
            for local_buffer, shared_buffer in zip(local_network.buffers(), shared_network.buffers(), strict=True):
                shared_buffer.copy_(local_buffer)
            local_network.load_state_dict(shared_network.state_dict())

        rollout_worker = RolloutWorker(config, detector, local_network, local_network, minimize_loss)
        with disable_tf32():
            while True:
                episode = connection.recv()
                local_network.load_state_dict(shared_network.state_dict())
                connection.send(rollout_worker.run_episode(episode))
    except EOFError, ConnectionError:
        return
    except Exception as error:
        connection.send(str(error) if isinstance(error, RlgcError) else f"{type(error).__name__}: {error}")


class WorkerPool:
    """Submits episodes to worker processes and receives their results. Create it with `start_workers`."""

    def __init__(self, connections: list[Connection]) -> None:
        self.idle = connections
        self.busy: dict[Connection, Episode] = {}

    def submit_episode(self, episode: Episode) -> None:
        connection = self.idle.pop()
        self.busy[connection] = episode
        with suppress(ConnectionError):  # `receive_result` reports a dead worker.
            connection.send(episode)

    def receive_result(self) -> EpisodeResult:
        """Wait for the first busy worker to finish, and return its result."""
        connection: Connection = wait(list(self.busy))[0]
        try:
            result = connection.recv()
        except EOFError, ConnectionError:
            result = "the process was killed, possibly because it ran out of memory"
        if not isinstance(result, EpisodeResult):
            raise RlgcError(f"A worker died: {result}. Run the same command to resume from the last checkpoint.")
        del self.busy[connection]
        self.idle.append(connection)
        return result


def _reload_detector(
    spec: str,
    device: str,
    io_config: dict[str, Any],
    capabilities: Capabilities,
    preprocessing: tuple[Corruption, ...],
    batch_size: int | None,
) -> Detector:
    detector = load_detector(spec, device=device, **io_config)
    detector.capabilities = capabilities
    detector.preprocessing = preprocessing
    detector.set_batch_size(batch_size)
    return detector


def _make_detector_factory(detector: Detector) -> Callable[[], Detector]:
    """Return a picklable function that rebuilds `detector` in a worker process."""
    if spec := detector.origin.spec:
        return partial(
            _reload_detector,
            spec,
            str(detector.device),
            detector.io_config.model_dump(),
            detector.capabilities,
            detector.preprocessing,
            detector.requested_batch_size,
        )
    try:
        return partial(pickle.loads, pickle.dumps(detector))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise RlgcError(
            "--workers needs a detector that can be pickled. Pass this one as a SPEC, such as file.py:name."
        ) from error


@contextmanager
def start_workers(
    worker_count: int, config: RolloutConfig, detector: Detector, optimizer: Optimizer
) -> Iterator[WorkerPool]:
    """Start the worker processes, and kill them on exit."""
    optimizer.share_memory()
    context = torch.multiprocessing.get_context("spawn")
    build_detector = _make_detector_factory(detector)
    connections, processes = [], []
    try:
        for _ in range(worker_count):
            parent_connection, child_connection = context.Pipe()
            arguments = (child_connection, config, build_detector, optimizer)
            process = context.Process(target=_run_worker, args=arguments, daemon=True)
            process.start()
            child_connection.close()
            connections.append(parent_connection)
            processes.append(process)
        yield WorkerPool(connections)
    finally:
        for process in processes:
            process.kill()
            process.join()
