"""The input/output config of a detector: the settings of a `detector.toml`."""

import codecs
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from rlgc.arguments import require_known
from rlgc.errors import RlgcError, format_list

Size = PositiveInt | tuple[PositiveInt, PositiveInt]
"""The size of a square, or height and width."""
OutputKey = int | str | tuple[int | str, ...]
"""An index or key into a model's output, or a sequence of them for a nested output."""
Threshold = Annotated[float, Field(gt=0, lt=1)]


class IOConfig(BaseModel):
    """The input format that a model expects, and how to read its output. docs/detectors.md describes each field."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    channels: Literal["rgb", "bgr"] = "rgb"
    range: tuple[float, float] | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    layout: Literal["nchw", "nhwc"] = "nchw"
    resize: Size | None = None
    pad: Size | None = None
    pad_multiple: PositiveInt = 1
    tile: Annotated[int, Field(ge=256, multiple_of=64)] | None = None
    file: Literal["png", "jpeg"] | None = None
    image_argument: str | None = None
    mask_arguments: tuple[str, ...] = ()
    label_arguments: tuple[str, ...] = ()

    output: OutputKey | None = None
    activation: Literal["none", "sigmoid", "softmax", "minmax"] = "none"
    output_channel: Annotated[int, Field(ge=0)] | None = None
    output_range: tuple[float, float] | None = None
    resize_output: bool = False
    invert: bool = False
    threshold: Threshold = 0.5

    score_output: OutputKey | None = None
    score_activation: Literal["none", "sigmoid", "softmax"] = "none"
    score_threshold: Threshold = 0.5

    batch: bool = True
    random: bool = False
    timeout: PositiveFloat | None = None

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.resize and self.pad:
            raise ValueError("set resize or pad, not both")
        for name, bounds in (("range", self.range), ("output_range", self.output_range)):
            if bounds and bounds[0] >= bounds[1]:
                raise ValueError(f"{name} must be [min, max], not {list(bounds)}")
        return self

    @property
    def scales_input(self) -> bool:
        return bool(self.range or self.mean or self.std)

    def get_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width of the model's input, after resizing or padding."""
        if size := self.resize or self.pad:
            return (size, size) if isinstance(size, int) else size
        return height + -height % self.pad_multiple, width + -width % self.pad_multiple


def parse_io_config(settings: dict[str, object], source: str) -> IOConfig:
    """Validate `settings`. Error messages name `source`, the file or detector that they belong to."""
    require_known(f"{source}: the setting", settings, IOConfig.model_fields)
    try:
        return IOConfig.model_validate(settings)
    except ValidationError as error:
        problems = [": ".join(map(str, [*detail["loc"][:1], detail["msg"]])) for detail in error.errors()]
        raise RlgcError(format_list(f"{source} has invalid settings:", problems)) from error


def read_toml(path: Path) -> tuple[str, Path | None, IOConfig]:
    """Return the detector spec in a TOML file, the path of its weights, and its input/output config."""
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Windows PowerShell's default.
    try:
        settings = tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        advice = " Put a path with backslashes in single quotes." if b"\\" in content else ""
        raise RlgcError(f"{path} is not valid UTF-8 TOML: {error}.{advice}") from error
    spec = settings.pop("detector", None)
    if not isinstance(spec, str) or (spec.lower().endswith(".toml") and not spec.startswith("command:")):
        raise RlgcError(f'{path} must name its model in a line such as: detector = "model.py:build"')
    if not spec.startswith("command:"):  # In a command, a backslash escapes the next character.
        spec = spec.replace("\\", "/")
    weights = settings.pop("weights", None)
    if weights is not None and not (weights and isinstance(weights, str)):
        raise RlgcError(f'{path} must name its checkpoint in a line such as: weights = "best.pth"')
    weights_path = path.parent / Path(weights.replace("\\", "/")).expanduser() if weights else None
    return spec, weights_path, parse_io_config(settings, str(path))
