"""Builds a `Detector` from a spec string, a module or a function."""

import copy
import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlgc.detectors.adapter import Adapter
from rlgc.detectors.detector import Detector, Origin, SpecWithWeights
from rlgc.detectors.exported import load_exported
from rlgc.detectors.io_config import parse_io_config, read_toml
from rlgc.detectors.models.architectures import NETWORKS, build_network
from rlgc.detectors.models.iidnet import load_published_checkpoint
from rlgc.detectors.models.score import ScoredNetwork
from rlgc.detectors.runtimes import FunctionModel, OnnxModel
from rlgc.detectors.state_dicts import load_checkpoint
from rlgc.detectors.worker import PREFIX, Worker
from rlgc.devices import select_device
from rlgc.errors import RlgcError, wrap_errors
from rlgc.factories import import_object, is_import_spec
from rlgc.files import StrPath
from rlgc.storage.headers import DetectorHeader, WeightsFile
from rlgc.storage.weights import BUNDLED, load_state_dict, load_weights

Spec = StrPath | SpecWithWeights | Detector | Callable[..., Any]
BUNDLED_DETECTORS = ("reference", "reference-diffusion", "reference-hardened")
IIDNET_PREFIX = "iidnet:"
FACTORY_REQUIREMENTS = "It must take no arguments, and return a torch.nn.Module or a function of one image."


@dataclass(frozen=True)
class _LoadedModel:
    model: Callable[..., Any]
    origin: Origin = field(default_factory=Origin)
    io_settings: dict[str, Any] = field(default_factory=dict)
    """The fields of `IOConfig` that the model's file or format implies."""
    weights: Path | None = None
    """The checkpoint that its TOML file names. It is not loaded yet, since `--weights` may override it."""


def _resolve_file(path: Path) -> Path:
    if not path.is_file():
        raise RlgcError(f"--detector: there is no file {path}.")
    return path.resolve()


def _load_safetensors(path: Path, device: torch.device) -> _LoadedModel:
    tensors, header = load_weights(path, DetectorHeader)
    if header.arch in NETWORKS:
        network = build_network(header.arch)
        loaded = _LoadedModel(ScoredNetwork(network) if header.score else network, Origin(arch=header.arch))
    elif header.base:
        try:
            loaded = _load_spec(header.base, path.parent, device)
        except RlgcError as error:
            raise RlgcError(f"{path} holds weights for {header.base}, relative to its directory. {error}") from error
    else:
        raise RlgcError(f"{path} does not say which class its weights are for. Pass it as --weights.")
    if not isinstance(loaded.model, nn.Module):
        raise RlgcError(f"{path} holds weights for {header.base}, which no longer returns a torch.nn.Module.")
    load_state_dict(loaded.model, tensors, path)
    return replace(loaded, io_settings=header.conventions)


def _call_factory(spec: str, directory: Path) -> _LoadedModel:
    factory, file = import_object(spec, directory)
    with wrap_errors(f"The factory {spec}", advice=FACTORY_REQUIREMENTS):
        model = factory()
    if not callable(model):
        raise RlgcError(f"The factory {spec} returned a {type(model).__name__}. {FACTORY_REQUIREMENTS}")
    location, _, name = spec.rpartition(":")
    return _LoadedModel(model, Origin(base=f"{file}:{name}" if location.endswith(".py") else spec, file=file))


def _load_spec(spec: str, directory: Path, device: torch.device) -> _LoadedModel:
    """Load the model that `spec` names. Its paths are relative to `directory`."""
    if spec in BUNDLED_DETECTORS:
        return _load_safetensors(BUNDLED / f"{spec}.safetensors", device)
    if spec.startswith(PREFIX):
        return _LoadedModel(Worker(spec.removeprefix(PREFIX), directory), io_settings={"file": "png"})
    if spec.startswith(IIDNET_PREFIX):
        path = _resolve_file(directory / spec.removeprefix(IIDNET_PREFIX))
        return _LoadedModel(load_published_checkpoint(path), Origin(arch="iidnet-published"))
    path = directory / spec
    match path.suffix.lower():
        case ".toml":
            model_spec, weights, io_config = read_toml(_resolve_file(path))
            loaded = _load_spec(model_spec, path.parent, device)
            io_settings = loaded.io_settings | io_config.model_dump(exclude_unset=True)
            return replace(loaded, io_settings=io_settings, weights=weights)
        case ".pth" | ".pt" | ".ckpt":
            raise RlgcError(
                f"--detector {spec} is a checkpoint. Pass it as --weights, and a function that builds the model as "
                "--detector file.py:factory."
            )
        case ".safetensors":
            return _load_safetensors(path, device)
        case ".onnx":
            path = _resolve_file(path)
            model = OnnxModel(path, device)
            return _LoadedModel(model, Origin(file=path), {"range": (0, 255)} if model.has_uint8_input else {})
        case ".pt2":
            path = _resolve_file(path)
            return _LoadedModel(load_exported(path, device), Origin(base=str(path), file=path))
    if not is_import_spec(spec):
        raise RlgcError(
            f"--detector {spec} is not understood. Pass {', '.join(BUNDLED_DETECTORS)}, file.py:factory, "
            "package.module:factory, command:PROGRAM, iidnet:IID_weights.pth, or "
            "a .onnx, .pt2, .safetensors or .toml file."
        )
    return _call_factory(spec, directory)


def _apply_weights(loaded: _LoadedModel, name: str, path: Path) -> _LoadedModel:
    """Load the checkpoint at `path` into `loaded.model`, in place."""
    if not isinstance(loaded.model, nn.Module):
        raise RlgcError(f"--weights needs a torch.nn.Module to load {path} into, and the detector {name} is not one.")
    load_checkpoint(loaded.model, path)
    with path.open("rb") as file:
        weights = WeightsFile(path=str(path), sha256=hashlib.file_digest(file, "sha256").hexdigest())
    spec = loaded.origin.spec
    spec = spec.spec if isinstance(spec, SpecWithWeights) else spec
    origin = replace(loaded.origin, spec=SpecWithWeights(spec, path) if spec else None, weights=weights)
    return replace(loaded, origin=origin)


def _copy_with_checkpoint(loaded: _LoadedModel, name: str, path: Path | None) -> _LoadedModel:
    """A module that the caller holds keeps its own weights."""
    if path is None:
        return loaded
    model = copy.deepcopy(loaded.model) if isinstance(loaded.model, nn.Module) else loaded.model
    return _apply_weights(replace(loaded, model=model), name, path)


def _move_to_device(module: nn.Module, device: torch.device) -> nn.Module:
    # Tensors created under `inference_mode` cannot take part in autograd, but copies of them can.
    if any(tensor.is_inference() for tensor in chain(module.parameters(), module.buffers())):
        module = copy.deepcopy(module)
    with wrap_errors(f"Moving the detector to {device}"):
        return module.to(device)


def _build_detector(loaded: _LoadedModel, name: str, device: torch.device, overrides: dict[str, Any]) -> Detector:
    model, io_config = loaded.model, parse_io_config(loaded.io_settings | overrides, name)
    if isinstance(model, nn.Module):
        return Detector(Adapter(_move_to_device(model, device), io_config), name, loaded.origin, device)
    if isinstance(model, Worker):
        model.timeout = io_config.timeout
    if not isinstance(model, OnnxModel):
        model = FunctionModel(model, io_config)
    return Detector(Adapter(model, io_config), name, loaded.origin, torch.device("cpu"))


def _reconfigure_detector(
    detector: Detector, device: torch.device, weights: Path | None, overrides: dict[str, Any]
) -> Detector:
    if not (overrides or weights) and device == detector.device:
        return detector
    model = detector.adapter.model
    model = model.function if isinstance(model, FunctionModel) else model
    loaded = _LoadedModel(model, detector.origin, detector.io_config.model_dump(exclude_defaults=True))
    loaded = _copy_with_checkpoint(loaded, detector.name, weights)
    reconfigured = _build_detector(loaded, detector.name, device, overrides)
    reconfigured.set_batch_size(detector.requested_batch_size)
    return reconfigured


@torch.inference_mode(False)
def load_detector(spec: Spec, *, weights: StrPath | None = None, device: str = "auto", **conventions: Any) -> Detector:
    """Wrap any model as a detector. A module is moved to the device, and is in evaluation mode during each call.

    Args:
        spec: A string as for `--detector`, a `torch.nn.Module`, a function of one image, or a loaded detector.
        weights: A .pth, .pt, .ckpt or .safetensors checkpoint to load into the module. All keys must match. A module
            or detector object is copied first.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`. With `auto`, a loaded detector stays on its device.
        conventions: The input/output config, as the settings of a `detector.toml`. They override the detector's own.
    """
    weights_path = None if weights is None else Path(weights).expanduser()
    if isinstance(spec, SpecWithWeights):
        weights_path, spec = weights_path or spec.weights, spec.spec
    if isinstance(spec, Detector):
        selected_device = spec.device if device == "auto" else select_device(device)
        return _reconfigure_detector(spec, selected_device, weights_path, conventions)
    selected_device = select_device(device)
    if isinstance(spec, str | os.PathLike):
        name = os.fspath(spec)
        loaded = _load_spec(name, Path(), selected_device)
        loaded = replace(loaded, origin=replace(loaded.origin, spec=name))
        if weights_path := weights_path or loaded.weights:
            loaded = _apply_weights(loaded, name, weights_path)
        if isinstance(loaded.model, nn.Module):
            with suppress(NotImplementedError):  # An exported module keeps the mode that it was exported in.
                loaded.model.eval()
    elif callable(spec):
        name = getattr(spec, "__name__", type(spec).__name__)
        loaded = _copy_with_checkpoint(_LoadedModel(spec), name, weights_path)
    else:
        raise RlgcError(f"A detector is a spec string, a torch.nn.Module or a function, not a {type(spec).__name__}.")
    return _build_detector(loaded, name, selected_device, conventions)


def copy_with_weights(detector: Detector, tensors: Mapping[str, torch.Tensor], path: Path) -> Detector:
    """Return a copy of `detector` with the weights `tensors`, which were read from `path`."""
    updated = copy.deepcopy(detector)
    assert updated.network is not None
    load_state_dict(updated.network, tensors, path)
    updated.name, updated.origin = str(path), replace(detector.origin, spec=None, weights=None)
    return updated


def describe_origin(detector: Detector, weights_file: Path) -> DetectorHeader:
    """Return the header that makes `weights_file`, with new weights for `detector`, loadable as a spec."""
    base = detector.origin.base
    if base and Path(base).is_absolute():
        with suppress(ValueError):  # No relative path leads to another Windows drive.
            base = Path(os.path.relpath(base, weights_file.resolve().parent)).as_posix()
    io_settings = detector.io_config.model_dump(mode="json", exclude_defaults=True)
    has_score = detector.origin.arch is not None and isinstance(detector.network, ScoredNetwork)
    return DetectorHeader(
        arch=detector.origin.arch,
        base=base,
        initial_weights=detector.origin.weights,
        score=has_score,
        conventions=io_settings,
    )


def load_with_options(
    spec: Spec,
    device: str,
    *,
    weights: StrPath | None = None,
    tile: int | None = None,
    random: bool = False,
    timeout: float | None = None,
) -> Detector:
    """Load a detector with the options of a command. An unset option keeps the detector's own setting."""
    options: dict[str, Any] = {"weights": weights, "tile": tile, "random": random or None, "timeout": timeout}
    return load_detector(spec, device=device, **{name: value for name, value in options.items() if value is not None})
