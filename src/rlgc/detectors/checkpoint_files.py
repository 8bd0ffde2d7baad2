"""Reading a user's checkpoint without running any code from it."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rlgc.errors import RlgcError, is_out_of_memory


class _SkippedObject:
    """Replaces an object that is saved beside the weights. Its value is not needed, so it is never constructed."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


SKIPPED_TYPES = (
    *("argparse.Namespace", "types.SimpleNamespace", "datetime.datetime", "datetime.timedelta"),
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{system}Path" for module in ("pathlib", "pathlib._local") for system in ("Posix", "Windows")),
)
CONFIG_TYPES = ("easydict.EasyDict", "yacs.config.CfgNode")
"""Subclasses of `dict`, which are read as plain mappings."""
SAFE_GLOBALS: list[Any] = [
    *((_SkippedObject, name) for name in SKIPPED_TYPES),
    *((OrderedDict, name) for name in CONFIG_TYPES),
]
SAVE_STATE_DICT = "If you trust the file, load it yourself, and save it with torch.save(model.state_dict(), FILE)."


def _explain_failure(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(64).lstrip()
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the checkpoint. Run git lfs pull."
    if start.lower().startswith((b"<!doctype", b"<html")):
        return "is a web page, not the checkpoint. Download it again."
    if start.startswith(pickle.PROTO) and path.suffix.lower() != ".safetensors":
        return f"is a plain pickle, as before PyTorch 1.6, which weights_only loading rejects. {SAVE_STATE_DICT}"
    if isinstance(error, pickle.UnpicklingError) and start.startswith(b"PK"):
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            return f"holds a pickled {match[1]}, and unpickling that could run code. {SAVE_STATE_DICT}"
        return f"has a pickle protocol or a container type that weights_only loading rejects. {SAVE_STATE_DICT}"
    if "TorchScript" in str(error):
        return f"is a TorchScript archive, which holds code. {SAVE_STATE_DICT}"
    return f"is truncated, or was not written by torch.save or safetensors ({type(error).__name__}). Copy it again."


def read_checkpoint(path: Path, option: str) -> object:
    """Return the content of a safetensors or `torch.save` file, with every tensor on the CPU.

    Error messages start with `option`, the command-line option that named `path`.
    """
    if not path.is_file():
        raise RlgcError(f"{option}: there is no file {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(SAFE_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler raises many types on a damaged file.
        if is_out_of_memory(error):
            raise
        raise RlgcError(f"{option} {path} {_explain_failure(path, error)}") from error
