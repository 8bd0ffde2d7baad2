"""Finds the code, weights and constants that a model in memory depends on."""

import dis
import importlib.metadata
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlgc.detectors.fingerprint.constants import ConstantDescriber
from rlgc.detectors.fingerprint.mutations import find_mutated_names, is_mutating_method
from rlgc.detectors.fingerprint.source_files import find_module_files, is_library_file, normalize_source
from rlgc.storage.weights import hash_weights

MAIN_MODULE_NAMES = {"__main__", "__mp_main__"}
CONSTRUCTOR_NAMES = {"__init__", "__post_init__"}
REFLECTION_NAMES = {"vars", "asdict", "model_dump", "__dict__"}
"""Code that uses one of these may read any attribute."""
MODULE_INTERNALS = frozenset(vars(nn.Module()))
GENERATED_CODE_PREFIXES = ("__create_fn__", "__annotate")
"""Methods that `dataclass` and the compiler generate."""


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function and class nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


@lru_cache(maxsize=256)
def _compile_source(content: bytes) -> frozenset[CodeType]:
    with suppress(SyntaxError, ValueError):
        return frozenset(_iterate_code(compile(content, "<fingerprint>", "exec", dont_inherit=True)))
    return frozenset()


def _describe_bytecode(code: CodeType) -> str:
    """The fallback for code without a matching source. It depends on the Python version."""
    parts: list[object] = []
    for nested_code in _iterate_code(code):
        constants = (value for value in nested_code.co_consts if not isinstance(value, CodeType))
        parts += [nested_code.co_code, nested_code.co_names]
        parts += [sorted(map(ascii, value)) if isinstance(value, frozenset) else value for value in constants]
    return ascii(parts)


@cache
def _describe_library(package: str) -> str:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__", "")
    with suppress(importlib.metadata.PackageNotFoundError):
        version = version or importlib.metadata.version(package)
    return f"{package} {str(version).partition('+')[0]}"  # The CPU and CUDA builds of a release count as equal.


class ObjectGraph:
    """Everything that `model` reaches through attributes, closures and global variables.

    A module of the user's contributes its file to `source_files`, and a library its version. A script or a notebook
    also holds unrelated code, so it contributes only the functions and global variables that the model reaches.
    """

    def __init__(self, model: object) -> None:
        self.source_files: set[Path] = set()
        self._libraries: set[str] = set()
        self._descriptions: list[str] = []
        self._variables: list[tuple[str, Any, bool]] = []
        """The name, the value, and whether it counts only if the code reads an attribute of that name."""
        self._functions: list[CodeType] = []
        self._read_names: set[str] = set()
        self._assigned_names: set[str] = set()
        self._mutated_ids: set[int] = set()
        self._hashed_modules: set[int] = set()
        self._pending: deque[object] = deque([model])
        visited: dict[int, object] = {}
        while self._pending:
            value = self._pending.popleft()
            if id(value) not in visited:
                visited[id(value)] = value  # The reference keeps the id unique.
                self._visit_value(value)
        self._mutated_names = find_mutated_names(self._functions)
        # A container is state under each of its names.
        self._mutated_ids.update([id(value) for name, value, _ in self._variables if self._is_mutated(name, value)])

    def list_descriptions(self) -> list[str]:
        """Return what identifies the model besides `source_files`. State that its code modifies is left out."""
        descriptions = [*sorted(map(_describe_library, self._libraries)), *self._descriptions]
        descriptions_by_id: dict[int, str | None] = {}
        for name, value, requires_read in self._variables:
            if self._is_state(name, value) or (requires_read and not self._is_read(name)):
                continue
            if id(value) not in descriptions_by_id:
                descriptions_by_id[id(value)] = ConstantDescriber(self._is_state, self._is_read).describe_value(value)
            if (description := descriptions_by_id[id(value)]) is not None:
                descriptions.append(f"{name} = {description}")
        return descriptions

    def _is_mutated(self, name: str, value: object) -> bool:
        is_immutable = value is None or isinstance(value, int | float | str | np.generic)
        return id(value) in self._mutated_ids or (name in self._mutated_names and not is_immutable)

    def _is_state(self, name: str, value: object) -> bool:
        return name in self._assigned_names or self._is_mutated(name, value)

    def _is_read(self, name: str) -> bool:
        return name in self._read_names or not REFLECTION_NAMES.isdisjoint(self._read_names)

    def _visit_value(self, value: object) -> None:
        match value:
            case ModuleType():
                self._register_namespace(vars(value))
            case FunctionType():
                self._visit_function(value)
            case MethodType():
                self._pending += value.__func__, value.__self__
            case BuiltinMethodType() if is_mutating_method(value.__name__):
                self._mutated_ids.add(id(value.__self__))
            case staticmethod() | classmethod():
                self._pending.append(value.__func__)
            case property():
                self._pending.append(value.fget)
            case partial():
                self._add_variables({"func": value.func, "args": value.args, **value.keywords})
            case dict():
                self._pending += filter(callable, value.values())
            case list() | tuple():
                self._pending += filter(callable, value)
            case type():
                self._visit_class(value)
            case _:
                self._visit_instance(value)

    def _register_namespace(self, namespace: Mapping[str, Any]) -> bool:
        """Record the file or the library of a module's `namespace`, and return whether it is the user's."""
        name, file = namespace.get("__name__") or "", namespace.get("__file__")
        package = name.partition(".")[0]
        if file is None or name in MAIN_MODULE_NAMES:
            return package not in sys.stdlib_module_names and not package.startswith(("torch", "namedtuple_"))
        if is_library_file(Path(file)):
            if package not in sys.stdlib_module_names and package != "rlgc":
                self._libraries.add(package)
            return False
        if Path(file).is_file():
            self.source_files.add(Path(file))
        return True

    def _register_class(self, cls: type) -> bool:
        if cls.__module__ == "builtins":  # So is the module of a class that `exec` defines.
            return any(isinstance(member, FunctionType) for member in vars(cls).values())
        module = sys.modules.get(cls.__module__)
        return self._register_namespace(vars(module) if module else {"__name__": cls.__module__})

    def _add_variables(self, variables: Mapping[str, Any]) -> None:
        self._variables += [(name, value, False) for name, value in variables.items() if not name.startswith("__")]
        self._pending += variables.values()

    def _add_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Other attributes than numbers and arrays count only if they are read, since many are labels or metadata."""
        for name, value in attributes.items():
            if name not in MODULE_INTERNALS:
                is_numeric = isinstance(value, int | float | tuple | np.number | np.ndarray | Tensor)
                self._variables.append((name, value, not is_numeric))
        self._pending += attributes.values()

    def _visit_class(self, cls: type) -> None:
        self._pending += cls.__bases__
        if self._register_class(cls):
            members = vars(cls).items()
            variables = {name: value for name, value in members if callable(value) or not name.startswith("__")}
            self._add_attributes(variables)

    def _visit_instance(self, instance: object) -> None:
        self._pending.append(type(instance))
        attributes = dict(getattr(instance, "__dict__", {}))
        if isinstance(instance, nn.Module):
            if id(instance) not in self._hashed_modules:
                self._hashed_modules.update(map(id, instance.modules()))
                self._descriptions.append(hash_weights(instance))
            attributes.pop("training", None)
            # PyTorch's own layers declare their hyperparameters, such as `stride` or `negative_slope`.
            hyperparameters = sorted(attributes.keys() & getattr(type(instance), "__constants__", ()))
            self._add_variables({name: attributes[name] for name in hyperparameters})
        if self._register_class(type(instance)):
            self._add_attributes(attributes)
        elif callable(instance):
            self._pending += (value for value in attributes.values() if callable(value) or isinstance(value, dict))

    def _visit_function(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if code.co_qualname.startswith(GENERATED_CODE_PREFIXES) or code.co_name.startswith(GENERATED_CODE_PREFIXES):
            return
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                closure[name] = cell.cell_contents
        if not self._register_namespace(namespace):
            self._pending += filter(callable, closure.values())  # A library's decorator may wrap the user's function.
            return

        self._describe_code(code, _is_interactive(namespace))
        parameters = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
        self._add_variables({**closure, **defaults, **(function.__kwdefaults__ or {})})
        global_names = sorted(self._scan_instructions(code) & namespace.keys())
        attribute_names = {name for nested_code in _iterate_code(code) for name in nested_code.co_names}
        for value in (*closure.values(), *(namespace[name] for name in global_names)):
            if isinstance(value, ModuleType) and self._register_namespace(vars(value)):
                self._add_variables({name: vars(value)[name] for name in sorted(attribute_names & vars(value).keys())})
        self._add_variables({name: namespace[name] for name in global_names})

    def _describe_code(self, code: CodeType, is_interactive: bool) -> None:
        path = Path(code.co_filename)
        if path.is_file() and code not in _compile_source(path.read_bytes()):  # It was edited after its import.
            self._descriptions.append(_describe_bytecode(code))
        elif is_interactive:
            try:
                self._descriptions.append(normalize_source(inspect.getsource(code)))
            except OSError:
                self._descriptions.append(_describe_bytecode(code))

    def _scan_instructions(self, function_code: CodeType) -> set[str]:
        """Record what a function imports, reads and assigns, and return the global names that it reads."""
        global_names = set()
        for code in _iterate_code(function_code):
            is_constructor = code.co_name in CONSTRUCTOR_NAMES
            if not is_constructor and (code is function_code or function_code.co_name in CONSTRUCTOR_NAMES):
                self._functions.append(code)
            self._read_names.update(value for value in code.co_consts if isinstance(value, str))  # For `getattr`.
            for instruction in dis.get_instructions(code):
                match instruction.opname:
                    case "LOAD_GLOBAL":
                        global_names.add(instruction.argval)
                    case "IMPORT_NAME":
                        self.source_files.update(find_module_files(instruction.argval, ()))
                    case "LOAD_ATTR":
                        self._read_names.add(instruction.argval)
                    case "STORE_GLOBAL":
                        self._assigned_names.add(instruction.argval)
                    case "STORE_ATTR" if not is_constructor:
                        self._assigned_names.add(instruction.argval)
                    case "STORE_DEREF" if instruction.argval in code.co_freevars:
                        self._assigned_names.add(instruction.argval)
        self._read_names |= global_names & REFLECTION_NAMES
        return global_names


def _is_interactive(namespace: Mapping[str, Any]) -> bool:
    """Return whether `namespace` is that of the main script, a notebook or an `exec` call."""
    return namespace.get("__name__") in MAIN_MODULE_NAMES or not namespace.get("__file__")
