"""One attack on one batch. Only this module counts queries and gradients, and enforces epsilon and 8-bit values."""

import zlib
from collections.abc import Callable
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from rlgc.attacks.base import (
    AttackBatch,
    BatchQuery,
    BatchResponse,
    GradientAttack,
    InvalidQueryError,
    PerturbationAttack,
)
from rlgc.detectors.gradients import Logits
from rlgc.detectors.prediction import Predictions
from rlgc.errors import DetectorCrash
from rlgc.evaluation.engine.attempt import Attempt, Candidate
from rlgc.evaluation.engine.batch_metrics import estimate_aucs, evaluate_batch, measure_perturbations
from rlgc.evaluation.engine.rescoring import Rescorer
from rlgc.evaluation.engine.scheduler import GradientRequest, Reply, Request, Task
from rlgc.tensors import Rows, select_rows, tensor_to_images
from rlgc.threat_model import Evaluation

MAX_SKIP_CHECK_IMAGES = 4
"""In a larger batch, all images rarely finish at the same step."""


def _average_replies(replies: list[Reply]) -> Reply:
    def average(tensors: list[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.stack(present).mean(0) if present else None

    maps = torch.stack([reply.predictions.maps for reply in replies]).mean(0)
    scores = average([reply.predictions.scores for reply in replies])
    errors = {row: error for reply in replies for row, error in reply.errors.items()}
    return Reply(Predictions(maps, scores), average([reply.gradients for reply in replies]), errors)


class AttackRun:
    """Drives `attack` on the images of `attempts`, and passes each attempt to `finish` as soon as it ends."""

    def __init__(
        self,
        attack: PerturbationAttack,
        attempts: list[Attempt],
        rescorer: Rescorer,
        seed: int,
        finish: Callable[[Attempt], None],
    ) -> None:
        self.attack = attack
        self.attempts = attempts
        self.rescorer = rescorer
        self.finish = finish
        self.threat_model = attempts[0].config.threat_model
        self.criterion = attempts[0].criterion
        self.random = rescorer.detector.io_config.random
        self.white_box = isinstance(attack, GradientAttack)
        self.eot_sample_count = attack.draws if isinstance(attack, GradientAttack) and self.random else 1
        # The attack gets copies, so that nothing it does can alter what is enforced.
        self.originals = torch.stack([attempt.subject.clean.image for attempt in attempts])
        self.masks = torch.stack([attempt.subject.mask for attempt in attempts])
        self.batch = self._create_batch(seed)

    def _create_batch(self, seed: int) -> AttackBatch:
        subjects = [attempt.subject for attempt in self.attempts]
        maps = torch.stack([subject.clean.map for subject in subjects])[:, None]
        scores = [subject.clean.evaluation.score for subject in subjects]
        # Each seed follows from the content, so no other image, name or order can change a result.
        name_hash = zlib.crc32(self.attack.name.encode())
        return AttackBatch(
            images=self.originals.clone(),
            masks=self.masks.clone(),
            epsilon=self.threat_model.epsilon or 0,
            budget=self.threat_model.budget - self.attempts[0].query_count,
            clean=Predictions(maps, None if scores[0] is None else maps.new_tensor(scores)),
            rngs=[np.random.default_rng([seed, name_hash, int(subject.image_digest, 16)]) for subject in subjects],
            criterion=self.criterion,
            authentic=not subjects[0].sample.forged,
        )

    def run(self) -> Task[None]:
        with closing(self.attack.run_batch(self.batch)) as queries:
            query = next(queries, None)
            while query and self._has_budget_for(query):
                response = yield from self._process_query(query)
                if not self.attempts or self.attempts[0].query_count >= self.threat_model.budget:
                    break
                try:
                    query = queries.send(response)
                except StopIteration:
                    break
                del response  # Frees the gradients before the next ones are computed.
        for attempt in self.attempts:
            self.finish(attempt)

    def _has_budget_for(self, query: BatchQuery) -> bool:
        return not query.loss or self.attempts[0].gradient_count < self.threat_model.budget * self.eot_sample_count

    def _validate_query(self, query: BatchQuery) -> list[float | None]:
        """Return each image's mean squared error, or None for a white-box iterate beyond epsilon."""
        images, name, epsilon = query.images, self.attack.name, self.batch.epsilon
        if images.dtype != torch.uint8 or images.shape != self.originals.shape:
            raise InvalidQueryError(
                f"{name} must yield uint8 images of shape {tuple(self.originals.shape)}, "
                f"not {images.dtype} {tuple(images.shape)}."
            )
        if query.loss and not self.white_box:
            raise InvalidQueryError(f"{name} is a black-box attack, and may not request gradients.")
        linf_norms, mses = measure_perturbations(images, self.originals)
        if max(linf_norms) > epsilon and not self.white_box:
            raise InvalidQueryError(f"{name} perturbed a value by {max(linf_norms)}, more than epsilon {epsilon}.")
        return [mse if linf_norm <= epsilon else None for linf_norm, mse in zip(linf_norms, mses, strict=True)]

    def _process_query(self, query: BatchQuery) -> Task[BatchResponse]:
        mses = self._validate_query(query)
        reply: Reply
        if query.loss:
            reply = yield from self._request_gradients(query, mses)
        else:
            reply = yield Request(query.images, "scoring" if self.white_box else "attacks")
        if not self.white_box:
            self._count_queries(query.images)
        evaluations = evaluate_batch(self.criterion, reply.predictions, self.masks)
        self._record_candidates(query.images, reply, evaluations, mses)
        for attempt in self.attempts:
            attempt.gradient_count += self.eot_sample_count if query.loss else 0
            if self.random and attempt.is_finished and not attempt.error:  # A lucky draw is no reason to stop.
                try:
                    yield from self.rescorer.rescore_best(attempt)
                except DetectorCrash as crash:
                    attempt.error = str(crash)

        rows = self._remove_finished_attempts()
        gradients = None if reply.gradients is None else reply.gradients[rows]
        return BatchResponse(
            self.batch, rows, reply.predictions.select(rows), gradients, select_rows(evaluations, rows)
        )

    def _request_gradients(self, query: BatchQuery, mses: list[float | None]) -> Task[Reply]:
        def compute_loss(rows: slice, logits: Logits) -> Tensor:
            assert query.loss
            return query.loss(self.batch.select(rows), logits)

        def all_finish(rows: slice, predictions: Predictions) -> bool:
            if self.random or len(predictions.maps) > MAX_SKIP_CHECK_IMAGES or not all(mses[rows]):
                return False
            evaluations = evaluate_batch(self.criterion, predictions, self.masks[rows])
            return all(map(Attempt.can_stop_at, self.attempts[rows], evaluations, strict=True))

        replies: list[Reply] = []
        for _ in range(self.eot_sample_count):
            replies.append((yield Request(query.images, "gradients", GradientRequest(compute_loss, all_finish))))
        return _average_replies(replies) if len(replies) > 1 else replies[0]

    def _count_queries(self, images: Tensor) -> None:
        for attempt in self.attempts:
            attempt.query_count += 1
        if self.attempts[0].monitor_replay:
            for attempt, pixels in zip(self.attempts, tensor_to_images(images), strict=True):
                assert attempt.monitor_replay
                attempt.monitor_replay.add_query(pixels)

    def _record_candidates(
        self, images: Tensor, reply: Reply, evaluations: list[Evaluation], mses: list[float | None]
    ) -> None:
        maps = reply.predictions.maps
        aucs = estimate_aucs(maps, self.masks) if self.threat_model.full_budget else [0.0] * len(maps)
        for row, (attempt, evaluation, mse) in enumerate(zip(self.attempts, evaluations, mses, strict=True)):
            attempt.error = reply.errors.get(row)
            if attempt.error or mse is None:
                continue
            rank = attempt.rank_candidate(evaluation, mse, aucs[row])
            if rank < attempt.best_rank and mse:
                attempt.set_best(Candidate(images[row].clone(), maps[row, 0].clone(), evaluation), rank, mse)

    def _remove_finished_attempts(self) -> Rows:
        kept_rows = []
        for row, attempt in enumerate(self.attempts):
            if attempt.is_finished:
                self.finish(attempt)
            else:
                kept_rows.append(row)
        if len(kept_rows) == len(self.attempts):
            return slice(None)
        self.attempts = select_rows(self.attempts, kept_rows)
        self.originals, self.masks = self.originals[kept_rows], self.masks[kept_rows]
        self.batch = self.batch.select(kept_rows)
        return kept_rows
