"""What every detector returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rlgc.data.sample import Map

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rlgc.tensors import Rows


class Prediction(NamedTuple):
    """The prediction for one image. A detector may return this itself, and then needs no `score_output`."""

    map: Map
    score: float | None = None
    """The probability that the image as a whole is forged, if the detector gives one."""


class Predictions(NamedTuple):
    """The predictions for a batch: N×1×H×W maps and N scores."""

    maps: Tensor
    scores: Tensor | None

    @classmethod
    def concatenate(cls, parts: Sequence[Predictions]) -> Predictions:
        import torch  # `rlgc.Prediction` must not wait for PyTorch.

        if len(parts) == 1:
            return parts[0]
        scores = [part.scores for part in parts if part.scores is not None]
        return cls(torch.cat([part.maps for part in parts]), torch.cat(scores) if scores else None)

    def select(self, rows: Rows) -> Predictions:
        return Predictions(self.maps[rows], None if self.scores is None else self.scores[rows])

    def detach(self) -> Predictions:
        return Predictions(self.maps.detach(), None if self.scores is None else self.scores.detach())

    def to_device(self, device: torch.device) -> Predictions:
        return Predictions(self.maps.to(device), None if self.scores is None else self.scores.to(device))

    def list_scores(self) -> Sequence[float | None]:
        return [None] * len(self.maps) if self.scores is None else self.scores.tolist()

    def to_list(self) -> list[Prediction]:
        maps = self.maps[:, 0].detach().cpu().numpy()
        return [Prediction(values.copy(), score) for values, score in zip(maps, self.list_scores(), strict=True)]
