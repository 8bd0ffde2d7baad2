"""The paper's transfer attack: I-FGSM on a local surrogate model that is fitted to the detector's predictions."""

from dataclasses import dataclass, field, replace
from functools import partial

from rlgc.attacks.base import AttackBatch, BatchQueries, BatchQuery, PerturbationAttack
from rlgc.attacks.fgsm import IFGSM
from rlgc.attacks.signed_gradient import Iterate
from rlgc.detectors.detector import Detector
from rlgc.surrogate.distillation import query_surrogate


@dataclass(frozen=True)
class Transfer(PerturbationAttack):
    name: str = "transfer"
    substitute: Detector | None = field(default=None, repr=False)
    """The surrogate model. By default the audit provides it."""
    steps_per_query: int = 2
    margin: float = 2.0
    flooding_weight: float = 1.0

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        surrogate = self.substitute
        assert surrogate
        attack = IFGSM(margin=self.margin, flooding_weight=self.flooding_weight)
        forward = partial(query_surrogate, surrogate)
        batch_size = surrogate.get_batch_size(batch.images.shape[2], batch.images.shape[3], gradients=True)
        perturbations = attack.create_iterate(batch).perturbations
        while True:
            surrogate_batch = replace(batch, budget=self.steps_per_query, criterion=surrogate.criterion)
            for start in range(0, len(batch), batch_size):
                rows = slice(start, start + batch_size)
                attack.generate(forward, surrogate_batch.select(rows), Iterate(perturbations[rows]))  # In place.
            response = yield BatchQuery(batch.apply_perturbations(perturbations))
            batch, perturbations = response.batch, perturbations[response.kept_rows]
