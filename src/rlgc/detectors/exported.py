"""Safe loading of `.pt2` files. `torch.export.load` unpickles arbitrary objects, so files with any are rejected."""

import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlgc.errors import RlgcError


class _UnsafeEntryError(Exception):
    """An archive entry holds pickled objects or compiled code."""


def _replace_device_with_cpu(node: dict[str, Any]) -> dict[str, Any]:
    is_device = node.keys() == {"type", "index"} and isinstance(node["type"], str)
    return {"type": "cpu", "index": None} if is_device else node


def _sanitize_entry(name: str, content: bytes) -> bytes:
    """Return an archive entry as if it had been exported on a CPU, or raise if it is unsafe to load."""
    if "aotinductor" in name:
        raise _UnsafeEntryError(name)
    if name.endswith(".json"):
        record = json.loads(content, object_hook=_replace_device_with_cpu)
        payloads = record["config"].values() if name.endswith("_config.json") else ()
        for payload in payloads:
            if payload["use_pickle"] or not payload["path_name"].startswith(("weight_", "tensor_")):
                raise _UnsafeEntryError(name)
        return json.dumps(record).encode()
    if content and (name.endswith(".pt") or name.startswith(("serialized_state", "serialized_constants"))):
        try:
            tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise _UnsafeEntryError(name) from error
        buffer = io.BytesIO()
        torch.save(tensors, buffer)
        return buffer.getvalue()
    return content


def load_exported(path: Path, device: torch.device) -> nn.Module:
    from torch.export.passes import move_to_device_pass

    buffer = io.BytesIO()
    try:
        with zipfile.ZipFile(path) as archive, zipfile.ZipFile(buffer, "w") as sanitized:
            for entry in archive.infolist():
                if entry.filename.split("/")[1:2] != ["extra"]:  # The `extra_files` of `torch.export.save`.
                    sanitized.writestr(entry.filename, _sanitize_entry(entry.filename.lower(), archive.read(entry)))
        buffer.seek(0)
        return move_to_device_pass(torch.export.load(buffer), device).module()
    except _UnsafeEntryError as error:
        raise RlgcError(
            f"{path} holds pickled objects or compiled code ({error}), which rlgc does not load. "
            "If you trust it, load it in a factory and pass that as file.py:name."
        ) from error
    except Exception as error:
        raise RlgcError(f"{path} is truncated or is not from torch.export.save ({error}). Export it again.") from error
