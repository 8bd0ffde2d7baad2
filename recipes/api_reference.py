"""Prints docs/api.md from the docstrings: python recipes/api_reference.py > docs/api.md"""

import inspect
import re
from collections.abc import Callable, Iterator

import rlgc
from rlgc.api.hardening_job import Hardened
from rlgc.arguments import get_signature
from rlgc.evaluation.cost_estimate import Forecast, Work
from rlgc.evaluation.gates.baseline import Change

INTRODUCTION = """# API reference

The names that `import rlgc` exports, and the records that they return. `recipes/api_reference.py` writes this page from
the docstrings. [Python and notebooks](notebooks.md) has an example.
"""
RETURN_TYPES = (Forecast, Work, Change, Hardened)


def format_signature(function: Callable[..., object]) -> str:
    parameters = get_signature(function).parameters.values()
    unannotated = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
    return re.sub(r"\w+Path\(.*?\)", "bundled", re.sub(r"<function (\w+) at \w+>", r"\1", str(unannotated)))


def format_docstring(value: object) -> Iterator[str]:
    text, _, arguments = inspect.cleandoc(value.__doc__ or "").partition("\n\nArgs:\n")
    if text and not text.startswith(f"{getattr(value, '__name__', '')}("):
        yield f"{text}\n"
    if arguments:
        yield "| Parameter | Meaning |\n|---|---|"
        for entry in re.split(r"\n(?=    \w+: )", arguments):
            name, _, meaning = " ".join(entry.split()).partition(": ")
            yield f"| `{name}` | {meaning} |"
        yield ""


def format_members(cls: type) -> Iterator[str]:
    if fields := getattr(cls, "__dataclass_fields__", None) or getattr(cls, "_fields", None):
        yield f"Fields: {', '.join(f'`{name}`' for name in fields)}.\n"
    for name, member in inspect.getmembers(cls):
        function = getattr(member, "fget", getattr(member, "func", member))
        if inspect.isfunction(function) and function.__doc__ and (name == "__call__" or name[0] != "_"):
            yield f"### `{cls.__name__}.{name}{format_signature(member) if function is member else ''}`\n"
            yield from format_docstring(function)


def render_page() -> str:
    lines = [INTRODUCTION]
    public = sorted((getattr(rlgc, name) for name in rlgc.__all__), key=lambda v: (inspect.isclass(v), v.__name__))
    for value in (*public, *RETURN_TYPES):
        lines.append(f"## {value.__name__}\n")
        has_constructor = (
            inspect.isclass(value) and inspect.isfunction(value.__init__) and not hasattr(value, "__match_args__")
        )
        if inspect.isfunction(value) or has_constructor:
            lines.append(f"`rlgc.{value.__name__}{format_signature(value.__init__ if has_constructor else value)}`\n")
        lines += [*format_docstring(value), *(format_members(value) if inspect.isclass(value) else ())]
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_page(), end="")
