"""Collectives for jobs under torchrun.

Outside `join_process_group` the world size is 1, even in a process that belongs to the caller's own process group.
Python objects and long waits go through Gloo. Gradients go through NCCL when every rank has its own GPU.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import cast

import joblib
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rlgc.errors import RlgcError
from rlgc.tensors import get_device

COLLECTIVE_TIMEOUT = timedelta(days=2)
"""Long, because the other ranks wait while the main process alone trains an attack."""
RENDEZVOUS_TIMEOUT = timedelta(minutes=3)
_active_group: ContextVar[dist.ProcessGroup | None] = ContextVar("active_group", default=None)


@contextmanager
def _use_group(group: dist.ProcessGroup | None) -> Iterator[None]:
    token = _active_group.set(group)
    try:
        yield
    finally:
        _active_group.reset(token)


def _create_group(backend: str) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=COLLECTIVE_TIMEOUT))


@contextmanager
def join_process_group() -> Iterator[None]:
    """Join the other ranks that torchrun started, all of which must run the same command."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    try:
        dist.init_process_group("gloo", timeout=RENDEZVOUS_TIMEOUT)
    except RuntimeError as error:
        raise RlgcError(
            "This command runs under torchrun, but the other ranks did not join its process group. To run it from "
            "one rank of your own job, unset TORCHELASTIC_RUN_ID for it, or call the Python API."
        ) from error
    try:
        with _use_group(_create_group("gloo")):
            yield
    finally:
        dist.destroy_process_group()


def get_world_size() -> int:
    return dist.get_world_size() if _active_group.get() else 1


def get_rank() -> int:
    return dist.get_rank() if _active_group.get() else 0


def is_main_process() -> bool:
    return get_rank() == 0


def append_rank(stem: str) -> str:
    """Return `<stem>-<rank>`, the name of a file that only this rank writes."""
    return f"{stem}-{get_rank()}"


def select_shard[T](items: Sequence[T]) -> Sequence[T]:
    return items[get_rank() :: get_world_size()]


def derive_step_seed(seed: int, step: int) -> int:
    """Return an independent seed for each combination of `seed`, `step` and rank."""
    return int(np.random.SeedSequence([seed, step, get_rank()]).generate_state(1)[0])


def gather_objects[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order. Blocks until all ranks have called it."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value, _active_group.get())
    return values


def wait_for_all_ranks() -> None:
    gather_objects(None)


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 with a world size of 1, and return its result on every rank."""
    results = []
    if is_main_process():
        with _use_group(None):
            results.append(function())
    main_results = gather_objects(results)[0]
    return main_results[0]


@contextmanager
def enter_on_main_process(context: AbstractContextManager[object]) -> Iterator[None]:
    """Enter `context`, such as a file lock, on rank 0 on behalf of all ranks."""
    with ExitStack() as stack:
        run_on_main_process(lambda: bool(stack.enter_context(context)))
        yield


@contextmanager
def use_all_cores() -> Iterator[None]:
    """Lift torchrun's limit of one thread per rank, for work that rank 0 does while the others wait."""
    thread_count = torch.get_num_threads()
    if get_world_size() > 1 and thread_count == 1:
        torch.set_num_threads(joblib.cpu_count(only_physical_cores=True))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def can_use_nccl(device: torch.device) -> bool:
    """Return whether every rank's `device` is a different GPU. NCCL fails when two ranks share one."""
    is_supported = device.type == "cuda" and dist.is_nccl_available()
    gpu_ids = gather_objects(str(torch.cuda.get_device_properties(device).uuid) if is_supported else None)
    return None not in gpu_ids and len(set(gpu_ids)) == len(gpu_ids)


def wrap_data_parallel(network: nn.Module) -> nn.Module:
    """Return `network`, wrapped so that its gradients are averaged over the ranks."""
    if get_world_size() == 1:
        return network
    group = _create_group("nccl") if can_use_nccl(get_device(network)) else _active_group.get()
    return DistributedDataParallel(
        network, process_group=group, forward_sync_buffers=False, find_unused_parameters=True
    )
