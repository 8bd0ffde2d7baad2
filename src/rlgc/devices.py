"""Device selection, floating-point precision and seeding."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from rlgc.errors import RlgcError


def select_device(name: str = "auto") -> torch.device:
    """Resolve `name`; `auto` prefers CUDA, then MPS. A GPU is made current, so a model's own `.cuda()` uses it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RlgcError(f"--device {name} is not available on this machine. Use auto or cpu.") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _has_fast_cpu_bfloat16() -> bool:
    """Intel CPUs without AMX run the AVX-512 bfloat16 instructions more slowly than float32. Only AMD has SSE4a."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or (capabilities.get("avx512_bf16") and capabilities.get("sse4a")))


def use_reduced_precision(device: torch.device, on_cpu: bool) -> torch.autocast:
    """Return a bfloat16 autocast, enabled if the hardware supports it. Never used for a detector under audit.

    Pass `on_cpu=False` for networks with dense dilated convolutions, whose bfloat16 CPU gradients can be NaN.
    """
    if device.type == "cuda":
        device_type, enabled = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device_type, enabled = "cpu", on_cpu and device.type == "cpu" and _has_fast_cpu_bfloat16()
    # Inside a caller's own autocast, cached copies of the weights would outlive every optimizer step.
    return torch.autocast(device_type, torch.bfloat16, enabled, cache_enabled=False)


@contextmanager
def suspend_autocast() -> Iterator[None]:
    """Suspend the caller's autocast. Nesting a disabled one would keep a model's own from clearing its cache."""
    previous = {device_type: torch.is_autocast_enabled(device_type) for device_type in ("cpu", "cuda", "mps")}
    for device_type in previous:
        torch.set_autocast_enabled(device_type, False)
    try:
        yield
    finally:
        for device_type, enabled in previous.items():
            torch.set_autocast_enabled(device_type, enabled)


def use_full_precision(device: torch.device) -> torch.autocast:
    """Disable `use_reduced_precision` for layers that must resolve adjacent 8-bit pixel values."""
    return torch.autocast(device.type, enabled=False)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use IEEE float32 and deterministic cuDNN kernels, then restore the caller's settings exactly.

    TF32's 10-bit mantissa is too coarse for perturbations of one 8-bit pixel value.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:

        def override_setting(owner: Any, name: str, value: object) -> None:
            if (previous := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, previous)
                setattr(owner, name, value)

        # Reading a legacy flag that contradicts `fp32_precision` raises, as in a model that calls `cudnn.flags()`.
        # So the legacy flags follow, unless the caller's own settings are contradictory already.
        matmul_precision = "highest"
        with suppress(RuntimeError):
            matmul_precision = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            stack.enter_context(cudnn.flags(cudnn.enabled, allow_tf32=False, fp32_precision="ieee"))
        # Parents come first, so a setting that still differs is an explicit one, and inherited ones stay inherited.
        for owner in (backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul):
            override_setting(owner, "fp32_precision", "ieee")
        if matmul_precision != "highest":
            for owner in (backends.cuda.matmul, mkldnn.matmul):  # The legacy setter writes both.
                stack.callback(setattr, owner, "fp32_precision", "none")
            stack.callback(torch.set_float32_matmul_precision, matmul_precision)
            torch.set_float32_matmul_precision("highest")
        override_setting(cudnn, "benchmark", False)
        override_setting(cudnn, "deterministic", True)
        yield


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Seed PyTorch within the block, then restore the caller's RNG state."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Like `seed_torch`, and also for the global RNGs of NumPy and Python, which a user's detector may use."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        with seed_torch(seed):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
