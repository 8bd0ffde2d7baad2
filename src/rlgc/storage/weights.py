"""The file format of policies, detectors and checkpoints: safetensors with a JSON header."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from rlgc.errors import RlgcError
from rlgc.files import write_atomically
from rlgc.storage.base import FORMAT_VERSION
from rlgc.storage.headers import Header

BUNDLED = Path(__file__).parents[1] / "bundled"


def save_weights(path: Path, tensors: Mapping[str, Tensor], header: Header) -> None:
    cpu_tensors = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
    write_atomically(path, save(cpu_tensors, {"rlgc": header.model_dump_json()}))


def load_weights[H: Header](path: Path, header_type: type[H]) -> tuple[dict[str, Tensor], H]:
    kind = header_type.model_fields["kind"].default
    if not path.is_file():
        raise RlgcError(f"{path}: no such {kind} file.")
    try:
        with safe_open(path, "pt") as file:
            header_json = (file.metadata() or {}).get("rlgc")
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise RlgcError(f"{path} is truncated or is not a safetensors file ({error}). Copy it again.") from error
    if header_json is None:
        raise RlgcError(
            f"{path} was not written by rlgc: it has no rlgc metadata. To use your own weights, pass a factory as "
            "--detector file.py:name, and this file as --weights."
        )
    try:
        header = Header.model_validate_json(header_json)
        if header.kind != kind:
            raise RlgcError(f"{path} holds a {header.kind}, but a {kind} is expected.")
        if header.format_version > FORMAT_VERSION:
            raise RlgcError(f"{path} has format version {header.format_version}. Upgrade rlgc to open it.")
        return tensors, header_type.model_validate_json(header_json)
    except ValidationError as error:
        raise RlgcError(f"{path} has a corrupt or outdated header. Copy it again, or delete it.") from error


def load_state_dict(network: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Load `tensors`, read from `path`, into `network`. All keys and shapes must match."""
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        raise RlgcError(f"{path} does not match {type(network).__name__}: {str(error)[:400]}") from error


def hash_weights(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for key, value in network.state_dict().items():
        if isinstance(value, Tensor):
            digest.update(key.encode())
            digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
