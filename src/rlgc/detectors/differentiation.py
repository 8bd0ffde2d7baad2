"""Contexts in which a model that `torch.autograd.grad` would refuse can be differentiated."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction


def _call_directly(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
    return function(*arguments)


@contextmanager
def bypass_reentrant_checkpoints() -> Iterator[None]:
    """Run segments under reentrant activation checkpointing as plain calls, which keep their activations."""
    original = inspect.getattr_static(CheckpointFunction, "apply")  # The descriptor, which subclasses bind.
    CheckpointFunction.apply = _call_directly
    try:
        yield
    finally:
        CheckpointFunction.apply = original


def copy_saved_tensors() -> AbstractContextManager[None]:
    """Copy every tensor that autograd saves, so that later in-place writes cannot invalidate it."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)
