"""Errors that the user can fix. The command line prints them and exits with status 2."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

MAX_LISTED_ITEMS = 200
OUT_OF_MEMORY_ADVICE = (
    "Pass --tile 1024 for large images, a smaller --batch-size, a smaller --crop for training, "
    "or a --device with more memory."
)


class RlgcError(Exception):
    """Invalid input. The message names the file or option, and the fix."""


class DetectorError(RlgcError):
    """The detector's predictions are invalid or inconsistent, so no verdict may rest on them."""


class DetectorCrash(DetectorError):
    """The detector raised an exception."""


def format_list(heading: str, items: Sequence[str]) -> str:
    """Return `heading` above an indented list of `items`, for errors that concern many files."""
    overflow = [f"and {len(items) - MAX_LISTED_ITEMS} more"] if len(items) > MAX_LISTED_ITEMS else []
    return "\n  ".join([heading, *items[:MAX_LISTED_ITEMS], *overflow])


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RlgcError(
            f"This needs the '{extra}' extra ({error}). In rlgc's source directory, run: pip install \".[{extra}]\""
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Match on the message, since PyTorch's CPU allocator, OpenCV and ONNX Runtime raise generic exception types."""
    phrases = ("out of memory", "allocate memory", "insufficient memory", "failed to allocate", "bad_alloc")
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in phrases)


@contextmanager
def wrap_errors(subject: str, error_type: type[RlgcError] = RlgcError, advice: str = "") -> Iterator[None]:
    """Convert whatever the user's code raises, `SystemExit` included, to `error_type` with `subject` in its message."""
    try:
        yield
    except RlgcError:
        raise
    except SystemExit as error:
        raise error_type(f"{subject} called sys.exit({error.code!r}). It must return a result instead.") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise error_type(f"{subject} ran out of memory ({str(error)[:200]}). {OUT_OF_MEMORY_ADVICE}") from error
        raise error_type(f"{subject} raised {type(error).__name__}: {error}{advice and '. '}{advice}") from error
