"""MI-FGSM (Dong et al., CVPR 2018)."""

from dataclasses import dataclass

from rlgc.attacks.base import BatchResponse
from rlgc.attacks.cross_entropy import CrossEntropyAttack
from rlgc.attacks.signed_gradient import Iterate


@dataclass(frozen=True)
class MIFGSM(CrossEntropyAttack):
    """Steps along the sign of the accumulated L1-normalized gradients."""

    name: str = "mifgsm"
    decay: float = 1.0
    step_size: float | None = None
    """As a fraction of epsilon. By default, as published, all steps together reach epsilon."""

    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        assert response.gradients is not None
        batch = response.batch
        iterate.accumulate_gradients(response.gradients, self.decay)
        iterate.take_step((self.step_size or 1 / batch.budget) * batch.epsilon, batch.epsilon)
        iterate.clip_to_pixel_range(batch.images)
