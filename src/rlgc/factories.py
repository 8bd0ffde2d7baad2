"""Import of the user's object that `file.py:name` or `package.module:name` specifies."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rlgc.errors import RlgcError, wrap_errors


def is_import_spec(spec: str) -> bool:
    location, _, name = spec.rpartition(":")
    return bool(location) and name.isidentifier()


def _import_file(path: Path) -> ModuleType:
    name = f"_rlgc_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    # Cached bytecode would miss an edit that keeps the file's size and its mtime in seconds.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def import_object(spec: str, directory: Path) -> tuple[Any, Path | None]:
    """Return the object that `spec` names, relative to `directory`, and its module's file.

    The file's own directory, or else `directory`, is added to `sys.path`, as it is for a script.
    """
    location, _, name = spec.rpartition(":")
    path = (directory / location).resolve() if location.endswith(".py") else None
    if path and not path.is_file():
        raise RlgcError(f"{spec}: there is no file {path}.")
    search_path = str(path.parent if path else directory.resolve())
    if search_path not in sys.path:
        sys.path.insert(0, search_path)
    with wrap_errors(f"{spec}: importing it"):
        module = _import_file(path) if path else importlib.import_module(location)
    if not hasattr(module, name):
        raise RlgcError(f"{spec}: {location} defines no '{name}'.")
    return getattr(module, name), Path(module.__file__) if module.__file__ else None
