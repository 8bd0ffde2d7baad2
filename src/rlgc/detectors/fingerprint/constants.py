"""Describes the values that configure a model, identically in every process."""

import hashlib
import re
import tempfile
from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from types import MappingProxyType, SimpleNamespace

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

MAX_ITEMS = 100_000
"""The number of container items described for one variable. A container beyond it is described by its length."""
MAX_DEPTH = 12
DEVICE_PATTERN = re.compile(r"(cpu|cuda|mps)(:\d+)?")


def _describe_text(text: str) -> str | None:
    """Leave out what varies between machines and processes: devices, absolute directories and temporary files."""
    path = PurePath(text)
    if path.is_absolute():
        return path.name if path.suffix and not path.is_relative_to(tempfile.gettempdir()) else None
    return None if DEVICE_PATTERN.fullmatch(text) else text


class ConstantDescriber:
    """Describes one variable.

    Args:
        is_state: Whether a value, under the given attribute name or key, is modified by the model's code.
        is_read: Whether the model's code reads an attribute of this name.
    """

    def __init__(self, is_state: Callable[[str, object], bool], is_read: Callable[[str], bool]) -> None:
        self._is_state, self._is_read = is_state, is_read
        self._remaining_items = MAX_ITEMS

    def describe_value(self, value: object, depth: int = 0) -> str | None:
        """Return None for a value that is not config."""
        match value:
            case Tensor() if value.layout == torch.strided and not value.is_meta:
                return self.describe_value(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
            case np.ndarray() if not value.dtype.hasobject:
                return hashlib.sha256(value.tobytes()).hexdigest()
            case Enum():
                return value.name
            case int() | float() | np.number() | np.bool_() | bytes() | range():
                return str(value)
            case str() | PurePath():
                return _describe_text(str(value))
            case dict() | MappingProxyType() | tuple() | list() | set() | frozenset():
                return self._describe_container(value, depth + 1)
            case Namespace() | SimpleNamespace() | BaseModel():
                return self._describe_attributes(value, vars(value), depth)
        if is_dataclass(value) and not isinstance(value, type):
            return self._describe_attributes(value, [field.name for field in fields(value)], depth)
        return None

    def _describe_attributes(self, instance: object, names: Collection[str], depth: int) -> str:
        return self._describe_container(
            {name: getattr(instance, name, None) for name in names if self._is_read(name)}, depth + 1
        )

    def _describe_container(self, container: Collection[object], depth: int) -> str:
        if depth > MAX_DEPTH or len(container) > self._remaining_items:
            return f"{len(container)} items"
        self._remaining_items -= len(container)
        if isinstance(container, dict | MappingProxyType):
            descriptions = [
                f"{self.describe_value(key, depth)}: {self.describe_value(item, depth)}"
                for key, item in list(container.items())
                if not self._is_state(key if isinstance(key, str) else "", item)
            ]
        else:
            descriptions = [str(self.describe_value(item, depth)) for item in container if not self._is_state("", item)]
        ordered = descriptions if isinstance(container, list | tuple) else sorted(descriptions)
        return hashlib.sha256(ascii(ordered).encode()).hexdigest()
