"""The `forge` command. Heavy imports are deferred until it runs, so that --help is fast."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlgc
from rlgc.cli import options
from rlgc.cli.app import register_command


@register_command
def forge(
    photos: Annotated[Path, Argument(metavar="PHOTOS", hidden=True)],
    out: Annotated[Path, Option(help="A new directory for X.png and X_mask.png. The same command resumes.")],
    count: Annotated[int | None, Option(help="The number of forgeries. Default: one per photo.")] = None,
    inpainter: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="telea, ns, biharmonic (the default three), fsr, patchmatch, latent, diffusers:MODEL or "
            "file.py:name. Repeatable.",
        ),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
) -> None:
    """Generate inpainted images and their masks from PHOTOS, a directory of authentic photos."""
    from rlgc.cli import display

    with display.show_progress() as progress:
        forgeries = rlgc.forge(
            photos, out, count=count, inpainters=inpainter or (), seed=seed, device=device, progress=progress
        )
    display.print_text(f"{out} holds {len(forgeries)} forgeries and their masks.")
