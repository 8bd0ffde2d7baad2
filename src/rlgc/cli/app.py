"""The Typer application, and what its commands share: logging, error handling and the exit status."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from rlgc.errors import OUT_OF_MEMORY_ADVICE, RlgcError, is_out_of_memory
from rlgc.progress import forward_log_records

EXIT_GATE_FAILED, EXIT_ERROR = 1, 2

app = typer.Typer(
    help="Audit and harden inpainting detectors with a learned attack of under 10 queries.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"rlgc {version('rlgc')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def _format_error(error: BaseException) -> str:
    if isinstance(error, RlgcError):
        return str(error)
    if is_out_of_memory(error):
        return f"Out of memory. {OUT_OF_MEMORY_ADVICE} The same command resumes the job."
    if isinstance(error, OSError):
        return f"{error}. Fix the cause, and run the same command to resume."
    return f"Unexpected {type(error).__name__}: {error}. Set RLGC_TRACEBACK=1 to print the traceback."


def distribute_under_torchrun[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Run `function` inside the process group if torchrun started this process."""

    @functools.wraps(function)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return function(*args, **kwargs)
        from rlgc import distributed

        with distributed.join_process_group():
            return function(*args, **kwargs)

    return run_command


def register_command[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Add `function` to the application. Only a failed gate exits with status 1; every error exits with 2."""

    @functools.wraps(function)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        from rlgc.cli import display

        try:
            with forward_log_records(display.show_log_record):
                function(*args, **kwargs)
        except typer.Exit:
            raise
        except (Exception, SystemExit) as error:
            if os.environ.get("RLGC_TRACEBACK"):
                sys.excepthook(type(error), error, error.__traceback__)
            print(f"Error: {_format_error(error)}", file=sys.stderr)
            raise typer.Exit(EXIT_ERROR) from error

    return app.command()(run_command)
