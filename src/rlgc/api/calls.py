"""The decorator and argument parsers shared by the public functions that run a network."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from rlgc.api import notebook
from rlgc.arguments import get_signature, to_list, validate_keywords
from rlgc.data.corruptions import Corruption, parse_corruption
from rlgc.detectors.worker import stop_workers_on_exit
from rlgc.devices import disable_tf32, suspend_autocast
from rlgc.errors import RlgcError
from rlgc.files import StrPath, require_suffix


def wrap_public_call[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Isolate `function` from the caller's `no_grad`, `inference_mode`, autocast and TF32 settings.

    The wrapper also validates keywords, stops `command:` workers on return, and shows progress in notebooks.
    """
    accepts_progress = "progress" in get_signature(function).parameters

    @functools.wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> T:
        if accepts_progress and "progress" not in keywords and notebook.is_in_notebook():
            with notebook.show_progress() as progress:
                return call_function(*arguments, **keywords | {"progress": progress})  # type: ignore[arg-type]
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            suspend_autocast(),
            disable_tf32(),
            stop_workers_on_exit(),
        ):
            try:
                return function(*arguments, **keywords)
            except SystemExit as error:
                raise RlgcError(
                    f"The detector's code called sys.exit({error.code!r}) before rlgc.{function.__name__} finished."
                ) from error

    return validate_keywords(call_function)


def parse_weights_path(out: StrPath) -> Path:
    require_suffix(Path(out), ".safetensors")
    return Path(out)


def parse_preprocessing(names: str | Sequence[str], seed: int) -> list[Corruption]:
    """Parse the values of `--through`."""
    steps = []
    for name in to_list(names):
        if (step := parse_corruption(name, seed)) is None:
            raise RlgcError(
                f"--through {name} is unknown. Pass a corruption such as jpeg-90, resize-75, blur-3 or gaussian-3."
            )
        steps.append(step)
    return steps
