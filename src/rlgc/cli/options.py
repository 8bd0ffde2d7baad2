"""Options that several commands share, and loading the data that they specify."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import rlgc

if TYPE_CHECKING:
    from rlgc.data.dataset import Dataset
    from rlgc.progress import Progress

DATA_HELP = "A directory of images and masks, a CSV, JSON or text list, or one image."
EPSILON_HELP = "The L-inf bound of the perturbation in 8-bit pixel values, such as 4 or 4/255."

Detector = Annotated[
    str,
    Option(
        metavar="SPEC",
        help="reference, reference-diffusion, reference-hardened, file.py:factory, package.module:factory, "
        "command:PROGRAM, iidnet:IID_weights.pth, or a .onnx, .pt2, .safetensors or .toml file.",
    ),
]
Weights = Annotated[
    Path | None,
    Option(metavar="FILE", help="A .pth, .pt, .ckpt or .safetensors checkpoint to load into the factory's module."),
]
Data = Annotated[Path, Option(metavar="PATH", help=DATA_HELP)]
Masks = Annotated[
    Path | None, Option(metavar="PATH", help="A separate directory of masks, or the mask of a single image.")
]
Forged = Annotated[
    str | None,
    Option(
        metavar="VALUE",
        help="The mask pixels that are forged: white, black, opaque, transparent, a label such as 1, a threshold such "
        "as '>0', or a color such as red. Default: white, unless the masks are ambiguous.",
    ),
]
Pair = Annotated[
    list[str] | None,
    Option(metavar="IMAGE=MASK", help="Pair by a pattern, such as 'img/{id}.png=mask/mask_{id}.png'. Repeatable."),
]
MaskOrientation = Annotated[
    str | None,
    Option(metavar="shown|stored", help="Whether masks were drawn after or before the images' EXIF rotation."),
]
Through = Annotated[
    list[str] | None,
    Option(metavar="CORRUPTION", help="Preprocessing applied to every query, such as jpeg-90. Repeatable."),
]
FailUnder = Annotated[
    list[str] | None,
    Option(
        metavar="[THREAT_MODEL=]KAPPA",
        help="Exit 1 if robust kappa is lower, or the verdict is weak. Repeatable. THREAT_MODEL is clean, everyday, "
        "black-box or white-box. Default: both black-box and white-box. For F1, write f1=0.5 or clean:f1=0.5.",
    ),
]
Baseline = Annotated[
    Path | None,
    Option(
        metavar="RUN",
        help="Exit 1 unless every metric is shown to be no worse than in this run, within a small tolerance.",
    ),
]
Backbone = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The backbone of the surrogate models of `rlgc` and `rlgc-flood`, if the attacker knows it: resnet, "
        "convnext, efficientnet, mobilenet, vit, dino or a timm model's name. `none` disables those models. "
        "Default: identified from the predictions.",
    ),
]
WeightsOut = Annotated[Path, Option(metavar="FILE", help="The .safetensors file to write.")]
Epsilon = Annotated[str, Option(metavar="EPSILON", help=EPSILON_HELP)]
Seed = Annotated[int, Option(metavar="N", help="On a CPU, the same seed and batch size give the same result.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]
Tile = Annotated[
    int | None, Option(metavar="SIZE", help="Pass large images to the detector in aligned tiles of this size.")
]
BatchSize = Annotated[
    int | None,
    Option(metavar="N", help="The maximum number of images in one detector call. Default: chosen automatically."),
]
Random = Annotated[bool, Option("--random", help="The detector is intentionally stochastic.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="The timeout of one query to a command: worker.")]


def load_data(
    path: Path, masks: Path | None, forged: str | None, pair: list[str] | None, orientation: Any, progress: Progress
) -> Dataset:
    return rlgc.load_data(
        path, masks=masks, forged=forged, pair=pair or (), mask_orientation=orientation, progress=progress
    )
