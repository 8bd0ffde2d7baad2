"""Validation and parsing of the arguments of public functions."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

from rlgc.errors import RlgcError

type BoundedValue = tuple[float | None, float] | tuple[float | None, float, float]
"""A value, its minimum and, optionally, its maximum. A value of None is always valid."""


def _format_option(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def require_range(**options: BoundedValue) -> None:
    """Raise unless each value is a number within its bounds. The message names the keyword as an option."""
    for keyword, (value, minimum, *maximum) in options.items():
        if value is not None and not (isinstance(value, Real) and minimum <= value <= min(maximum, default=value)):
            bounds = f"from {minimum} to {maximum[0]}" if maximum else f"at least {minimum}"
            raise RlgcError(f"{_format_option(keyword)} must be a number, {bounds}, not {value!r}.")


def require_integer(**options: BoundedValue) -> None:
    """Like `require_range`, for integers."""
    require_range(**options)
    for keyword, (value, *_) in options.items():
        if value is not None and not hasattr(value, "__index__"):
            raise RlgcError(f"{_format_option(keyword)} must be an integer, not {value!r}.")


def parse_epsilon(epsilon: float | str) -> int:
    """Return the L-inf bound in 8-bit pixel values, given as `4`, `"4/255"` or the float `4 / 255`."""
    numerator, slash, denominator = str(epsilon).partition("/")
    with suppress(ValueError):
        value = float(numerator)
        if not slash and 0 < value < 1 and math.isclose(value * 255, round(value * 255), rel_tol=1e-6):
            return round(value * 255)
        if value.is_integer() and 1 <= value <= 255 and (not slash or float(denominator) == 255):
            return int(value)
    raise RlgcError(
        f"--epsilon must be an integer from 1 to 255, in 8-bit pixel values, not {epsilon}. For 4/255, give 4 or 4/255."
    )


def require_known(description: str, names: Iterable[str], known_names: Collection[str]) -> None:
    """Raise for the first of `names` that is not in `known_names`, and suggest the closest match."""
    for name in names:
        if name not in known_names:
            matches = difflib.get_close_matches(name, list(known_names), n=1)
            suggestion = f" Did you mean {matches[0]}?" if matches else ""
            raise RlgcError(f"{description} {name} is unknown.{suggestion} Choose from: {', '.join(known_names)}.")


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, even if its annotations name types imported only for type checking."""
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def validate_keywords[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that a misspelled keyword raises `RlgcError` with the closest match."""
    parameters = get_signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function

    @functools.wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> T:
        require_known(f"{function.__name__}: the keyword", keywords, parameters)
        return function(*arguments, **keywords)

    return call_function


def to_list(value: Any) -> list[Any]:
    """Convert an argument that may be None, a single value or an iterable of values."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
